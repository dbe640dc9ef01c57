"""The file format of checkpoints and episodes: a zip of one JSON document and plain arrays.

Writing is atomic, and reading runs no code. docs/formats.md describes the layout.
"""

import io
import json
import math
import os
import secrets
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from vecenv._base.errors import reraise_interrupt

_DOCUMENT = "content.json"
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    IndexError,
    KeyError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


def write_archive(
    path: str | os.PathLike[str], kind: str, version: int, content: dict[str, Any]
) -> None:
    """Save `content`. Whatever goes wrong, an earlier file at `path` stays whole."""
    arrays: list[np.ndarray] = []
    document = {
        "format": f"vecenv {kind}",
        "version": version,
        "content": {key: _encode(value, key, arrays) for key, value in content.items()},
    }
    path = Path(path)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "wb") as file:
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                archive.writestr(_DOCUMENT, json.dumps(document, allow_nan=False))
                for number, array in enumerate(arrays):
                    with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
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
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                document = json.loads(archive.read(_DOCUMENT))
                found, found_version = document["format"], document["version"]
                if found == f"vecenv {kind}" and found_version <= version:
                    content = document["content"]
                    return {key: _decode(value, archive) for key, value in dict(content).items()}
        except _DAMAGE as error:
            reraise_interrupt(error.__context__ or error)  # zipfile replaces an OSError.
            reraise_interrupt(error)
            raise ValueError(
                f"{path} is cut short, damaged or not a vecenv {kind} file ({error}). "
                "Use an earlier copy, or save it again."
            ) from None
    if found != f"vecenv {kind}":
        raise ValueError(f"{path} is a {found} file, not a vecenv {kind} file.")
    raise ValueError(
        f"{path} has the newer format version {found_version}, and this vecenv reads up to "
        f"version {version}. Upgrade vecenv to open it."
    )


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
        return {"objects": [list(value.shape), each(value.flat)]}
    if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        arrays.append(np.asarray(value))
        return {"array" if kind is np.ndarray else "scalar": len(arrays) - 1}
    raise TypeError(
        f"Cannot save {name}, a {kind.__qualname__}: files hold only numbers, strings, bytes, "
        "None, NumPy arrays, and lists, tuples and dicts of these. Convert it or leave it out."
    )


def _decode(value: Any, archive: zipfile.ZipFile) -> Any:
    if isinstance(value, list):
        return [_decode(item, archive) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, body),) = value.items()
    match tag:
        case "float":
            return float(body)
        case "bytes":
            return bytes.fromhex(body)
        case "tuple":
            return tuple(_decode(body, archive))
        case "graph":
            return GraphInstance(*_decode(body, archive))
        case "dict":
            return dict(_decode(body, archive))
        case "objects":
            shape, items = _decode(body, archive)
            return np.fromiter(items, object, len(items)).reshape(shape)
        case "array" | "scalar":
            # Reading the member whole is what checks its CRC.
            array = np.load(io.BytesIO(archive.read(f"{body}.npy")), allow_pickle=False)
            return array if tag == "array" else array[()]
    raise ValueError(f"unknown tag {tag!r}")
