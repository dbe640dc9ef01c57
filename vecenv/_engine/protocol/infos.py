"""Infos: packed in the worker, batched in the parent.

Most envs report the same few numbers on every step. Such infos travel as tables of raw bytes,
because pickling a NumPy scalar takes longer than stepping some envs.
"""

import functools
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

Row = tuple[int, dict[Any, Any]]
Table = tuple[tuple[str, ...], str, list[int], bytes]
"""Keys, a character for the type of each, the envs, and one record for each env."""
InfoPack = tuple[list[Table], list[Row]]
Piece = dict[Any, Any] | tuple[tuple[tuple[str, ...], str], bytes]
"""One env's part of a pack: its info, or the keys and types of its table and its record."""

_TYPES: dict[str, type] = {"?": bool, "n": int, "x": float} | {
    character: np.dtype(character).type for character in "bBhHiIlLfd"
}
_CHARACTERS = {kind: character for character, kind in _TYPES.items()}
_AS_C_TYPES = str.maketrans("nx", "qd")


def pack_infos(infos: list[Row]) -> InfoPack:
    tables: dict[Any, tuple[list[int], list[bytes]]] = {}
    rows: list[Row] = []
    signature = form = None
    for env_id, info in infos:
        values = info.values()
        own = (*info, *map(type, values))
        if own != signature:
            signature, form = own, _table_form(own)
            if form:
                env_ids, records = tables.setdefault(form, ([], []))
        if form:
            try:
                records.append(form[2](*values))
            except struct.error:  # An int beyond 64 bits.
                pass
            else:
                env_ids.append(env_id)
                continue
        rows.append((env_id, info))
    return [
        (keys, types, env_ids, b"".join(records))
        for (keys, types, _), (env_ids, records) in tables.items()
        if env_ids
    ], rows


@functools.lru_cache(maxsize=256)
def _table_form(signature: tuple[Any, ...]) -> tuple[tuple[str, ...], str, Any] | None:
    keys, kinds = signature[: len(signature) // 2], signature[len(signature) // 2 :]
    if not all(type(key) is str and key != "final_obs" for key in keys):
        return None
    if not all(kind in _CHARACTERS for kind in kinds):
        return None
    types = "".join(_CHARACTERS[kind] for kind in kinds)
    return keys, types, struct.Struct(types.translate(_AS_C_TYPES)).pack


@functools.lru_cache(maxsize=256)
def _record_dtype(types: str) -> np.dtype[Any]:
    """The dtype that reads what `struct` packed, which pads between fields but not after."""
    codes = types.translate(_AS_C_TYPES)
    return np.dtype(
        {
            "names": [f"f{i}" for i in range(len(types))],
            "formats": [_TYPES[character] for character in types],
            "offsets": [struct.calcsize(f"{codes[:i]}0{code}") for i, code in enumerate(codes)],
            "itemsize": struct.calcsize(codes),
        }
    )


def info_rows(packs: Iterable[InfoPack]) -> Iterator[Row]:
    """Each env's info, as the env gave it."""
    for tables, rows in packs:
        yield from rows
        for keys, types, env_ids, data in tables:
            kinds = [_TYPES[character] for character in types]
            records = struct.iter_unpack(types.translate(_AS_C_TYPES), data)
            for env_id, record in zip(env_ids, records, strict=True):
                fields = zip(keys, kinds, record, strict=True)
                yield env_id, {key: kind(value) for key, kind, value in fields}


def split_packs(packs: Iterable[InfoPack]) -> Iterator[tuple[int, Piece]]:
    """Each env's part, without decoding it."""
    for tables, rows in packs:
        yield from rows
        for keys, types, env_ids, data in tables:
            form, size = (keys, types), len(data) // len(env_ids)
            for env_id, start in zip(env_ids, range(0, len(data), size), strict=True):
                yield env_id, (form, data[start : start + size])


def join_pieces(pieces: Iterable[tuple[int, Piece]]) -> InfoPack:
    tables: dict[tuple[tuple[str, ...], str], tuple[list[int], list[bytes]]] = {}
    rows: list[Row] = []
    for row, piece in pieces:
        if isinstance(piece, dict):
            rows.append((row, piece))
        else:
            numbers, records = tables.setdefault(piece[0], ([], []))
            numbers.append(row)
            records.append(piece[1])
    return [(*form, ids, b"".join(records)) for form, (ids, records) in tables.items()], rows


def batch_infos(packs: Sequence[InfoPack], extra: Sequence[Row], count: int) -> dict[str, Any]:
    """Gymnasium's batched infos for `count` envs, from workers' packs and `extra` rows."""
    if not extra and (steady := _batch_steady(packs, count)):
        return steady
    tables = [table for pack in packs for table in pack[0]]
    rows = [*extra, *(row for pack in packs for row in pack[1])]
    kinds: dict[str, str] = {}
    for keys, types, _, _ in tables:
        for key, character in zip(keys, types, strict=True):
            if kinds.setdefault(key, character) != character:
                return _batch_rows([*extra, *info_rows(packs)], count)
    if any(key in kinds for _, info in rows for key in info):
        return _batch_rows([*extra, *info_rows(packs)], count)
    return _batch_tables(tables, count) | _batch_rows(rows, count)


def _batch_steady(packs: Sequence[InfoPack], count: int) -> dict[str, Any] | None:
    """The usual case, or else None: every env reported the same keys and types, in order."""
    form, env_ids, data = None, [], b""
    for tables, rows in packs:
        if rows or len(tables) != 1 or (form and form != tables[0][:2]):
            return None
        form = tables[0][:2]
        env_ids += tables[0][2]
        data += tables[0][3]
    if not form or env_ids != list(range(count)):
        return None
    dtype, fields, present = _steady_parts(*form, count)
    records = np.frombuffer(data, dtype)
    infos = {}
    for key, mask_key, field in fields:
        infos[key], infos[mask_key] = records[field].copy(), present.copy()
    return infos


@functools.lru_cache(maxsize=256)
def _steady_parts(keys: tuple[str, ...], types: str, count: int) -> tuple[Any, Any, np.ndarray]:
    dtype = _record_dtype(types)
    fields = [(key, f"_{key}", name) for key, name in zip(keys, dtype.names or (), strict=True)]
    return dtype, fields, np.ones(count, bool)


def _batch_tables(tables: list[Table], count: int) -> dict[str, Any]:
    """Batch tables in which every key has one type."""
    joined: dict[Any, tuple[list[int], list[bytes]]] = {}
    for keys, types, env_ids, data in tables:
        all_ids, all_data = joined.setdefault((keys, types), ([], []))
        all_ids += env_ids
        all_data.append(data)
    infos: dict[str, Any] = {}
    for (keys, types), (env_ids, all_data) in joined.items():
        records = np.frombuffer(b"".join(all_data), _record_dtype(types))
        where = np.array(env_ids)
        present = np.zeros(count, bool)
        present[where] = True
        for key, field in zip(keys, records.dtype.names or (), strict=True):
            column = records[field]
            if key in infos:
                infos[f"_{key}"] |= present
            else:
                infos[key], infos[f"_{key}"] = np.zeros(count, column.dtype), present.copy()
            infos[key][where] = column
    return infos


def _batch_rows(rows: Iterable[Row], count: int) -> dict[str, Any]:
    by_key: dict[Any, dict[int, Any]] = {}
    for env_id, info in rows:
        for key, value in info.items():
            by_key.setdefault(key, {})[env_id] = value
    infos = {}
    for key, values in by_key.items():
        infos[key] = _objects(values, count) if key == "final_obs" else _column(values, count)
        infos[f"_{key}"] = present = np.zeros(count, bool)
        for env_id in values:
            present[env_id] = True
    return infos


def _column(values: dict[int, Any], count: int) -> Any:
    """One key's values, in the type that Gymnasium picks unless that would lose any."""
    if all(isinstance(value, dict) for value in values.values()):
        return _batch_rows(values.items(), count)
    first = values[min(values)]
    shape = first.shape if isinstance(first, np.ndarray) else ()
    if not (type(first) in (int, float, bool) or isinstance(first, np.number | np.ndarray)):
        return _objects(values, count)
    numeric = int | float | np.generic | np.ndarray
    if not all(isinstance(value, numeric) for value in values.values()):
        return _objects(values, count)
    arrays = {env_id: np.asarray(value) for env_id, value in values.items()}
    dtype = _common_dtype(np.asarray(first).dtype, list(arrays.values()))
    if dtype is None or any(array.shape != shape for array in arrays.values()):
        return _objects(values, count)
    column = np.zeros((count, *shape), dtype)
    for env_id, array in arrays.items():
        column[env_id, ...] = array
    return column


def _common_dtype(preferred: np.dtype[Any], arrays: list[np.ndarray]) -> np.dtype[Any] | None:
    dtypes = {array.dtype for array in arrays}
    if dtypes == {preferred}:
        return None if preferred.hasobject and arrays[0].ndim == 0 else preferred
    kinds = {dtype.kind for dtype in dtypes}
    if kinds in ({"U"}, {"S"}):
        return np.result_type(*dtypes)
    if not kinds <= set("biuf"):
        return None
    for dtype in (preferred, np.result_type(*dtypes)):
        with np.errstate(all="ignore"):
            casts = [(array, array.astype(dtype)) for array in arrays]
            if all(
                np.array_equal(cast, array, equal_nan=True)
                and np.array_equal(cast.astype(array.dtype), array, equal_nan=True)
                for array, cast in casts
            ):
                return dtype
    return None


def _objects(values: dict[int, Any], count: int) -> np.ndarray:
    column = np.empty(count, object)
    for env_id, value in values.items():
        column[env_id] = value
    return column
