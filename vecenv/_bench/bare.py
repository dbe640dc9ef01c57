"""One process of the limit: it steps its envs with no plumbing, for as long as it is told."""

import contextlib
import itertools
import pickle
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, create_empty_array, iterate

from vecenv._bench.race import Contender, Slice, combined, random_batches, repeating


def serve(descriptor: int) -> None:
    """Answer each number of seconds with a `Slice`, or once with a traceback, until None comes."""
    with Connection(descriptor) as parent, contextlib.ExitStack() as stack:
        try:
            factory, seeds, threads = pickle.loads(parent.recv_bytes())
            if threads > 1:
                contender = _on_threads(factory, seeds, threads, stack)
            else:
                contender = _in_order(factory, seeds, stack)
            parent.send(None)
            while (seconds := parent.recv()) is not None:
                parent.send(contender(seconds))
        except (EOFError, ConnectionError):
            pass
        except Exception:
            parent.send(traceback.format_exc())


def _in_order(factory: Any, seeds: range, stack: contextlib.ExitStack) -> Contender:
    return _free_running([stack.enter_context(contextlib.closing(factory())) for _ in seeds], seeds)


def _on_threads(factory: Any, seeds: range, threads: int, stack: contextlib.ExitStack) -> Contender:
    """Each thread builds, steps and closes its own share of the envs."""
    started = []
    for first in range(min(threads, len(seeds))):
        thread, own = stack.enter_context(ThreadPoolExecutor(1)), contextlib.ExitStack()
        stack.callback(thread.submit, own.close)
        started.append((thread, thread.submit(_in_order, factory, seeds[first::threads], own)))
        started[0][1].result()  # The first alone, for its imports.
    parts = [(thread, contender.result()) for thread, contender in started]

    def contender(seconds: float) -> Slice:
        running = [thread.submit(own, seconds) for thread, own in parts]
        return combined([each.result() for each in running])

    return contender


def _free_running(envs: list[gymnasium.Env], seeds: range) -> Contender:
    for env, seed in zip(envs, seeds, strict=True):
        env.reset(seed=seed)
    count, action_space = len(envs), envs[0].action_space
    write = _writer(envs[0].observation_space, count)
    batched = batch_space(action_space, count)
    plans = itertools.cycle(
        [
            list(zip(range(count), envs, iterate(batched, actions), strict=True))
            for actions in random_batches(action_space, count, seeds[0])
        ]
    )

    def step_all() -> int:
        for row, env, action in next(plans):
            observation, _, terminated, truncated, _ = env.step(action)
            write(row, observation)
            if terminated or truncated:
                write(row, env.reset()[0])
        return count

    return repeating(step_all)


def _writer(space: spaces.Space, rows: int) -> Callable[[int, Any], None]:
    """A function that stores an observation in one row of a batch."""
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        batch: Any = create_empty_array(space, rows)
        return batch.__setitem__
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        kept: dict[int, Any] = {}
        return kept.__setitem__
    parts: Any = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    writers = [(key, _writer(part, rows)) for key, part in parts]

    def write(row: int, observation: Any) -> None:
        for key, write_part in writers:
            write_part(row, observation[key])

    return write
