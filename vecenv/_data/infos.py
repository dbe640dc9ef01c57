"""Infos: packed in the worker, batched in the parent.

Most envs report the same few numbers on every step. Such infos travel as tables of raw bytes,
because pickling a NumPy scalar takes longer than stepping some envs.
"""

import functools
import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecenv._data.trees import as_array

Infos = dict[int, dict[Any, Any]]
"""The info of each env, or row, that has one."""
_Row = tuple[int, dict[Any, Any]]
_Table = tuple[tuple[str, ...], str, list[int], bytes]
"""Keys, a character for the type of each, the envs, and one record for each env."""

_TYPES: dict[str, type] = {"?": bool, "n": int, "x": float} | {
    character: np.dtype(character).type for character in "bBhHiIlLfd"
}
_CHARACTERS = {kind: character for character, kind in _TYPES.items()}
_AS_C_TYPES = str.maketrans("nx", "qd")


class InfoPack(NamedTuple):
    tables: list[_Table]
    others: Infos
    """Those that no table can hold."""


def pack_infos(infos: Infos) -> InfoPack:
    tables: dict[Any, tuple[list[int], list[bytes]]] = {}
    others: Infos = {}
    signature = form = None
    for env_id, info in infos.items():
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
        others[env_id] = info
    return InfoPack(_joined(tables), others)


def _joined(tables: dict[Any, tuple[list[int], list[bytes]]]) -> list[_Table]:
    return [
        (form[0], form[1], env_ids, b"".join(records))
        for form, (env_ids, records) in tables.items()
        if env_ids
    ]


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


def unpack_infos(packs: Iterable[InfoPack]) -> Infos:
    """Each env's info, as the env gave it."""
    infos: Infos = {}
    for tables, others in packs:
        infos |= others
        for keys, types, env_ids, data in tables:
            kinds = [_TYPES[character] for character in types]
            records = struct.iter_unpack(types.translate(_AS_C_TYPES), data)
            for env_id, record in zip(env_ids, records, strict=True):
                fields = zip(keys, kinds, record, strict=True)
                infos[env_id] = {key: kind(value) for key, kind, value in fields}
    return infos


class WaitingInfos(dict[int, Any]):
    """Infos by env, which can be taken in other groups than they came in, and stay packed."""

    def add(self, pack: InfoPack) -> None:
        self.update(pack.others)
        for keys, types, env_ids, data in pack.tables:
            form, size = (keys, types), len(data) // len(env_ids)
            for env_id, start in zip(env_ids, range(0, len(data), size), strict=True):
                self[env_id] = form, data[start : start + size]

    def take(self, env_ids: list[int]) -> InfoPack:
        """These envs' infos, numbered by their place in `env_ids`."""
        tables: dict[Any, tuple[list[int], list[bytes]]] = {}
        others: Infos = {}
        for row, env_id in enumerate(env_ids):
            if type(piece := self.pop(env_id, None)) is tuple:
                rows, records = tables.setdefault(piece[0], ([], []))
                rows.append(row)
                records.append(piece[1])
            elif piece is not None:
                others[row] = piece
        return InfoPack(_joined(tables), others)


def info_of_row(infos: Any, row: int) -> dict[str, Any]:
    """One env's info, out of Gymnasium's batched ones or `DictInfoToList`'s list."""
    if not isinstance(infos, Mapping):
        return dict(infos[row])
    info = {}
    for key, column in infos.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in infos
        if is_mask and f"_{key}" not in infos:
            continue
        if f"_{key}" not in infos or infos[f"_{key}"][row]:
            info[key] = info_of_row(column, row) if isinstance(column, dict) else column[row]
    return info


def figures_in(info: Any, keywords: Sequence[str]) -> dict[str, float]:
    """These entries of one env's info, or NaN. A dot goes into a nested dict."""
    figures = {}
    for keyword in keywords:
        value = _entry(info, keyword)
        array = as_array(math.nan if value is None else value)
        if array.size != 1 or array.dtype.kind not in "biuf":
            raise TypeError(
                f"info_keywords names {keyword!r}, which is {value!r:.60} and not one number. "
                "Name a number in it with a dot, or put one into the info."
            )
        figures[keyword] = float(array.item())
    return figures


def _entry(info: Any, keyword: str) -> Any:
    if not isinstance(info, Mapping):
        return None
    if keyword in info:  # A key may hold a dot itself, as "TimeLimit.truncated" does.
        return info[keyword]
    outer, dot, inner = keyword.partition(".")
    return _entry(info.get(outer), inner) if dot else None


def batch_infos(packs: Sequence[InfoPack], extra: Infos, count: int) -> dict[str, Any]:
    """Gymnasium's batched infos for `count` envs, from workers' packs and `extra` entries."""
    if not extra and (steady := _batch_steady(packs, count)):
        return steady
    tables = [table for pack in packs for table in pack.tables]
    rows = [*extra.items(), *(row for pack in packs for row in pack.others.items())]
    kinds: dict[str, str] = {}
    mixed = any(
        kinds.setdefault(key, character) != character
        for keys, types, _, _ in tables
        for key, character in zip(keys, types, strict=True)
    )
    if mixed or any(key in kinds for _, info in rows for key in info):
        return _batch_rows([*extra.items(), *unpack_infos(packs).items()], count)
    return _batch_tables(tables, count) | _batch_rows(rows, count)


def _batch_steady(packs: Sequence[InfoPack], count: int) -> dict[str, Any] | None:
    """The usual case, or else None: every env reported the same keys and types, in order."""
    form, env_ids, data = None, [], b""
    for tables, others in packs:
        if others or len(tables) != 1 or (form and form != tables[0][:2]):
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


def _batch_tables(tables: list[_Table], count: int) -> dict[str, Any]:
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


def _batch_rows(rows: Iterable[_Row], count: int) -> dict[str, Any]:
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
