"""The latest steps, before the journal sorts them into the envs' histories."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vecenv._data.actions import StepReader
from vecenv._data.columns import Layout
from vecenv._data.trees import Tree

_MOST_STEPS = 4096
_MOST_BYTES = 32 << 20


class EnvSteps(NamedTuple):
    """One env's part of the recent steps, with a row for each that it took."""

    env_id: int
    numbers: np.ndarray
    """Their positions among all recent steps."""
    actions: list[np.ndarray]
    rewards: np.ndarray
    ended: np.ndarray


class RecentSteps:
    """A step is kept as the bytes that it was anyway, so that it costs next to nothing.

    Actions are replayed in the caller's dtypes, so all steps must have the same ones.
    """

    def __init__(self, layout: Layout, actions: Tree) -> None:
        self.steps: list[tuple[bytes, bytes, bytes]] = []
        """The command, and the rewards and the flags `ended` of its envs."""
        self._layout = layout
        self._reader = StepReader(actions, range(layout.num_envs))
        self._dtypes, self._room = b"", 0

    def add(self, command: bytes, rewards: bytes, ended: bytes) -> bool:
        """False if the earlier steps must be taken first."""
        if self._room <= 0 or command[self._reader.dtypes] != self._dtypes:
            if self.steps:
                return False
            self._dtypes, self._room = command[self._reader.dtypes], _MOST_BYTES
        self._room -= _MOST_BYTES // _MOST_STEPS + len(command) + len(rewards)
        self.steps.append((command, rewards, ended))
        return True

    def take(self) -> Iterator[EnvSteps]:
        """For each env that has stepped."""
        steps, self.steps, self._room = self.steps, [], 0
        if not steps:
            return
        commands, rewards, ended = zip(*steps, strict=True)
        listed, actions = self._reader.read_all(commands)
        columns = [
            *actions,
            np.frombuffer(b"".join(rewards)).reshape(-1, *self._layout.reward_shape),
            np.frombuffer(b"".join(ended), bool),
        ]
        for env_id, numbers, rows in self._rows_by_env(listed):
            *own_actions, own_rewards, own_ended = (column[rows].copy() for column in columns)
            yield EnvSteps(env_id, numbers, own_actions, own_rewards, own_ended)

    def _rows_by_env(
        self, listed: Sequence[Sequence[int] | None]
    ) -> Iterator[tuple[int, np.ndarray, slice | np.ndarray]]:
        count, numbers = self._layout.num_envs, np.arange(len(listed))
        if not any(listed):
            yield from ((env_id, numbers, slice(env_id, None, count)) for env_id in range(count))
            return
        stepped = [ids or range(count) for ids in listed]
        env_ids = np.fromiter(itertools.chain(*stepped), int)
        numbers, order = numbers.repeat([*map(len, stepped)]), env_ids.argsort(kind="stable")
        present, firsts = np.unique(env_ids[order], return_index=True)
        for env_id, rows in zip(present.tolist(), np.split(order, firsts[1:]), strict=True):
            yield env_id, numbers[rows], rows
