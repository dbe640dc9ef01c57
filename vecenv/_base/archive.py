"""The file format of checkpoints and episodes: a zip of one JSON document and plain arrays.

Writing is atomic, and reading runs no code. docs/formats.md describes the layout.
"""

import contextlib
import io
import json
import math
import operator
import os
import secrets
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from vecenv._base import archive_limits as limits
from vecenv._base.errors import reraise_interrupt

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
        limits.check_document(text)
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
                archive.writestr(limits.DOCUMENT, text)
                for number, array in enumerate(arrays):
                    with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
            limits.check_members(archive.infolist(), file.tell())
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
        limits.check_members(archive.infolist(), os.fstat(file.fileno()).st_size)
        with archive.open(limits.DOCUMENT) as member:
            # Without a size, zipfile expands all that is there, whatever was declared.
            text = member.read(archive.getinfo(limits.DOCUMENT).file_size)
        limits.check_document(text)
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
        limits.check_shape(value.shape, 1)
        return {"objects": [list(value.shape), each(value.flat)]}
    if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        limits.check_shape(value.shape, value.itemsize)
        if value.dtype.names:  # Many fields make a header that NumPy writes and does not read.
            saved = io.BytesIO()
            np.save(saved, value)
            limits.check_array(io.BytesIO(saved.getvalue()), saved.tell())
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
            limits.check_shape(tuple(map(operator.index, shape)), 1)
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
        limits.check_array(member, archive.getinfo(name).file_size)
        member.seek(0)
        # The array fills the member, so this reads to its end, where the CRC is checked.
        return np.lib.format.read_array(member, allow_pickle=False)
