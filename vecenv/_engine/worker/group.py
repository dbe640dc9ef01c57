"""The one loop that steps envs, skips frames and resets them automatically."""

import contextlib
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any, Protocol

from gymnasium.vector import AutoresetMode

from vecenv._data.infos import Infos, figures_in, pack_infos
from vecenv._data.messages import SECOND_SLOT, TIMED
from vecenv._data.records import (
    EnvReset,
    EpisodeEnd,
    EpisodeStart,
    Report,
    RestorePoint,
    StepRules,
    record_of,
)
from vecenv._data.trees import snapshot
from vecenv._engine.worker.env import ManagedEnv, one_number
from vecenv._engine.worker.output import BatchWriter
from vecenv._engine.worker.status import NO_ENV, PROGRESS, RUNNING


class TakesRestorePoints(Protocol):
    def before_reset(self, env: ManagedEnv, seed: int | None) -> RestorePoint | None: ...

    def after_reset(
        self, env: ManagedEnv, seed: int | None, point: RestorePoint
    ) -> RestorePoint: ...


class EnvGroup:
    """A worker's envs. Arrays go to `output`, and everything else is returned as a `Report`."""

    def __init__(
        self,
        envs: list[ManagedEnv],
        rules: StepRules,
        output: BatchWriter,
        status: memoryview,
    ) -> None:
        self.envs = envs
        self.status = status
        self.unprepared: dict[int, ManagedEnv] = {}
        """Finished envs that can get their next episode ready while the worker is idle."""
        self.busy_seconds = self.reset_seconds = 0.0
        self._rules = rules
        self.resets_in_the_same_step = rules.autoreset_mode is AutoresetMode.SAME_STEP
        self.has_fillers = rules.autoreset_mode is AutoresetMode.NEXT_STEP
        self._reports_steps = True
        self._infos: Infos = {}
        self.ends: list[EpisodeEnd] = []
        self._starts: list[EpisodeStart] = []
        self.restore_points: TakesRestorePoints | None = None
        self.write_to(output)

    def write_to(self, output: BatchWriter) -> None:
        self.output = output
        if output.is_flat:
            for env in self.envs:
                env.targets = [columns[0][env.row].data for columns in output.slots]

    def step(
        self, slot: int, envs: Sequence[ManagedEnv], actions: Any, flags: int = 0
    ) -> Report | None:
        """Step each env. The result is None if shared memory says it all."""
        began = perf_counter()
        self._play(slot, envs, actions)
        seconds = perf_counter() - began
        self.busy_seconds += seconds
        self.status[RUNNING] = NO_ENV
        if flags >= SECOND_SLOT:
            self.output.copy(slot, flags // SECOND_SLOT)
        if flags & TIMED or self._infos or self.ends or self._starts or self.output.needs_pipe:
            return self.report(slot, envs, seconds) if self._reports_steps else None
        return None

    def _play(self, slot: int, envs: Sequence[ManagedEnv], actions: Any) -> None:
        status, rewards, infos = self.status, self.output.rewards, self._infos
        is_flat = self.output.is_flat
        position = -1  # Cheaper than `zip`, which counts with few envs.
        for env in envs:
            position += 1
            status[RUNNING] = env.env_id
            row = env.row
            if env.finished:
                info = self._autoreset(env)
                observation = env.observation
                rewards[row] = 0.0
            else:
                observation, reward, terminated, truncated, info = env.step(actions[position])
                try:
                    rewards[row] = reward
                except TypeError:
                    rewards[row] = one_number(reward)
                env.observation = observation
                env.info = info
                env.total_reward += rewards[row]
                env.length += 1
                if terminated or truncated:
                    info = self._end_episode(env, bool(terminated), bool(truncated), info)
                    observation = env.observation
            if info:
                infos[env.env_id] = info.copy() if type(info) is dict else _as_dict(info)
            if is_flat:
                try:
                    # A memoryview compares shape and dtype itself, at half an array's cost.
                    env.targets[slot][:] = observation
                    continue
                except (TypeError, ValueError, BufferError, NotImplementedError):
                    pass
            self.output.write(slot, row, observation)

    def reset(self, slot: int, chosen: dict[int, EnvReset]) -> Report:
        """Reset the `chosen` envs. The others repeat their row."""
        self.reset_unreported(slot, chosen)
        self.status[RUNNING] = NO_ENV
        return self.report(slot, self.envs)

    def _reset(self, slot: int, chosen: dict[int, EnvReset]) -> None:
        for env in self.envs:
            self.status[RUNNING] = env.env_id
            if reset := chosen.get(env.env_id):
                env.flag_restart = False
                # A replay resets only as an autoreset would, which is the caller's job here.
                usual = reset.seed is reset.root_seed is reset.options is env.task is None
                if not (usual and env.finished and not self.has_fillers):
                    env.restore_point_due_at = 0.0
                if info := self.begin_episode(env, reset.seed, reset.options):
                    self._infos[env.env_id] = dict(info)
            elif env.observation is None:
                continue
            self.output.write(slot, env.row, env.observation)

    def play_for(self, whole: "EnvGroup", slot: int, action: Any) -> None:
        """Step this group's one env as a part of `whole`, which takes over the report."""
        began, own = perf_counter(), (self.resets_in_the_same_step, self._reports_steps)
        self.resets_in_the_same_step = whole.resets_in_the_same_step
        self._reports_steps = whole._reports_steps
        try:
            self._play(slot, self.envs, [action])
        finally:
            self.resets_in_the_same_step, self._reports_steps = own
        self.busy_seconds += perf_counter() - began

    def reset_unreported(self, slot: int, chosen: dict[int, EnvReset]) -> None:
        began = perf_counter()
        self._reset(slot, chosen)
        self.busy_seconds += perf_counter() - began

    def take_over_report(self, part: "EnvGroup") -> None:
        if part._infos or part.ends or part._starts:
            self._infos |= part._infos
            self.ends += part.ends
            self._starts += part._starts
            part.discard_report()

    def take_times(self) -> tuple[float, float]:
        """The seconds of steps and of resets since the last call."""
        times = self.busy_seconds - self.reset_seconds, self.reset_seconds
        self.busy_seconds = self.reset_seconds = 0.0
        return times

    @contextlib.contextmanager
    def in_rollout(self) -> Iterator[None]:
        """Steps leave their `ends` to be read, and their infos are dropped.

        Where autoreset is disabled a sampler would reset at once, which is same-step autoreset.
        """
        same_step, self.resets_in_the_same_step, self._reports_steps = (
            self.resets_in_the_same_step,
            not self.has_fillers,
            False,
        )
        try:
            yield
        finally:
            self.resets_in_the_same_step, self._reports_steps, self._infos = same_step, True, {}

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Steps that the caller has had already: they report nothing, and leave no trace."""
        kept = self.output, self.restore_points, self.busy_seconds, self.reset_seconds
        self.restore_points, self._reports_steps = None, False
        self.write_to(self.output.private)
        try:
            yield
        finally:
            output, self.restore_points, self.busy_seconds, self.reset_seconds = kept
            self._reports_steps = True
            self.write_to(output)
            self.discard_report()

    def take_info(self, env: ManagedEnv) -> dict[str, Any]:
        """Of its last step, while `replaying`."""
        self.ends.clear()
        return self._infos.pop(env.env_id, {})

    def prepare_one_reset(self) -> None:
        env = self.unprepared.pop(next(iter(self.unprepared)))
        self.status[RUNNING] = env.env_id
        assert env.prepare_reset is not None
        env.prepare_reset(env.next_seed())
        self.status[RUNNING] = NO_ENV

    def discard_report(self) -> None:
        """Forget what a command gathered before it failed."""
        self._infos, self.ends, self._starts = {}, [], []

    def _end_episode(self, env: ManagedEnv, terminated: bool, truncated: bool, info: Any) -> Any:
        extras = env.episode_extras() if env.episode_extras else None
        if self._rules.info_keywords:
            extras = (extras or {}) | figures_in(info, self._rules.info_keywords)
        total = float(env.total_reward.sum()) if env.reward_shape else env.total_reward
        # Copied now, because the reset may write into the same array and dict.
        final = (
            (snapshot(env.observation), snapshot(info))
            if self.resets_in_the_same_step
            else (None, None)
        )
        end = (env.env_id, terminated, truncated, total, env.length, extras, *final)
        self.ends.append(record_of(EpisodeEnd, end))
        if self.resets_in_the_same_step:
            return self._autoreset(env)
        env.finished = True
        if env.prepare_reset and self._rules.reset_ahead:
            self.unprepared[env.env_id] = env
        return info

    def _autoreset(self, env: ManagedEnv) -> dict[str, Any]:
        info = self.begin_episode(env, None, env.task, implied=self._reports_steps)
        if env.flag_restart:
            env.flag_restart = False
            return {**info, "restarted": True}
        return info

    def begin_episode(
        self, env: ManagedEnv, seed: int | None, options: Any, implied: bool = False
    ) -> dict[str, Any]:
        """`implied`: whether a journal that keeps episodes knows of it without being told."""
        began, points = perf_counter(), self.restore_points
        self.status[PROGRESS] += 1
        self.unprepared.pop(env.env_id, None)
        if goes_on := seed is None:
            seed = env.next_seed()
        point = points.before_reset(env, seed) if points else None
        env.next_episode += 1
        info = env.reset(seed, options)
        if point and points:
            point = points.after_reset(env, seed, point)
        if env.expect_reset and goes_on and self._rules.reset_ahead:
            env.expect_reset(env.next_seed())
        if self._rules.report_starts and (point or not (implied and points)):
            self._starts.append(record_of(EpisodeStart, (env.env_id, env.next_episode - 1, point)))
        self.reset_seconds += perf_counter() - began
        return info

    def report(self, slot: int, envs: Sequence[ManagedEnv], seconds: float = 0.0) -> Report:
        infos, ends, starts = self._infos, self.ends, self._starts
        self._infos, self.ends, self._starts = {}, [], []
        piped = self.output.piped(slot, envs) if self.output.needs_pipe else None
        return Report(pack_infos(infos) if infos else None, ends, starts, piped, seconds)


def _as_dict(info: Any) -> dict[Any, Any]:
    if not isinstance(info, dict):
        raise TypeError(f"An env's info must be a dict, but it is a {type(info).__name__}.")
    return dict(info)
