"""MuJoCo's `MjData` and `MjModel`, as far as a step reads them.

`mj_getState` is not enough: envs read positions that the last step has left behind. So all of the
data's own buffer is copied. Only numbers that index nothing are, as they may come from a file.
"""

import sys
import zlib
from typing import Any

import numpy as np

_ASSETS = ("tex_", "mesh_", "skin_", "bvh_", "oct_")
_HARMLESS_INTEGERS = ("geom_contype", "geom_conaffinity")
_HARMLESS_OPTIONS = ("disableflags", "disableactuator", "iterations")


def physics_for(value: Any) -> "Physics | None":
    """None unless `value` is an `MjData` whose state is all in its arrays."""
    mujoco = sys.modules.get("mujoco")
    if not (mujoco and type(value) is mujoco.MjData and hasattr(value, "model")):
        return None
    model = value.model
    sleeps = model.opt.enableflags & int(getattr(mujoco.mjtEnableBit, "mjENBL_SLEEP", 0))
    return None if model.nplugin or model.nflex or sleeps else Physics(value)


class Physics:
    def __init__(self, data: Any) -> None:
        self._data, self._model = data, data.model
        self.parts = data, data.model
        first = _address(data.qpos)
        in_buffer = {
            name: array
            for name, array in _arrays_of(data).items()
            if first <= _address(array) < first + data.nbuffer
        }
        self._state = _Arrays([array for array in in_buffer.values() if _is_harmless(array)])
        of_model = _arrays_of(self._model)
        of_model = {name: a for name, a in of_model.items() if not name.startswith(_ASSETS)}
        settable = {n for n, a in of_model.items() if _is_harmless(a) or n in _HARMLESS_INTEGERS}
        options = self._model.opt
        self._parameters = _Arrays(
            [a for name, a in of_model.items() if name in settable]
            + [*_arrays_of(options).values()]
        )
        self._structure = _Arrays([a for name, a in of_model.items() if name not in settable])
        self._options = [
            name
            for name in dir(options)
            if type(getattr(options, name)) is float or name in _HARMLESS_OPTIONS
        ]

    def take(self) -> list[Any]:
        return [self._settings(), [self._state.read(), self._data.time]]

    def put(self, taken: list[Any]) -> bool:
        (parameters, options), (state, self._data.time) = taken
        if is_altered := [parameters, options] != self._settings():
            self._parameters.write(parameters)
            for name, value in zip(self._options, options, strict=True):
                setattr(self._model.opt, name, value)
        self._state.write(state)
        sys.modules["mujoco"].mj_collision(self._model, self._data)  # Contacts lie elsewhere.
        return is_altered

    def reseed(self, seed: int) -> None:
        """It has no luck."""

    def _settings(self) -> list[Any]:
        return [self._parameters.read(), [getattr(self._model.opt, name) for name in self._options]]

    def structure(self) -> int:
        options = self._model.opt
        return zlib.crc32(self._structure.read() + bytes([options.integrator, options.solver]))


class _Arrays:
    def __init__(self, arrays: list[np.ndarray]) -> None:
        self._views = [array.reshape(-1).view(np.uint8).data for array in arrays]
        ends = np.cumsum([len(view) for view in self._views]).tolist()
        self._places = [*map(slice, [0, *ends], ends)]

    def read(self) -> bytes:
        return b"".join(self._views)

    def write(self, data: bytes) -> None:
        if len(data) != self._places[-1].stop:
            raise ValueError("it is of another MuJoCo model, or another version of MuJoCo")
        for view, place in zip(self._views, self._places, strict=True):
            view[:] = data[place]


def _arrays_of(owner: Any) -> dict[str, np.ndarray]:
    values = {name: getattr(owner, name, None) for name in dir(owner) if not name.startswith("_")}
    return {
        n: v for n, v in values.items() if type(v) is np.ndarray and v.size and v.base is not None
    }


def _is_harmless(array: np.ndarray) -> bool:
    return array.dtype.kind in "fb" or array.dtype == np.uint8


def _address(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])
