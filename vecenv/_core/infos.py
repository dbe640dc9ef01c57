"""Infos: written into tables by the workers, and batched by the parent.

Most envs report the same few numbers on every step, and pickling one NumPy scalar takes longer than
stepping some envs. So a worker learns the *form* of each info, which is its keys and their types,
and tells the parent of it once. From then on such an info is a row of bytes in a table. One that
has no form, as it holds text, objects or large arrays, is *loose*, and travels in a message.
"""

import contextlib
import hashlib
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecenv._core.columns import TABLE_ROW_BYTES
from vecenv._core.trees import as_array

Info = dict[Any, Any]
Infos = dict[int, Info]
"""The info of each env, or row, that has one."""

_CODES: dict[type, str] = {bool: "?", int: "q", float: "d"} | {
    np.dtype(code).type: code for code in "?bBhHiIlLqQfd"
}
"""How `struct` packs each type of number."""
_DEEPEST = 8
_MOST_FORMS = _MOST_PLANS = 256
"""Keys that are new at every step would otherwise fill the memory."""


class Field(NamedTuple):
    """A number, an array, or an empty dict."""

    path: tuple[str, ...]
    kind: type
    dtype: str = ""
    shape: tuple[int, ...] = ()

    @property
    def code(self) -> str:
        if self.kind is np.ndarray:
            return f"0q{math.prod(self.shape) * np.dtype(self.dtype).itemsize}s"
        return _CODES.get(self.kind, "")


Form = tuple[Field, ...]


class _Packer(NamedTuple):
    form_id: int
    pack_into: Any


_NESTED = _Packer(0, None)


class InfoWriter:
    """A worker's side. A form's id is its hash, so that all workers agree without a word."""

    def __init__(self) -> None:
        self._packers: dict[tuple[Any, ...], _Packer | None] = {}
        self.new_forms: dict[int, Form] = {}
        """Those that the parent has yet to be told of."""
        self.widest = 0

    def forget_forms(self) -> None:
        """The reply that told of one may have been dropped."""
        self._packers, self.new_forms = {}, {}

    def write(self, infos: Infos, form_ids: memoryview, table: memoryview) -> Infos:
        """Write the info of each of these rows. The result has the loose ones."""
        loose, packers = {}, self._packers
        for row, info in infos.items():
            values: Any = info.values()
            signature = (*info, *map(type, values))
            packer = packers.get(signature) or self._learn_flat(signature)
            if packer is _NESTED:
                packer, values = self._flatten(info)
            if packer:
                try:
                    packer[1](table, row * TABLE_ROW_BYTES, *values)
                    form_ids[row] = packer[0]
                    continue
                except struct.error:  # An int beyond 64 bits.
                    pass
            form_ids[row] = 0
            if info:
                loose[row] = info
        return loose

    def _learn_flat(self, signature: tuple[Any, ...]) -> _Packer | None:
        if not signature or signature in self._packers or len(self._packers) >= _MOST_FORMS:
            return None
        keys, kinds = signature[: len(signature) // 2], signature[len(signature) // 2 :]
        packer = None
        if all(map(_is_plain_key, keys)):
            if all(kind in _CODES for kind in kinds):
                packer = self._learn(tuple(map(Field, zip(keys), kinds)))
            elif all(kind in _CODES or kind in (dict, np.ndarray) for kind in kinds):
                packer = _NESTED
        self._packers[signature] = packer
        return packer

    def _flatten(self, info: Info) -> tuple[_Packer | None, list[Any]]:
        fields: list[tuple[Any, ...]] = []
        values: list[Any] = []
        if not _take_apart(info, (), fields, values):
            return None, values
        signature = (None, *fields)
        if signature not in self._packers and len(self._packers) < _MOST_FORMS:
            self._packers[signature] = self._learn(tuple(Field(*field) for field in fields))
        return self._packers.get(signature), values

    def _learn(self, form: Form) -> _Packer | None:
        layout = struct.Struct("".join(field.code for field in form))
        if layout.size > TABLE_ROW_BYTES:
            return None
        form_id = int.from_bytes(hashlib.blake2b(repr(form).encode(), digest_size=8).digest())
        self.new_forms[form_id], self.widest = form, max(self.widest, layout.size)
        return _Packer(form_id, layout.pack_into)


def _is_plain_key(key: Any) -> bool:
    return type(key) is str and key != "final_obs"  # Gymnasium batches that one as objects.


def _take_apart(info: Info, path: tuple[str, ...], fields: list[Any], values: list[Any]) -> bool:
    """Add the info's fields and their values. False if it has no form."""
    if not info:
        fields.append((path, dict))
    for key, value in info.items():
        kind = type(value)
        if not _is_plain_key(key):
            return False
        if kind in _CODES:
            fields.append(((*path, key), kind))
            values.append(value)
        elif kind is np.ndarray and value.ndim and value.dtype.kind in "biuf":
            if value.nbytes > TABLE_ROW_BYTES:
                return False
            fields.append(((*path, key), kind, value.dtype.str, value.shape))
            values.append(value.tobytes())
        elif (
            kind is not dict
            or len(path) == _DEEPEST
            or not _take_apart(value, (*path, key), fields, values)
        ):
            return False
    return True


class Cells(NamedTuple):
    """A value for every row of a batch, of which a mask says which count."""

    array: np.ndarray
    kind: type

    def values(self, rows: np.ndarray) -> list[Any]:
        """The values of these rows, in the types that the envs gave them."""
        picked = self.array[rows]
        return picked.tolist() if self.kind in (bool, int, float) else list(picked)


Part = tuple[int | np.ndarray, Info]
"""One row and its info, or a mask of rows and an info with `Cells` in the place of values."""


_Plan = list[tuple[str, str, np.ndarray, list[tuple[int, np.ndarray]]]]
"""For each key: it and its mask's, a zero of its dtype, and its cells in each form that has it."""


class InfoTable:
    """The parent's side. Reading takes the loose infos out. `env_ids` is None for all envs."""

    def __init__(self, forms: dict[int, Form], form_ids: np.ndarray, table: np.ndarray) -> None:
        self._forms, self._form_ids, self._table = forms, form_ids, table
        self._views: dict[int, Info] = {}
        self._plans: dict[tuple[int, ...], _Plan | None] = {}
        """By the forms that are present."""
        self._uniform: dict[bytes, _Plan] = {}
        """By the ids of a table that has one form throughout."""
        self._everyone = np.ones(len(table), bool)
        self.loose: Infos = {}

    def batched(self, env_ids: np.ndarray | None) -> Info:
        """The infos of these envs, as one dict of arrays like that of Gymnasium's vector envs."""
        infos: Info = {}
        ids = self._form_ids
        if env_ids is None and (plan := self._uniform.get(ids.tobytes())):
            for key, mask_key, _, ((_, cells),) in plan:
                infos[key], infos[mask_key] = cells.copy(), self._everyone.copy()
            return infos
        ids = ids if env_ids is None else ids[env_ids]
        present = tuple(dict.fromkeys(ids.tolist()))
        if self.loose or not (plan := self._plans.get(present) or self._plan(present)):
            return batch_infos(self.parts(env_ids), len(ids))
        masks = ids == np.array(present, ids.dtype)[:, None]
        for key, mask_key, column, sources in plan:
            mask = None
            for form, cells in sources:
                column = np.where(masks[form], cells if env_ids is None else cells[env_ids], column)
                mask = masks[form].copy() if mask is None else mask | masks[form]
            infos[key], infos[mask_key] = column, mask
        return infos

    def listed(self, env_ids: np.ndarray | None = None) -> list[Info]:
        """Each env's info, as the env gave it."""
        infos: list[Info] = [{} for _ in range(len(self._table if env_ids is None else env_ids))]
        for rows, info in self.parts(env_ids):
            if isinstance(rows, int):
                infos[rows] = info
            else:
                chosen = rows.nonzero()[0]
                for row, own in zip(chosen.tolist(), _unbatched(info, chosen), strict=True):
                    infos[row] = own
        return infos

    def parts(self, env_ids: np.ndarray | None) -> list[Part]:
        """One for each form, and one for each loose info."""
        parts: list[Part] = []
        if self._forms:
            ids = self._form_ids if env_ids is None else self._form_ids[env_ids]
            for form_id in filter(None, dict.fromkeys(ids.tolist())):
                info = self._view(form_id)
                rows = ids == np.uint64(form_id)
                parts.append((rows, info if env_ids is None else _taken(info, env_ids)))
        if loose := self.loose:
            wanted = range(len(self._table)) if env_ids is None else env_ids.tolist()
            parts += [(row, loose.pop(env)) for row, env in enumerate(wanted) if env in loose]
        return parts

    def _view(self, form_id: int) -> Info:
        """The whole table, read as that form."""
        if form_id in self._views:
            return self._views[form_id]
        info, codes = self._views.setdefault(form_id, {}), ""
        for field in self._forms[form_id]:
            *outer, key = field.path
            inner = info
            for name in outer:
                inner = inner.setdefault(name, {})
            if field.kind is dict:
                inner[key] = {}
                continue
            codes += field.code
            dtype = np.dtype(field.dtype or field.kind)
            stop = struct.calcsize(codes)
            cells = self._table[:, stop - math.prod(field.shape) * dtype.itemsize : stop].view(
                dtype
            )
            inner[key] = Cells(cells.reshape(len(cells), *field.shape), field.kind)
        return info

    def _plan(self, present: tuple[int, ...]) -> _Plan | None:
        """`batch_infos` worked out ahead, if each key of these forms is a number of one dtype."""
        if present in self._plans or len(self._plans) >= _MOST_PLANS:
            return None
        self._plans[present] = None
        by_key: dict[str, list[tuple[int, Cells]]] = {}
        for form, form_id in enumerate(present):
            for key, cells in self._view(form_id).items() if form_id else ():
                sources = by_key.setdefault(key, [])
                sources.append((form, cells))
                if not (type(cells) is Cells and _are_alike(cells, sources[0][1])):
                    return None
                if cells.kind is np.ndarray:
                    return None
        plan = self._plans[present] = [
            (key, f"_{key}", np.zeros((), own[0][1].array.dtype), [(f, x.array) for f, x in own])
            for key, own in by_key.items()
        ]
        if len(present) == 1:
            self._uniform[np.full_like(self._form_ids, present[0]).tobytes()] = plan
        return plan


def _taken(info: Info, env_ids: np.ndarray) -> Info:
    return {
        key: Cells(x.array[env_ids], x.kind) if type(x) is Cells else _taken(x, env_ids)
        for key, x in info.items()
    }


def _unbatched(info: Info, rows: np.ndarray) -> Iterator[Info]:
    columns = [x.values(rows) if type(x) is Cells else _unbatched(x, rows) for x in info.values()]
    for values in zip(*columns, strict=True) if columns else [()] * len(rows):
        yield dict(zip(info, values))  # noqa: B905


def batch_infos(parts: Sequence[Part], count: int) -> Info:
    """Gymnasium's batched infos for `count` rows. A row's later part overrules an earlier one."""
    by_key: dict[Any, list[tuple[Any, Any]]] = {}
    for rows, info in parts:
        for key, value in info.items():
            by_key.setdefault(key, []).append((rows, value))
    infos = {}
    for key, found in by_key.items():
        infos[key], infos[f"_{key}"] = _column(key, found, count), _mask(found, count)
    return infos


def _mask(found: list[tuple[Any, Any]], count: int) -> np.ndarray:
    present = np.zeros(count, bool)
    for rows, _ in found:
        present[rows] = True
    return present


def _column(key: Any, found: list[tuple[Any, Any]], count: int) -> Any:
    """One key's values, in the type that Gymnasium picks unless that would lose any."""
    first = found[0][1]
    if (
        isinstance(first, dict)
        and key != "final_obs"
        and all(isinstance(x, dict) for _, x in found)
    ):
        return batch_infos(found, count)
    if type(first) is Cells and all(type(x) is Cells and _are_alike(x, first) for _, x in found):
        if first.kind is object:
            return first.array
        column = np.zeros(first.array.shape, first.array.dtype)
        for rows, cells in found:
            np.copyto(column.T, cells.array.T, where=rows)
        return column
    values: dict[int, Any] = {}
    for rows, value in found:
        if isinstance(rows, np.ndarray):
            chosen = rows.nonzero()[0]
            own = value.values(chosen) if type(value) is Cells else _unbatched(value, chosen)
            values |= zip(chosen.tolist(), own, strict=True)
        else:
            values[rows] = value
    numbers = None if key == "final_obs" else _numbers(values, count)
    return _objects(values, count) if numbers is None else numbers


def _are_alike(cells: Cells, other: Cells) -> bool:
    """Gymnasium batches NumPy's bools as objects."""
    same = (cells.array.dtype, cells.array.shape) == (other.array.dtype, other.array.shape)
    return same and cells.kind is not np.bool_


def _numbers(values: dict[int, Any], count: int) -> np.ndarray | None:
    first = values[min(values)]
    shape = first.shape if isinstance(first, np.ndarray) else ()
    if not (type(first) in (int, float, bool) or isinstance(first, np.number | np.ndarray)):
        return None
    if type(first) in _CODES and len(set(map(type, values.values()))) == 1:
        with contextlib.suppress(OverflowError):
            column = np.zeros(count, type(first))
            column[[*values]] = [*values.values()]
            return column
    numeric = int | float | np.generic | np.ndarray
    if not all(isinstance(value, numeric) for value in values.values()):
        return None
    arrays = {row: np.asarray(value) for row, value in values.items()}
    dtype = _common_dtype(np.asarray(first).dtype, list(arrays.values()))
    if dtype is None or any(array.shape != shape for array in arrays.values()):
        return None
    column = np.zeros((count, *shape), dtype)
    for row, array in arrays.items():
        column[row, ...] = array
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
    for row, value in values.items():
        column[row] = value
    return column


def info_of_row(infos: Any, row: int) -> dict[str, Any]:
    """One env's info, out of Gymnasium's batched ones or `DictInfoToList`'s list."""
    if not isinstance(infos, Mapping):
        return dict(infos[row])
    info, masks = {}, {f"_{key}" for key in infos}
    for key, column in infos.items():
        if key in masks and f"_{key}" not in infos:
            continue
        if f"_{key}" not in infos or infos[f"_{key}"][row]:
            info[key] = info_of_row(column, row) if isinstance(column, dict) else column[row]
    return info


def figures_in(info: Any, keywords: Sequence[str]) -> dict[str, float]:
    """The entries `keywords` of one env's info, with NaN for a missing one.

    A dot goes into a nested dict.
    """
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
