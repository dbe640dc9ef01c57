"""The file format of checkpoints and episodes: a zip of one JSON document and plain arrays.

Writing is atomic, and reading runs no code. docs/formats.md describes the layout.
"""

import contextlib
import io
import json
import math
import operator
import os
import re
import secrets
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from gymnasium.spaces import GraphInstance
from numpy.lib import format as npy

from vecenv._core.errors import reraise_interrupt

_LONGEST_REASON = 300


def write_archive(
    path: str | os.PathLike[str],
    kind: str,
    version: int,
    content: dict[str, Any],
    check: Callable[[Path], None] | None = None,
) -> None:
    """Save `content`. Whatever goes wrong, an earlier file at `path` stays whole.

    `check` is given the finished draft, and may refuse it by raising.
    """
    with refusing_to_save(path):
        arrays: list[np.ndarray] = []
        document = {
            "format": f"vecenv {kind}",
            "version": version,
            "content": {key: _encode(value, key, arrays) for key, value in content.items()},
        }
        text = json.dumps(document, allow_nan=False).encode()
        check_document(text)
        _write(Path(path), kind, text, arrays, check)


@contextlib.contextmanager
def refusing_to_save(path: str | os.PathLike[str]) -> Iterator[None]:
    """Name the file in the errors of checks that loading would make too."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        reraise_interrupt(error)
        raise ValueError(
            f"Cannot save {path}, as it could not be loaded again ({_reason(error)}). "
            "Correct that value or leave it out. No file was changed."
        ) from None


@contextlib.contextmanager
def refusing_to_load(path: str | os.PathLike[str], kind: str) -> Iterator[None]:
    """Blame the file for any error. On bad input, zipfile and NumPy raise a dozen kinds."""
    try:
        yield
    except Exception as error:
        reraise_interrupt(error.__context__ or error)  # zipfile replaces an OSError.
        reraise_interrupt(error)
        if isinstance(error, MemoryError):
            raise ValueError(
                f"{path} expands to more than fits in memory. Free some, or use a larger machine."
            ) from None
        raise ValueError(
            f"{path} is cut short, damaged or not a vecenv {kind} file ({_reason(error)}). "
            "Use an earlier copy, or save it again."
        ) from None


def _reason(error: Exception) -> str:
    reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)
    return reason[:_LONGEST_REASON].rstrip(".")


def _write(
    path: Path,
    kind: str,
    text: bytes,
    arrays: list[np.ndarray],
    check: Callable[[Path], None] | None,
) -> None:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "wb") as file:
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                archive.writestr(DOCUMENT, text)
                for number, array in enumerate(arrays):
                    with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
            check_members(archive.infolist(), file.tell())
            file.flush()
            os.fsync(file.fileno())
        if check:
            check(draft)
        os.replace(draft, path)
    except OSError as error:
        reraise_interrupt(error)
        raise OSError(
            error.errno, f"Cannot save the {kind} {path}: {error.strerror}. No file was changed"
        ) from error
    finally:
        if draft.exists():
            draft.unlink()


def read_archive(path: str | os.PathLike[str], kind: str, version: int) -> dict[str, Any]:
    """Load what `write_archive` saved, in format `version` or an earlier one."""
    return read_archive_and_version(path, kind, version)[0]


def read_archive_and_version(
    path: str | os.PathLike[str], kind: str, version: int
) -> tuple[dict[str, Any], int]:
    with open(path, "rb") as file, refusing_to_load(path, kind), zipfile.ZipFile(file) as archive:
        check_members(archive.infolist(), os.fstat(file.fileno()).st_size)
        with archive.open(DOCUMENT) as member:
            # Without a size, zipfile expands all that is there, whatever was declared.
            text = member.read(archive.getinfo(DOCUMENT).file_size)
        check_document(text)
        document = json.loads(text.decode())
        found, found_version = document["format"], document["version"]
        if not isinstance(found, str) or type(found_version) is not int or found_version < 1:
            raise ValueError("it names no format and version")
        if found == f"vecenv {kind}" and found_version <= version:
            used: set[int] = set()
            items = document["content"].items()
            return {key: _decode(item, archive, used) for key, item in items}, found_version
    if found != f"vecenv {kind}":
        raise ValueError(f"{path} is a {found[:_LONGEST_REASON]} file, not a vecenv {kind} file.")
    raise ValueError(
        f"{path} has the newer format version {found_version}, and this vecenv reads up to "
        f"version {version}. Upgrade vecenv to open it."
    )


def can_hold(value: Any) -> bool:
    try:
        _encode(value, "", [])
    except (TypeError, ValueError):
        return False
    return True


def _encode(value: Any, name: str, arrays: list[np.ndarray]) -> Any:
    """Turn `value` into JSON. What JSON lacks becomes an object with one key, which names it."""

    def each(items: Any) -> list[Any]:
        return [_encode(item, f"{name}[{i}]", arrays) for i, item in enumerate(items)]

    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is list:
        return each(value)
    if kind is tuple:
        return {"tuple": each(value)}
    if kind is GraphInstance:
        return {"graph": each(value)}
    if kind is bytes:
        return {"bytes": value.hex()}
    if isinstance(value, dict):
        return {
            "dict": [
                [
                    _encode(key, f"a key of {name}", arrays),
                    _encode(item, f"{name}[{key!r}]", arrays),
                ]
                for key, item in value.items()
            ]
        }
    if kind is np.ndarray and value.dtype == object:
        check_shape(value.shape, 1)
        return {"objects": [list(value.shape), each(value.flat)]}
    if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        check_shape(value.shape, value.itemsize)
        if value.dtype.names:  # Many fields make a header that NumPy writes and does not read.
            saved = io.BytesIO()
            np.save(saved, value)
            check_array(io.BytesIO(saved.getvalue()), saved.tell())
        arrays.append(np.asarray(value))
        return {"array" if kind is np.ndarray else "scalar": len(arrays) - 1}
    raise TypeError(
        f"Cannot save {name}, a {kind.__qualname__}: files hold only numbers, strings, bytes, "
        "None, NumPy arrays, and lists, tuples and dicts of these. Convert it or leave it out."
    )


def _decode(value: Any, archive: zipfile.ZipFile, used: set[int]) -> Any:
    if isinstance(value, list):
        return [_decode(item, archive, used) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, body),) = value.items()
    match tag, _decode(body, archive, used):
        case "float", "nan" | "inf" | "-inf":
            return float(body)
        case "bytes", str():
            return bytes.fromhex(body)
        case "tuple", list(items):
            return tuple(items)
        case "graph", list(items):
            return GraphInstance(*items)
        case "dict", list(pairs):
            return dict(pairs)
        case "objects", [list(shape), list(items)]:
            check_shape(tuple(map(operator.index, shape)), 1)
            return np.fromiter(items, object, len(items)).reshape(shape)
        case "array" | "scalar", int(number):
            if number in used:
                raise ValueError(f"{number}.npy is used twice")
            used.add(number)
            array = _read_array(archive, f"{number}.npy")
            if tag == "array" or not array.ndim:
                return array if tag == "array" else array[()]
    raise ValueError(f"a value with the tag {tag!r} is malformed")


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        check_array(member, archive.getinfo(name).file_size)
        member.seek(0)
        # The array fills the member, so this reads to its end, where the CRC is checked.
        return np.lib.format.read_array(member, allow_pickle=False)


# How far an archive may expand. Saving and loading both ask here, so they cannot disagree.

DOCUMENT = "content.json"
_MOST_BYTES = 256 << 30
_MOST_DOCUMENT_BYTES = 4 << 30
_MOST_RATIO = 1032  # The best that deflate can do.
# Parsed JSON takes many times its size. The level that we compress at reaches about 230.
_MOST_DOCUMENT_RATIO = 300
_MOST_DEPTH = 200
_MOST_DIGITS = 4300
_MOST_EMPTY_ITEMS = 1 << 31
_HEADER_ROOM = 1 << 14  # NumPy refuses headers of over 10,000 bytes.

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_BRACKETS_TO_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


def check_members(members: list[zipfile.ZipInfo], file_size: int) -> None:
    """Judge the sizes that a zip declares. The reader then takes no more than those."""
    if sum(member.compress_size for member in members) > file_size:
        raise ValueError("its members claim more bytes than the file has")
    if sum(member.file_size for member in members) > _MOST_BYTES:
        raise ValueError(f"it expands to more than {_MOST_BYTES >> 30} GiB")
    for member in members:
        name, size = member.filename, member.file_size
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} is compressed by another method than deflate")
        if name == DOCUMENT and size > _MOST_DOCUMENT_BYTES:
            raise ValueError(f"{name} expands to more than {_MOST_DOCUMENT_BYTES >> 30} GiB")
        ratio = _MOST_DOCUMENT_RATIO if name == DOCUMENT else _MOST_RATIO
        if size > ratio * member.compress_size:
            raise ValueError(f"{name} expands more than {ratio:,} times")


def check_document(text: bytes) -> None:
    """Judge JSON unparsed, since the parser's own limits are settings that programs change."""
    outline = _STRING.sub(b"", text)
    if b"0" * (_MOST_DIGITS + 1) in outline.translate(_DIGITS_TO_ZERO):
        raise ValueError(f"a number has more than {_MOST_DIGITS:,} digits")
    steps = np.frombuffer(outline.translate(_BRACKETS_TO_STEPS, _ALL_BUT_BRACKETS), np.int8)
    if steps.cumsum(dtype=np.int16).max(initial=0) > _MOST_DEPTH:
        raise ValueError(f"values are nested more than {_MOST_DEPTH} levels deep")


def check_shape(shape: tuple[int, ...], item_bytes: int) -> None:
    """An array without bytes could be of any length at no cost to the file."""
    empty = 0 in (*shape, item_bytes)
    if min(shape, default=0) < 0 or (empty and math.prod(filter(None, shape)) > _MOST_EMPTY_ITEMS):
        raise ValueError(f"an array has the absurd shape {shape}")


def check_array(member: IO[bytes], size: int) -> None:
    """Judge a .npy file's header, from which NumPy would allocate without a look at the data."""
    head = io.BytesIO(member.read(_HEADER_ROOM))
    # Version 3 is version 2 with field names in UTF-8, which changes no size.
    old = npy.read_magic(head) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(head)
    check_shape(shape, dtype.itemsize)
    if head.tell() + math.prod(shape) * dtype.itemsize != size:
        raise ValueError(f"an array of shape {shape} and dtype {dtype} has {size:,} bytes")
