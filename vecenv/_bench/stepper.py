"""Driving a vector env with random actions, at next to no cost of the driver's own."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import batch_space

from vecenv._bench.race import Contender, Slice

_BATCHES_DRAWN = 512


def random_batches(space: Space, rows: int, seed: int = 0) -> list[Any]:
    """Batches of actions to cycle through: drawing one costs more than a cheap env's step."""
    batched = batch_space(space, rows)
    batched.seed(seed)
    return [batched.sample() for _ in range(_BATCHES_DRAWN)]


class Stepper:
    """Makes contenders of a freshly reset vector env with next-step autoreset.

    The filler step after an episode's end is not counted. During a slice the flags are only
    copied; they are counted after the clock has stopped.
    """

    def __init__(self, envs: Any, num_envs: int, action_space: Space) -> None:
        self._envs = envs
        self._num_envs = num_envs
        self._action_space = action_space
        self._filler_due = np.zeros(num_envs, bool)

    @classmethod
    def after_reset(cls, envs: Any) -> "Stepper":
        envs.reset(seed=0)
        return cls(envs, envs.num_envs, envs.single_action_space)

    def lock_step(self) -> Contender:
        batches = self._batches(self._num_envs)

        def contender(seconds: float) -> Slice:
            step, clock = self._envs.step, time.perf_counter
            terminations, truncations = bytearray(), bytearray()
            start = clock()
            for actions in batches:
                # The observation is held through the next step, as in any real loop.
                _observations, _, terminated, truncated, _ = step(actions)
                terminations += terminated.tobytes()
                truncations += truncated.tobytes()
                if (elapsed := clock() - start) >= seconds:
                    break
            env_ids = np.arange(len(terminations)) % self._num_envs
            return Slice(self._real_steps(env_ids, terminations, truncations), elapsed)

        return contender

    def first_ready(self, batch_size: int) -> Contender:
        """Keeps every env in flight and answers `batch_size` at a time, with `send` and `recv`."""
        openings, batches = self._batches(self._num_envs), self._batches(batch_size)

        def contender(seconds: float) -> Slice:
            send, recv, clock = self._envs.send, self._envs.recv, time.perf_counter
            terminations, truncations, env_ids = bytearray(), bytearray(), []
            in_flight = self._num_envs
            start = clock()
            send(next(openings))
            while in_flight:
                _observations, _, terminated, truncated, _, ready = recv(min(batch_size, in_flight))
                if in_flight == self._num_envs and clock() - start < seconds:
                    send(next(batches), ready)
                else:
                    in_flight -= len(ready)
                terminations += terminated.tobytes()
                truncations += truncated.tobytes()
                env_ids.append(ready)
            elapsed = clock() - start
            steps = self._real_steps(np.concatenate(env_ids), terminations, truncations)
            return Slice(steps, elapsed)

        return contender

    def _batches(self, rows: int) -> Iterator[Any]:
        return itertools.cycle(random_batches(self._action_space, rows))

    def _real_steps(
        self, env_ids: np.ndarray, terminations: bytearray, truncations: bytearray
    ) -> int:
        ended = np.frombuffer(terminations, bool) | np.frombuffer(truncations, bool)
        fillers = self._filler_due.sum() + ended.sum()
        self._filler_due[env_ids] = ended  # of an env's rows, the last one stays
        return int(len(ended) - fillers + self._filler_due.sum())
