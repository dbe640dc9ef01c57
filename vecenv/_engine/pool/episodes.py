"""Finished episodes: the statistics behind `log()`."""

import collections
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vecenv._data.records import EpisodeEnd
from vecenv._engine.pool.monitor import MonitorFiles

_KEPT_EPISODES = 10_000


@dataclass(frozen=True, eq=False)
class EpisodeStats:
    """The episodes that finished since the last `log()`. Lengths count agent steps.

    The count and the means cover all of them (the means are NaN for none). The arrays hold the
    last 10,000, and `extras` maps names such as Doom's "kills" to arrays like them.
    """

    episodes: int
    mean_return: float
    mean_length: float
    returns: np.ndarray = field(repr=False)
    lengths: np.ndarray = field(repr=False)
    env_ids: np.ndarray = field(repr=False)
    extras: Mapping[str, np.ndarray] = field(repr=False)


class EpisodeLog:
    """`take` may come from any thread or signal handler, even during a step.

    Python switches to those only at calls and loops, so both methods change all counts between two.
    """

    def __init__(self, files: MonitorFiles) -> None:
        self._files = files
        self.latest_extras: dict[int, dict[str, float]] = {}
        """Of each env's last episode, whether or not `take` has returned it."""
        self._kept: collections.deque[tuple[Any, ...]] = collections.deque(maxlen=_KEPT_EPISODES)
        self._count, self._return_sum, self._length_sum = 0, 0.0, 0

    def add(self, end: EpisodeEnd) -> None:
        env_id, _, _, total_reward, length, extras, _, _ = end
        self._count += 1
        self._return_sum += total_reward
        self._length_sum += length
        self._kept.append((env_id, total_reward, length, extras or {}))
        if extras:
            self.latest_extras[env_id] = extras
        if self._files.paths:
            self._files.add(end)

    def take(self) -> EpisodeStats:
        kept: collections.deque[tuple[Any, ...]] = collections.deque(maxlen=_KEPT_EPISODES)
        kept, self._kept = self._kept, kept
        count, return_sum, length_sum = self._count, self._return_sum, self._length_sum
        self._count, self._return_sum, self._length_sum = 0, 0.0, 0
        env_ids, returns, lengths, extras = zip(*kept, strict=True) if kept else [()] * 4
        return EpisodeStats(
            count,
            return_sum / count if count else math.nan,
            length_sum / count if count else math.nan,
            _frozen(returns, np.float64),
            _frozen(lengths, np.int64),
            _frozen(env_ids, np.int64),
            {
                name: _frozen([figures.get(name, math.nan) for figures in extras], np.float64)
                for name in dict.fromkeys(name for figures in extras for name in figures)
            },
        )


def _frozen(values: Any, dtype: Any) -> np.ndarray:
    array = np.array(values, dtype)
    array.flags.writeable = False
    return array
