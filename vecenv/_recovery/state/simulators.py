"""The state of MuJoCo, Box2D and other simulators, which is in no attribute."""

import functools
import operator
import sys
import zlib
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from vecenv._recovery.state.atari import atari_for

# The state of an env that is no attribute, as far as it can be copied.

COUNTERS = "tallies"
"""The label under which checkpoints store an env's `_counters`."""


class Simulator(Protocol):
    parts: tuple[Any, ...]
    """The objects that it answers for."""

    def can_copy(self) -> bool:
        """Whether `take` would hold all of its state at this moment."""
        return True

    def take(self) -> list[Any]: ...

    def structure(self) -> int:
        """Equal for those that can take each other's state."""
        return 0

    def assets(self) -> int:
        """A checksum like `structure`, of the parts that are slow to read."""
        return 0

    def put(self, taken: list[Any]) -> bool | None:
        """True if that has changed something that outlasts a reset."""

    def reseed(self, seed: int) -> None:
        """Seed its generator, if it has one."""
        return None


def simulators_of(objects: Mapping[str, Any], env: Any) -> dict[str, Simulator]:
    """The simulators among the objects that the factory made, by their labels."""
    found: dict[str, Simulator] = {}
    for label, value in objects.items():
        # How hard a paddle is turned sticks too, and cannot be found by trying.
        atari = None if getattr(env, "continuous", False) else atari_for(value)
        if simulator := atari or physics_for(value):
            found[label] = simulator
    if hasattr(type(env), "_counters"):
        found[COUNTERS] = _Counters(env)
    return found


class _Counters(Simulator):
    """What an env counts for its logs, and misses in a replay that renders nothing."""

    parts = ()

    def __init__(self, env: Any) -> None:
        self._env = env

    def take(self) -> list[Any]:
        return list(self._env._counters)

    def put(self, taken: list[Any]) -> None:
        self._env._counters = taken


# MuJoCo's `MjData` and `MjModel`, as far as a step reads them.
#
# `mj_getState` is not enough: envs read positions that the last step has left behind. So all of the
# data's own buffer is copied. Only numbers that index nothing are, as they may come from a file.
# Contacts and constraints are made anew from them, and given the forces that they had.

_ASSETS = ("tex_", "mesh_", "skin_", "bvh_", "oct_")
_HARMLESS_INTEGERS = ("geom_contype", "geom_conaffinity")
_SWITCHES = ("disableflags", "disableactuator", "iterations")


def physics_for(value: Any) -> "Physics | None":
    """None unless `value` is an `MjData` whose state is all in its arrays."""
    mujoco = sys.modules.get("mujoco")
    if not (mujoco and type(value) is mujoco.MjData and hasattr(value, "model")):
        return None
    model = value.model
    return None if model.nplugin or model.nflex else Physics(value)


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
        self._assets = [
            a.data for name, a in of_model.items() if name.startswith(("tex_", "mesh_"))
        ]
        of_model = {name: a for name, a in of_model.items() if not name.startswith(_ASSETS)}
        settable = {n for n, a in of_model.items() if _is_harmless(a) or n in _HARMLESS_INTEGERS}
        options = self._model.opt
        self._parameters = _Arrays(
            [a for name, a in of_model.items() if name in settable]
            + [*_arrays_of(options).values()]
        )
        self._structure = _Arrays([a for name, a in of_model.items() if name not in settable])
        self._options = _numbers_of(options, float, *_SWITCHES)
        self._more_options = [x for x in _numbers_of(options, int) if x not in _SWITCHES]
        self._statistics = _numbers_of(self._model.stat, float)
        self._readers = [
            functools.partial(operator.attrgetter(*names), owner) for owner, names in self._named()
        ]

    def can_copy(self) -> bool:
        return not _sleeps(self._model)

    def take(self) -> list[Any]:
        data, mujoco = self._data, sys.modules["mujoco"]
        options, *more = (list(read()) for read in self._readers)
        at_limit = data.efc_id[data.efc_type == int(mujoco.mjtConstraint.mjCNSTR_LIMIT_JOINT)]
        constraints = [at_limit.tolist(), data.efc_force.tobytes(), data.efc_pos.tobytes()]
        return [
            [self._parameters.read(), options],
            [self._state.read(), data.time],
            more,
            constraints,
        ]

    def put(self, taken: list[Any]) -> bool:
        """Older checkpoints have None for the last two parts."""
        (parameters, options), (state, self._data.time), more, constraints = taken
        if is_altered := parameters != self._parameters.read():
            self._parameters.write(parameters)
        for (owner, names), read, values in zip(
            self._named(), self._readers, [options, *(more or ())], strict=False
        ):
            if tuple(values) != read():
                is_altered = True
                for name, value in zip(names, values, strict=True):
                    setattr(owner, name, value)
        self._state.write(state)
        sys.modules["mujoco"].mj_collision(self._model, self._data)
        if constraints and constraints[1]:
            self._put_constraints(*constraints)
        return is_altered

    def reseed(self, seed: int) -> None:
        """It has no generator."""

    def structure(self) -> int:
        return zlib.crc32(self._structure.read())

    def assets(self) -> int:
        return functools.reduce(
            lambda checksum, array: zlib.crc32(array, checksum), self._assets, 0
        )

    def _named(self) -> list[tuple[Any, list[str]]]:
        """The settings that are single numbers."""
        options, statistics = self._model.opt, self._model.stat
        return [
            (options, self._options),
            (options, self._more_options),
            (statistics, self._statistics),
        ]

    def _put_constraints(self, at_limit: list[int], *arrays: bytes) -> None:
        """They stem from before the last step moved the joints, when others were at a limit."""
        model, data = self._model, self._data
        limited, positions = model.jnt_limited, data.qpos
        kept_limited, kept_positions = limited.copy(), positions.copy()
        limited[:] = False
        for joint in at_limit:
            limited[joint] = True
            positions[model.jnt_qposadr[joint]] = model.jnt_range[joint, 0] - 1
        try:
            sys.modules["mujoco"].mj_makeConstraint(model, data)
        finally:
            limited[:], positions[:] = kept_limited, kept_positions
        for rows, stored in zip((data.efc_force, data.efc_pos), arrays, strict=True):
            # Those of contacts come last, and fit even if a ball joint's limit is missing.
            values = np.frombuffer(stored, rows.dtype)
            if count := min(len(rows), len(values)):
                rows[-count:] = values[-count:]


class _Arrays:
    def __init__(self, arrays: list[np.ndarray]) -> None:
        self._views = [array.reshape(-1).view(np.uint8).data for array in arrays]
        ends = np.cumsum([len(view) for view in self._views]).tolist()
        self._spans = [*map(slice, [0, *ends], ends)]

    def read(self) -> bytes:
        return b"".join(self._views)

    def write(self, data: bytes) -> None:
        if len(data) != self._spans[-1].stop:
            raise ValueError("it is of another MuJoCo model, or another version of MuJoCo")
        for view, span in zip(self._views, self._spans, strict=True):
            view[:] = data[span]


def _sleeps(model: Any) -> bool:
    sleep = getattr(sys.modules["mujoco"].mjtEnableBit, "mjENBL_SLEEP", 0)
    return bool(model.opt.enableflags & int(sleep))


def _numbers_of(owner: Any, kind: type, *also: str) -> list[str]:
    names = [name for name in dir(owner) if not name.startswith("_")]
    return [name for name in names if type(getattr(owner, name)) is kind or name in also]


def _arrays_of(owner: Any) -> dict[str, np.ndarray]:
    values = {name: getattr(owner, name, None) for name in dir(owner) if not name.startswith("_")}
    return {
        n: v for n, v in values.items() if type(v) is np.ndarray and v.size and v.base is not None
    }


def _is_harmless(array: np.ndarray) -> bool:
    return array.dtype.kind in "fb" or array.dtype == np.uint8


def _address(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


# Box2D's worlds, in which the order of contacts depends on every body that they have ever held.


def worlds_of(env: Any) -> list[Any]:
    kind = getattr(sys.modules.get("Box2D"), "b2World", None)
    return [value for value in vars(env).values() if type(value) is kind]


def has_solid_ground(world: Any) -> bool:
    """Whether the world has static bodies that are no sensors.

    Without them, as on CarRacing's track, the order of contacts moves nothing.
    """
    static = sys.modules["Box2D"].b2_staticBody
    ground = [body for body in world.bodies if body.type == static]
    return any(not fixture.sensor for body in ground for fixture in body.fixtures)
