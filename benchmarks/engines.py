"""How each engine is started on a workload. Each is a context manager that yields a contender."""

import contextlib
import functools
import importlib
import importlib.util
import itertools
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from gymnasium.spaces import MultiBinary
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from benchmarks.workloads import Workload
from vecenv._bench.limit import limit
from vecenv._bench.race import Contender, Slice, Stepper, random_batches, repeating
from vecenv._core.system import usable_cores


@contextmanager
def lock_step(envs: Any) -> Iterator[Contender]:
    """Reset a Gymnasium vector env, race it with `step`, and close it."""
    with closing(envs):
        yield Stepper.after_reset(envs).lock_step()


@contextmanager
def sb3_lock_step(envs: Any) -> Iterator[Contender]:
    """The same for one of SB3's, where every row is a real transition."""
    with closing(envs):
        envs.seed(0)
        held = envs.reset()
        batches = itertools.cycle(random_batches(envs.action_space, envs.num_envs))

        def step() -> int:
            nonlocal held
            held = envs.step(next(batches))
            return envs.num_envs

        yield repeating(step)


def async_vector_env(workload: Workload) -> contextlib.AbstractContextManager[Contender]:
    return lock_step(AsyncVectorEnv(workload.factories(), context="fork"))


def subproc_vec_env(factories: list[Callable[[], Any]]) -> Any:
    """With its default start method, each of its workers would spend seconds importing torch."""
    from stable_baselines3.common.vec_env import SubprocVecEnv

    return SubprocVecEnv(factories, start_method="fork")


@contextmanager
def _first_ready(workload: Workload) -> Iterator[Contender]:
    assert workload.recv_size
    with workload.make() as envs:
        yield Stepper.after_reset(envs).first_ready(workload.recv_size)


@contextmanager
def _envpool(workload: Workload) -> Iterator[Contender]:
    import envpool

    os.makedirs("_vizdoom", exist_ok=True)  # Its Doom games race to make this, and a loser crashes.
    settings: dict[str, Any] = {"num_envs": workload.num_envs, "num_threads": usable_cores()}
    with closing(envpool.make_gymnasium(**settings, **workload.envpool or {})) as envs:
        envs.reset()
        # Its Doom takes one number per button, and declares no bounds to draw them from.
        is_doom = str(workload.env).startswith("doom/")
        actions = MultiBinary(envs.action_space.shape) if is_doom else envs.action_space
        yield Stepper(envs, workload.num_envs, actions).lock_step()


def _ale(workload: Workload) -> contextlib.AbstractContextManager[Contender]:
    from ale_py.vector_env import AtariVectorEnv

    settings: dict[str, Any] = {"num_threads": usable_cores(), **(workload.ale or {})}
    return lock_step(AtariVectorEnv(num_envs=workload.num_envs, **settings))


@contextmanager
def _pufferlib(workload: Workload) -> Iterator[Contender]:
    import pufferlib.emulation
    import pufferlib.vector

    # Its parent spins, so it needs a core of its own; and its workers must hold equal shares.
    spare_cores = max(usable_cores() - 1, 1)
    workers = max(count for count in range(1, spare_cores + 1) if workload.num_envs % count == 0)
    envs = pufferlib.vector.make(
        functools.partial(pufferlib.emulation.GymnasiumPufferEnv, env_creator=workload.factory()),
        backend=pufferlib.vector.Multiprocessing,
        num_envs=workload.num_envs,
        num_workers=workers,
    )
    with closing(envs):
        envs.reset(seed=0)
        turn = Stepper(envs, workload.num_envs, envs.single_action_space).lock_step()

        def signal_workers(number: int) -> None:
            for process in envs.processes:
                os.kill(process.pid, number)

        def contender(seconds: float) -> Slice:
            signal_workers(signal.SIGCONT)
            try:
                return turn(seconds)
            finally:  # Its workers would spin on through the next engine's turn.
                signal_workers(signal.SIGSTOP)

        try:
            yield contender
        finally:
            signal_workers(signal.SIGCONT)


class Engine(NamedTuple):
    title: str
    start: Callable[[Workload], contextlib.AbstractContextManager[Contender]]
    package: str = "vecenv"
    suits: Callable[[Workload], Any] = lambda workload: True

    def can_run(self, workload: Workload) -> bool:
        return bool(self.suits(workload) and importlib.util.find_spec(self.package))


# In starting order: those that fork go before any that start threads or hold games.
ENGINES = {
    "async": Engine("Async", async_vector_env),
    "subproc": Engine(
        "SB3 Subproc", lambda w: sb3_lock_step(subproc_vec_env(w.factories())), "stable_baselines3"
    ),
    "pufferlib": Engine("PufferLib", _pufferlib, "pufferlib"),
    "sync": Engine("Sync", lambda w: lock_step(SyncVectorEnv(w.factories()))),
    "envpool": Engine("EnvPool (C++)", _envpool, "envpool", lambda w: w.envpool),
    "ale": Engine("ale-py (C++)", _ale, "ale_py", lambda w: w.ale),
    "vecenv": Engine("vecenv", lambda w: lock_step(w.make())),
    "first-ready": Engine("vecenv send/recv", _first_ready, suits=lambda w: w.recv_size),
    "limit": Engine("Limit", lambda w: limit(w.factory(), w.num_envs)),
}
