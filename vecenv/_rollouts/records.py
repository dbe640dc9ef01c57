"""The command for a rollout in a worker, and its reply."""

from typing import Any, NamedTuple

import numpy as np

from vecenv._data.columns import PipedRows, Region
from vecenv._data.failures import PackedError
from vecenv._data.records import EpisodeStart
from vecenv._rollouts.policy import Decision


class Truncation(NamedTuple):
    """This step of this env keeps crashing, so it truncates the episode instead."""

    step: int
    env_id: int


class RolloutOrder(NamedTuple):
    """With the policy and the envs' journal, all that a new worker needs to repeat a rollout."""

    steps: int
    entropy: tuple[int, ...]
    """For the policy's generators."""
    state: Any
    """A recurrent policy's, or None for its initial one."""
    weights_entropy: tuple[int, ...]
    """For whatever the policy draws while it takes its weights."""
    restored: tuple[int, ...] = ()
    """The envs that the user has reset, stepped or restored since the last rollout."""
    keeps_memory: bool = False
    """Whether earlier rollouts have changed the policy's attributes, so a new copy lacks that."""
    truncations: tuple[Truncation, ...] = ()
    for_journal: bool = False
    weights_number: int = 0
    """It rises whenever the weights change."""
    weights: Region | None = None
    timeline: Region | None = None
    """Without shared memory, weights come by WEIGHTS, and observations go in the reply."""


class OpenEpisodes(NamedTuple):
    """For the journal: where a worker's envs stand. Lists have an entry for each env."""

    actions: list[np.ndarray]
    """Time-major, with a column for each leaf."""
    steps: list[int]
    """How many of the last rows of `actions` came after the latest restore point."""
    lengths: list[int]
    total_rewards: list[Any]
    finished: list[bool]


class EndedEpisodes(NamedTuple):
    ends: bytes
    """An `END` for each."""
    steps: list[int]
    loose: dict[tuple[int, int, int], Any]
    """Their extras and last observations, by step and by the keys of a `Report`'s."""


class RolloutTimes(NamedTuple):
    policy: float
    env: float
    total: float


class RolloutPart(NamedTuple):
    """One worker's reply. If the policy failed, it still tells how far the envs came."""

    decisions: Decision | None
    """Time-major."""
    error: PackedError | None
    piped: dict[int, np.ndarray]
    """The columns of `TimelineLayout` that shared memory does not hold."""
    began_episode: list[bool]
    began_with_filler: list[bool]
    ended: EndedEpisodes
    starts: list[EpisodeStart]
    """The latest of each env, and its latest restore point."""
    open_episodes: OpenEpisodes | None
    latest: PipedRows
    cut_short: list[int]
    """The envs whose episode a restart has truncated."""
    unreplayable: list[int]
    """Those of them whose last action would crash a replay."""
    changed_attributes: set[str]
    """Those of the policy that this rollout changed. They are looked for only with a journal."""
    times: RolloutTimes
