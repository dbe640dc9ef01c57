"""Many reinforcement-learning environments in worker processes, behind one batched VecEnv."""

import importlib
from typing import TYPE_CHECKING, Any

import gymnasium

if TYPE_CHECKING:
    from vecenv._bench.benchmark import bench
    from vecenv._bench.tuning import tune
    from vecenv._core.errors import VecEnvError, WorkerCrash, WorkerTimeout
    from vecenv._engine.pool.episodes import EpisodeStats
    from vecenv._media.tiling import tile_images
    from vecenv._media.video import VideoRecorder
    from vecenv._recovery.snapshots import Snapshot
    from vecenv._vector.make import make, make_factory
    from vecenv._vector.vec_env import VecEnv

__version__ = "0.1.0"
__all__ = [
    "EpisodeStats",
    "Snapshot",
    "VecEnv",
    "VecEnvError",
    "VideoRecorder",
    "WorkerCrash",
    "WorkerTimeout",
    "bench",
    "make",
    "make_factory",
    "tile_images",
    "tune",
]

# Every worker imports this package, so its names load on first use.
_HOMES = {
    "EpisodeStats": "_engine.pool.episodes",
    "Snapshot": "_recovery.snapshots",
    "VecEnv": "_vector.vec_env",
    "VecEnvError": "_core.errors",
    "VideoRecorder": "_media.video",
    "WorkerCrash": "_core.errors",
    "WorkerTimeout": "_core.errors",
    "bench": "_bench.benchmark",
    "make": "_vector.make",
    "make_factory": "_vector.make",
    "tile_images": "_media.tiling",
    "tune": "_bench.tuning",
}
_SUBMODULES = ("atari", "cluster", "doom", "multiagent", "sampling", "sb3", "torch", "train")

# With no wrapper around it, a vector env can skip frames in one call to the engine.
gymnasium.register(
    "vecenv/Doom-v0", "vecenv.doom:DoomEnv", order_enforce=False, disable_env_checker=True
)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"vecenv.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'vecenv' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"vecenv.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
