"""One whole episode: building it step by step, and its file."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv._core.archive import read_archive, refusing_to_load, refusing_to_save, write_archive
from vecenv._core.checks import check_fraction, check_seed, whole_number
from vecenv._core.trees import Tree, map_leaves, object_column, snapshot

_FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False, repr=False)
class Episode:
    """One episode, as arrays with one row for each step.

    Attributes:
        observations: It has one row more, for the last observation.
        actions: What the policy chose.
        rewards: What each step paid.
        terminated: Whether the step ended the episode.
        truncated: Whether the episode was cut off after the step.
        infos: Rows under each key. A key that some steps lack has a mask `_key`, as in Gymnasium.
        extras: What the policy returned beside its actions.
        env_id: The env that played it.
        frames: A picture of each observation, if that was asked for.
        attributes: The env's attributes before each action, if any were asked for.
        reset_info: The info of its reset.
        seed: The seed of its reset.
    """

    observations: Any
    actions: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: dict[str, Any] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)
    env_id: int = 0
    frames: np.ndarray | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    reset_info: dict[str, Any] = field(default_factory=dict)
    seed: int | None = None

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        return f"Episode(env_id={self.env_id}, steps={len(self)}, total_reward={self.total_reward})"

    @property
    def total_reward(self) -> Any:
        """The undiscounted return: a float, or an array where rewards are vectors."""
        return self.rewards.sum(axis=0)

    def returns(self, gamma: float = 0.99, last_value: Any = 0.0) -> np.ndarray:
        """Compute the discounted return from each step on.

        Args:
            gamma: The discount.
            last_value: The worth of the last observation. It counts unless the episode terminated.
        """
        check_fraction("gamma", gamma)
        returns = np.empty(self.rewards.shape)
        later = 0.0 if self.terminated[-1:].any() else last_value
        for t in reversed(range(len(self))):
            returns[t] = later = self.rewards[t] + gamma * later
        return returns

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the episode to `path`, atomically."""
        content = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        with refusing_to_save(path):
            _check_fields(self)
        write_archive(path, "episode", _FORMAT_VERSION, content)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Episode":
        """Read the episode that `save` wrote to `path`. This runs no code from the file.

        Raises:
            ValueError: The file is damaged, of another kind, or of a newer version.
        """
        content = read_archive(path, "episode", _FORMAT_VERSION)
        with refusing_to_load(path, "episode"):
            if wrong := content.keys() ^ {entry.name for entry in fields(cls)}:
                raise ValueError(f"the fields {sorted(wrong)} are missing or unknown")
            episode = cls(**content)
            _check_fields(episode)
        return episode


def _check_fields(episode: Episode) -> None:
    """What a file must hold. It leaves room for episodes that users have built or trimmed."""
    for name in ("rewards", "terminated", "truncated"):
        column = getattr(episode, name)
        if not (isinstance(column, np.ndarray) and column.ndim and column.dtype.kind in "biuf"):
            raise ValueError(f"{name} must be an array of numbers")
    steps = len(episode)
    if not episode.terminated.shape == episode.truncated.shape == (steps,):
        raise ValueError(f"terminated and truncated must have a flag for each of {steps} rewards")
    for name in ("observations", "actions"):
        if getattr(episode, name) is not None:
            map_leaves(functools.partial(_check_rows, name, steps), getattr(episode, name))
    for name in ("infos", "extras", "attributes", "reset_info"):
        if not isinstance(getattr(episode, name), dict):
            raise ValueError(f"{name} must be a dict")
    if not isinstance(episode.frames, np.ndarray | list | None):
        raise ValueError("frames must be an array or None")
    whole_number("env_id", episode.env_id, 0)
    check_seed(episode.seed)


def _check_rows(name: str, steps: int, column: Any) -> None:
    has_rows = isinstance(column, list) or (isinstance(column, np.ndarray) and column.ndim)
    if not has_rows or len(column) not in (steps, steps + 1):
        raise ValueError(f"{name} must be arrays with a row for each of {steps} rewards")


def group_by_env(episodes: Sequence[Episode]) -> dict[int, list[Episode]]:
    """Sort `episodes` into a dict from each `env_id` to that env's episodes, in their order."""
    env_ids = sorted({episode.env_id for episode in episodes})
    groups: dict[int, list[Episode]] = {env_id: [] for env_id in env_ids}
    for episode in episodes:
        groups[episode.env_id].append(episode)
    return groups


class EpisodeBuilder:
    """Gathers one env's unbatched steps. It copies them, since envs may reuse their arrays."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        observation: Any,
        reset_info: Mapping[str, Any] | None = None,
        *,
        env_id: int = 0,
        seed: int | None = None,
    ) -> None:
        self._observation_space = observation_space
        self._action_space = action_space
        self._reset_info = snapshot(dict(reset_info or {}))
        self._env_id = int(env_id)
        self._seed = seed
        self._observations = [snapshot(observation)]
        self._actions: list[Any] = []
        self._rewards: list[Any] = []
        self._terminated: list[bool] = []
        self._truncated: list[bool] = []
        self._infos: list[Mapping[str, Any]] = []
        self._extras: list[Mapping[str, Any]] = []
        self._frames: list[Any] = []
        self._attributes: list[Mapping[str, Any]] = []

    def __len__(self) -> int:
        return len(self._rewards)

    def add_step(
        self,
        action: Any,
        observation: Any,
        reward: Any,
        terminated: bool,
        truncated: bool,
        info: Mapping[str, Any],
        extras: Mapping[str, Any],
    ) -> None:
        """Record an action, followed by the five values that the env answered with."""
        self._actions.append(snapshot(action))
        self._observations.append(snapshot(observation))
        self._rewards.append(snapshot(reward))
        self._terminated.append(terminated)
        self._truncated.append(truncated)
        self._infos.append(snapshot(info))
        self._extras.append(snapshot(extras))

    def add_frame(self, frame: Any) -> None:
        self._frames.append(snapshot(frame))

    def add_attributes(self, values: Mapping[str, Any]) -> None:
        self._attributes.append(snapshot(values))

    def finish(self, flatten: bool = False) -> Episode:
        return Episode(
            observations=_stack(self._observation_space, self._observations, flatten),
            actions=_stack(self._action_space, self._actions, flatten),
            rewards=np.array(self._rewards, np.float64),
            terminated=np.array(self._terminated, bool),
            truncated=np.array(self._truncated, bool),
            infos=_stack_dicts(self._infos),
            extras=_stack_dicts(self._extras),
            env_id=self._env_id,
            frames=_stack_values(self._frames) if self._frames else None,
            attributes=_stack_dicts(self._attributes),
            reset_info=self._reset_info,
            seed=self._seed,
        )


def _stack(space: spaces.Space, items: Sequence[Any], flatten: bool) -> Any:
    if flatten:
        space, items = spaces.flatten_space(space), [spaces.flatten(space, item) for item in items]
    return Tree(space).stack(items)


def _stack_dicts(steps: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """One column per key. A key that some steps lack gets a mask `_key`, as in Gymnasium."""
    stacked: dict[str, Any] = {}
    for key in dict.fromkeys(key for step in steps for key in step):
        present = np.array([key in step for step in steps])
        values = [step[key] for step in steps if key in step]
        if all(isinstance(value, dict) for value in values):
            stacked[key] = _stack_dicts([step.get(key, {}) for step in steps])
        else:
            column = _stack_values(values)
            blank = None if column.dtype == object else 0
            stacked[key] = np.full((len(steps), *column.shape[1:]), blank, column.dtype)
            stacked[key][present] = column
        if not present.all():
            stacked[f"_{key}"] = present
    return stacked


def _stack_values(values: Sequence[Any]) -> np.ndarray:
    """A numeric array where one holds every value, and otherwise an object array."""
    numeric = all(isinstance(value, int | float | np.generic | np.ndarray) for value in values)
    if numeric and len({np.shape(value) for value in values}) == 1:
        column = np.array(values)
        if column.dtype.kind in "biufc":
            return column
    return object_column(values)
