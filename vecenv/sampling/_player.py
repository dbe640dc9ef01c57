"""Playing whole episodes, each from a reset of its own, on however many envs there are."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._core.checks import whole_number
from vecenv._core.infos import info_of_row
from vecenv._core.trees import Tree, copy_columns, put, take, to_batch
from vecenv._recovery.snapshots import Snapshot
from vecenv._rollouts.policy import Actor
from vecenv._vector.adapter import pool_of
from vecenv.sampling._common import (
    ResetOptions,
    SamplerTimes,
    autoreset_mode_of,
    check_gives_arrays,
    check_options,
    check_resets_cleanly,
    claim,
    has_separate_envs,
    steps_subsets,
    with_mask,
)
from vecenv.sampling._episode import Episode, EpisodeBuilder


def episode_seed(seed: int | None, number: int) -> int | None:
    if seed is None:
        return None
    return int(np.random.SeedSequence([seed, number]).generate_state(1)[0])


@dataclass
class Step:
    """One step of the running envs. Arrays have a row for each of `env_ids`, except `infos`."""

    env_ids: np.ndarray
    actions: Any
    extras: dict[str, np.ndarray]
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: dict[str, Any]
    info_rows: np.ndarray


class Outcome(NamedTuple):
    observation: Any
    info: dict[str, Any]
    was_reset: bool
    """Whether an autoreset has already followed them."""


class Player:
    """Steps the envs that `start` set going until their episodes end, and ignores the rest."""

    def __init__(
        self,
        envs: Any,
        actor: Actor,
        times: SamplerTimes,
        max_steps: int | None,
        options: ResetOptions,
    ) -> None:
        if max_steps is not None:
            whole_number("max_steps", max_steps, 1)
        self._mode = autoreset_mode_of(envs)
        check_options(envs, options)
        check_resets_cleanly(envs)
        self._envs = envs
        self._tree = Tree(envs.single_observation_space)
        self._actor = actor
        self._times = times
        self._max_steps = max_steps or np.inf
        self._options = options
        self._env_ids = np.arange(envs.num_envs)
        self.seeds_each_env = has_separate_envs(envs)
        # Batched simulations and some of Gymnasium's wrappers refuse or mishandle a partial reset.
        resets_any_env = self.seeds_each_env and envs.unwrapped is envs
        self._in_waves = not resets_any_env and self._mode is not AutoresetMode.DISABLED
        self._lengths = np.zeros(envs.num_envs, int)
        self.running = np.zeros(envs.num_envs, bool)
        self.observations: Any = None

    def play(self, offer: Callable[[np.ndarray], None]) -> Iterator[Step]:
        """Step until no episode runs. Before each step, `offer` gets the envs it may `start`."""
        while True:
            busy = self._in_waves and self.running.any()
            offer(self._env_ids[:0] if busy else np.flatnonzero(~self.running))
            if not self.running.any():
                return
            yield self._step()

    def start(self, env_ids: np.ndarray, seeds: Sequence[int | None]) -> dict[str, Any]:
        """Begin an episode on each of `env_ids`, and return the reset's infos."""
        all_seeds: list[int | None] = [None] * len(self._env_ids)
        for env_id, seed in zip(env_ids, seeds, strict=True):
            all_seeds[env_id] = seed
        whole = self._in_waves or self.observations is None
        accepted = all_seeds if self.seeds_each_env else seeds[0]
        claim(self._envs)
        infos = self._reset(self._env_ids if whole else env_ids, accepted)
        self.running[env_ids] = True
        self._lengths[env_ids] = 0
        return infos

    def start_from(self, env_ids: np.ndarray, snapshots: Sequence[Any]) -> dict[str, Any]:
        """`start`, with a snapshot for each env in place of a reset."""
        claim(self._envs)
        if self.observations is None:  # The policy sees the idle envs too.
            self._reset(self._env_ids, None)
        began = perf_counter()
        observations, infos = self._envs.restore(snapshots, env_ids)
        self._times.env += perf_counter() - began
        self._store(env_ids, observations, env_ids)
        self.running[env_ids] = True
        self._lengths[env_ids] = 0
        return infos

    def _step(self) -> Step:
        # The policy sees idle envs too, so that its batches keep one size.
        observations = to_batch(copy_columns(self.observations))
        began = perf_counter()
        actions, extras, *_ = self._actor.decide(observations, self._env_ids, self._lengths == 0)
        self._times.policy += perf_counter() - began

        # An env may edit its action.
        kept_actions = copy_columns(actions)
        observations, rewards, terminated, truncated, infos, stepped = self._step_envs(actions)
        self._store(stepped, observations, np.s_[:])
        self._lengths[stepped] += 1
        rows = np.flatnonzero(self.running[stepped])
        rows = rows[np.argsort(stepped[rows])]
        env_ids = stepped[rows]
        out_of_steps = (self._lengths[env_ids] >= self._max_steps) & ~terminated[rows]
        step = Step(
            env_ids=env_ids,
            actions=take(kept_actions, env_ids),
            extras=take(extras, env_ids),
            rewards=rewards[rows],
            terminated=terminated[rows],
            truncated=truncated[rows] | out_of_steps,
            infos=infos,
            info_rows=rows,
        )
        self.running[env_ids[step.terminated | step.truncated]] = False
        return step

    def outcome(self, step: Step, row: int) -> Outcome:
        info = info_of_row(step.infos, step.info_rows[row])
        if self._mode is AutoresetMode.SAME_STEP and "final_obs" in info:
            return Outcome(info["final_obs"], info.get("final_info", {}), True)
        return Outcome(take(self.observations, step.env_ids[row]), info, False)

    def cut_by_restart(self, step: Step) -> list[int]:
        """The envs whose episode ended only because a crashed worker could not replay it."""
        rows = np.flatnonzero(step.truncated).tolist()
        return [step.env_ids[row] for row in rows if self.outcome(step, row).info.get("restarted")]

    def ask(self, env_ids: np.ndarray, name: str) -> Sequence[Any]:
        """The named attribute of each env, or the result of calling it."""
        engine = self._envs.unwrapped
        began = perf_counter()
        if hasattr(engine, "call_envs"):
            answers = engine.call_envs(env_ids.tolist(), name)
        else:
            everyone = engine.call(name)
            answers = [everyone[env_id] for env_id in env_ids]
        self._times.env += perf_counter() - began
        return answers

    def _step_envs(self, actions: Any) -> tuple[Any, ...]:
        """`step`'s five values, and the envs that their rows belong to."""
        envs = self._envs
        if steps_subsets(envs) and not self.running.all():
            env_ids = np.flatnonzero(self.running)
            began = perf_counter()
            envs.send(to_batch(take(actions, env_ids)), env_ids)
            results = envs.recv()
        else:
            if self._mode is AutoresetMode.DISABLED and not self.running.all():
                # Idle envs must be stepped with the rest, which a finished one would refuse.
                self._reset(np.flatnonzero(~self.running), None)
            began = perf_counter()
            results = (*envs.step(to_batch(actions)), self._env_ids)
        self._times.env += perf_counter() - began
        return results

    def _reset(self, env_ids: np.ndarray, seed: Any) -> dict[str, Any]:
        options = with_mask(self._envs, self._options, env_ids)
        began = perf_counter()
        observations, infos = self._envs.reset(seed=seed, options=options)
        self._times.env += perf_counter() - began
        check_gives_arrays(observations)
        self._store(env_ids, observations, env_ids)
        return infos

    def _store(self, env_ids: np.ndarray, observations: Any, rows: Any) -> None:
        batch = self._tree.columns(observations)
        if self.observations is None:
            self.observations = copy_columns(batch)
        else:
            put(self.observations, env_ids, take(batch, rows))


# Recording what a Player plays as Episodes.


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
