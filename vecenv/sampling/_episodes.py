"""Recording what a Player plays as Episodes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from vecenv._data.infos import info_of_row
from vecenv._data.trees import take
from vecenv._engine.pool.recovery import Snapshot
from vecenv._vector.adapter import pool_of
from vecenv.sampling._episode import Episode, EpisodeBuilder
from vecenv.sampling._player import Player, Step


def checked_starts(envs: Any, starts: Any) -> list[Snapshot]:
    """The snapshots as a list, if an episode can be played from each in `envs`."""
    if not pool_of(envs):
        raise TypeError(
            f"A {type(envs).__name__} cannot be restored, as starts asks. Pass a bare "
            "vecenv.VecEnv, with any wrappers around each env."
        )
    snapshots = [*starts] if isinstance(starts, Iterable) else [starts]
    if not snapshots:
        raise ValueError("starts is empty. Pass a snapshot for each episode.")
    for position, snapshot in enumerate(snapshots):
        if not isinstance(snapshot, Snapshot):
            raise TypeError(
                f"starts[{position}] is a {type(snapshot).__name__}. Pass snapshots, as "
                "envs.snapshot() returns them."
            )
        if snapshot._is_at_episode_end:
            raise ValueError(
                f"starts[{position}] was taken at the end of an episode, so nothing is left to "
                "play. Take it before the last step, or after the reset."
            )
    return snapshots


class EpisodeCollector:
    def __init__(
        self,
        envs: Any,
        player: Player,
        frames: bool,
        attributes: Sequence[str],
        flatten: bool,
        starts: Sequence[Any] | None,
    ) -> None:
        self._spaces = envs.single_observation_space, envs.single_action_space
        if frames and envs.render_mode != "rgb_array":
            raise ValueError(
                f"frames=True needs pictures, but the envs' render_mode is {envs.render_mode!r}. "
                "Make them with render_mode='rgb_array'."
            )
        for space in self._spaces:
            if flatten and not space.is_np_flattenable:
                raise ValueError(f"{space} has no fixed size to flatten to. Use flatten=False.")
        self._player = player
        self._frames = frames
        self._attributes = [attributes] if isinstance(attributes, str) else list(attributes)
        self._flatten = flatten
        self._starts = starts
        self._begun = 0
        self._open: dict[int, tuple[int, EpisodeBuilder]] = {}
        self._finished: dict[int, Episode] = {}

    def run(
        self, n: int | None, min_steps: int | None, next_seed: Callable[[], int | None], bar: Any
    ) -> list[Episode]:
        steps = 0

        def offer(free: np.ndarray) -> None:
            if min_steps is None:
                wanted = (n or 0) - self._begun
            else:
                # Each open episode has at least one more step to give.
                wanted = max(0, min_steps - steps - len(self._open))
            if len(env_ids := free[:wanted]):
                self._begin(env_ids, next_seed)
            self._record_attributes()

        for step in self._player.play(offer):
            self._record(step)
            steps += len(step.env_ids)
            if bar is not None:
                bar.update((len(self._finished) if n else min(steps, bar.total)) - bar.n)
        return [self._finished[number] for number in range(self._begun)]

    def _begin(self, env_ids: np.ndarray, next_seed: Callable[[], int | None]) -> None:
        seeds = [None if self._starts else next_seed() for _ in env_ids]
        if self._starts:
            snapshots = self._starts[self._begun : self._begun + len(env_ids)]
            infos = self._player.start_from(env_ids, snapshots)
        else:
            infos = self._player.start(env_ids, seeds)
        for env_id, seed in zip(env_ids, seeds, strict=True):
            first = take(self._player.observations, env_id), info_of_row(infos, env_id)
            own_seed = seed if self._player.seeds_each_env else None
            builder = EpisodeBuilder(*self._spaces, *first, env_id=env_id, seed=own_seed)
            self._open[env_id] = self._begun, builder
            self._begun += 1
        self._record_frames(env_ids)

    def _record(self, step: Step) -> None:
        still_shown = []
        for row, env_id in enumerate(step.env_ids):
            observation, info, was_reset = self._player.outcome(step, row)
            self._open[env_id][1].add_step(
                take(step.actions, row),
                observation,
                step.rewards[row],
                step.terminated[row],
                step.truncated[row],
                info,
                take(step.extras, row),
            )
            if not was_reset:
                still_shown.append(env_id)
        self._record_frames(np.array(still_shown, int))
        for env_id in step.env_ids[step.terminated | step.truncated]:
            number, builder = self._open.pop(env_id)
            self._finished[number] = builder.finish(self._flatten)

    def _record_frames(self, env_ids: np.ndarray) -> None:
        if self._frames and len(env_ids):
            for env_id, frame in zip(env_ids, self._player.ask(env_ids, "render"), strict=True):
                self._open[env_id][1].add_frame(frame)

    def _record_attributes(self) -> None:
        if not (self._attributes and self._open):
            return
        env_ids = np.array(sorted(self._open))
        answers = {name: self._player.ask(env_ids, name) for name in self._attributes}
        for row, env_id in enumerate(env_ids):
            self._open[env_id][1].add_attributes({name: answers[name][row] for name in answers})
