"""The workloads, and the settings under which the C++ peers do the same work."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

import vecenv
from benchmarks.envs import Computing, Free
from vecenv._core.system import usable_cores
from vecenv._vector.make import make_factory


@dataclass(frozen=True)
class Workload:
    title: str
    env: Any
    num_envs: int
    frame_skip: int = 1
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    # Frames that the env skips by itself, which count towards frames/s.
    inner_frames: int = 1
    # Where this is set, `send` and `recv` are timed too, with this many rows at a time.
    recv_size: int | None = None
    envpool: dict[str, Any] | None = None
    ale: dict[str, Any] | None = None
    # What the other Python engines and the limit run, where their users would not have our env.
    for_python_peers: Callable[[], Any] | None = None

    def factory(self) -> Callable[[], Any]:
        return self.for_python_peers or make_factory(
            self.env, env_kwargs=self.env_kwargs, frame_skip=self.frame_skip
        )

    def factories(self) -> list[Callable[[], Any]]:
        return [self.factory()] * self.num_envs

    def make(self, **keywords: Any) -> Any:
        return vecenv.make(
            self.env,
            self.num_envs,
            env_kwargs=self.env_kwargs,
            frame_skip=self.frame_skip,
            **keywords,
        )


_CARTPOLE = {"task_id": "CartPole-v1"}
_DOOM = {"task_id": "DefendTheCenter-v1", "stack_num": 1, "frame_skip": 4}
_RAW_PONG = {
    "img_height": 210,
    "img_width": 160,
    "stack_num": 1,
    "repeat_action_probability": 0.25,
    "use_fire_reset": False,
}
_STANDARD_ATARI = {"repeat_action_probability": 0.25, "use_fire_reset": False}


def _wrapped_breakout() -> Any:
    game = gymnasium.make("ale_py:ALE/Breakout-v5", frameskip=1)
    return FrameStackObservation(AtariPreprocessing(game), 4)


WORKLOADS = {
    "cartpole8": Workload("CartPole-v1 x8", "CartPole-v1", 8, envpool=_CARTPOLE),
    "cartpole64": Workload("CartPole-v1 x64", "CartPole-v1", 64, envpool=_CARTPOLE),
    "halfcheetah": Workload(
        "HalfCheetah-v5 x16", "HalfCheetah-v5", 16, envpool={"task_id": "HalfCheetah-v5"}
    ),
    "hopper": Workload("Hopper-v5 x12", "Hopper-v5", 12, envpool={"task_id": "Hopper-v5"}),
    "pong": Workload(
        "ALE/Pong-v5 x8",
        "ale_py:ALE/Pong-v5",
        8,
        inner_frames=4,
        envpool={"task_id": "Pong-v5", "gray_scale": False, "noop_max": 1, **_RAW_PONG},
        ale={"game": "pong", "grayscale": False, "maxpool": False, "noop_max": 0, **_RAW_PONG},
    ),
    "breakout": Workload(
        "Standard Breakout x16",
        "atari/Breakout",
        16,
        inner_frames=4,
        envpool={"task_id": "Breakout-v5", **_STANDARD_ATARI},
        ale={"game": "breakout", **_STANDARD_ATARI},
        for_python_peers=_wrapped_breakout,
    ),
    "doom": Workload("Doom x8", "doom/defend_the_center", 8, frame_skip=4),
    "doom-color": Workload(
        "Doom x8, 320x240 colour",
        "doom/defend_the_center",
        8,
        frame_skip=4,
        env_kwargs={"resolution": "320x240", "color": True},
        envpool=_DOOM,
    ),
    "frames": Workload("Frames x16", functools.partial(Free, (240, 320, 3)), 16),
    "uneven": Workload("Uneven x16", functools.partial(Computing, 0.0001, 0.002), 16, recv_size=8),
}


def _enlarged(name: str, num_envs: int) -> Workload:
    workload = WORKLOADS[name]
    title = workload.title.replace(f"x{workload.num_envs}", f"x{num_envs}")
    recv_size = workload.recv_size and num_envs // 2
    return replace(workload, title=title, num_envs=num_envs, recv_size=recv_size)


_FOR_MANY_CORES = {
    "cartpole1024": _enlarged("cartpole64", 1024),
    "halfcheetah128": _enlarged("halfcheetah", 128),
    "breakout64": _enlarged("breakout", 64),
    "doom32": _enlarged("doom", 32),
    "doom-color32": _enlarged("doom-color", 32),
    "uneven64": _enlarged("uneven", 64),
}
_MANY_CORES = 8
DEFAULT_WORKLOADS = [*WORKLOADS, *(_FOR_MANY_CORES if usable_cores() >= _MANY_CORES else ())]
WORKLOADS |= _FOR_MANY_CORES
