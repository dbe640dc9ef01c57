"""The one loop that steps envs, skips frames and resets them automatically."""

import contextlib
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any, Protocol

from gymnasium.vector import AutoresetMode

from vecenv._core.actions import StepOrder
from vecenv._core.columns import EXTRAS, FINAL, FINAL_INFOS, INFOS, SCRATCH, PipedRows
from vecenv._core.infos import Info, Infos, InfoWriter, figures_in
from vecenv._core.records import (
    FINAL_OBSERVATIONS,
    EnvReset,
    EpisodeStart,
    Loose,
    Report,
    RestorePoint,
    StepRules,
)
from vecenv._core.trees import snapshot
from vecenv._engine.worker.env import ManagedEnv, one_number
from vecenv._engine.worker.output import RowWriter, Slot
from vecenv._engine.worker.status import NO_ENV, PROGRESS, RUNNING

_WHOLE = slice(None)


class TakesRestorePoints(Protocol):
    def before_reset(self, env: ManagedEnv, seed: int | None) -> RestorePoint | None: ...

    def after_reset(
        self, env: ManagedEnv, seed: int | None, point: RestorePoint
    ) -> RestorePoint: ...


class EnvGroup:
    """A worker's envs. Their results go to `output`, and what fits no column into a `Report`."""

    def __init__(
        self, envs: list[ManagedEnv], rules: StepRules, output: RowWriter, status: memoryview
    ) -> None:
        self.envs, self.output, self.status = envs, output, status
        self.first_env = envs[0].env_id - envs[0].row
        """The id of the env in the output's first row."""
        self.unprepared: dict[int, ManagedEnv] = {}
        """Finished envs that can get their next episode ready while the worker is idle."""
        self.busy_seconds = self.reset_seconds = self.latest_seconds = 0.0
        self.restore_points: TakesRestorePoints | None = None
        self.resets_in_the_same_step = rules.autoreset_mode is AutoresetMode.SAME_STEP
        self.has_fillers = rules.autoreset_mode is AutoresetMode.NEXT_STEP
        self.loose: Loose = {}
        self._rules = rules
        self._reports_steps = True
        """If not, infos are dropped, and the last values of episodes are all left in `loose`."""
        self._infos: Infos = {}
        """By row. They are written after the loop, so that their time is not the envs'."""
        self._starts: list[EpisodeStart] = []
        self._writer = InfoWriter()

    def play(self, slot: Slot, envs: Sequence[ManagedEnv], actions: Any) -> object:
        """Step each env, or reset it if its episode is over.

        The result is true if that leaves something for `finish_step`.
        """
        if self.output.needs_clearing:
            self.output.clear(envs)
        began, status, rewards = perf_counter(), self.status, self.output.rewards
        targets = slot.targets
        for env, action in zip(envs, actions):  # noqa: B905
            status[RUNNING] = env.env_id
            row = env.row
            if env.finished:
                info, observation, rewards[row] = self._autoreset(env), env.observation, 0.0
            else:
                observation, reward, terminated, truncated, info = env.step(action)
                try:
                    rewards[row] = reward
                except TypeError:
                    rewards[row] = one_number(reward)
                env.observation = observation
                env.info = info
                env.total_reward += rewards[row]
                env.length += 1
                if terminated or truncated:
                    info = self._end_episode(env, terminated, truncated, info)
                    observation = env.observation
            if info and (self._reports_steps or type(info) is not dict):
                # Copied, as envs may share one dict.
                self._infos[row] = info.copy() if type(info) is dict else _as_dict(info)
            try:
                targets[row][_WHOLE] = observation
            except (TypeError, ValueError, BufferError, NotImplementedError):
                slot.convert(row, observation)
        status[RUNNING] = NO_ENV
        self.latest_seconds = perf_counter() - began
        self.busy_seconds += self.latest_seconds
        return self._infos or self.loose or self._starts or self._writer.new_forms

    def finish_step(self, order: StepOrder, envs: Sequence[ManagedEnv]) -> Report | None:
        """Write the infos. The result is None if shared memory says it all."""
        output, writer = self.output, self._writer
        if infos := self._infos:
            self._infos, output.needs_clearing = {}, True
            if loose := writer.write(infos, output.form_ids[INFOS], output.tables[INFOS]):
                self.loose |= {(INFOS, self.first_env + row): info for row, info in loose.items()}
        if order.second_slot:
            output.copy(order.slot, order.second_slot)
        if output.needs_pipe:
            rows = None if len(envs) == len(output.ended) else [env.row for env in envs]
            sizes = writer.widest, self.resets_in_the_same_step
            return self.report(output.piped_step(order.slot, self.first_env, rows, *sizes))
        if self.loose or self._starts or writer.new_forms or order.is_timed:
            return self.report([])
        return None

    def reset(self, slot: int, chosen: dict[int, EnvReset]) -> Report:
        """Reset the `chosen` envs. The others repeat their observation.

        Their steps may be waiting for `recv`, so all other columns are left alone.
        """
        self.reset_unreported(self.output.slots[slot], chosen)
        self.status[RUNNING] = NO_ENV
        return self.report(self.output.piped_observations(slot, self.first_env))

    def reset_unreported(self, slot: Slot, chosen: dict[int, EnvReset]) -> None:
        began = perf_counter()
        for env in self.envs:
            self.status[RUNNING] = env.env_id
            if reset := chosen.get(env.env_id):
                env.flag_restart = False
                # A replay resets only as an autoreset would, which is the caller's job here.
                usual = reset.seed is reset.root_seed is reset.options is env.task is None
                if not (usual and env.finished and not self.has_fillers):
                    env.restore_point_due_at = 0.0
                if info := self.begin_episode(env, reset.seed, reset.options):
                    self.loose[INFOS, env.env_id] = dict(info)
            elif env.observation is None:
                continue
            slot.write(env.row, env.observation)
        self.busy_seconds += perf_counter() - began

    def begin_episode(
        self, env: ManagedEnv, seed: int | None, options: Any, implied: bool = False
    ) -> Info:
        """`implied`: whether a journal that keeps episodes knows of it without being told."""
        began, points = perf_counter(), self.restore_points
        self.status[PROGRESS] += 1
        if self.unprepared:
            self.unprepared.pop(env.env_id, None)
        if (goes_on := seed is None) and env.root_seed is not None:
            seed = env.next_seed()
        point = points.before_reset(env, seed) if points else None
        env.next_episode += 1
        info = env.reset(seed, options)
        if point and points:
            point = points.after_reset(env, seed, point)
        if env.hooks.expect_reset and goes_on and self._rules.reset_ahead:
            env.hooks.expect_reset(env.next_seed())
        if self._rules.report_starts and (point or not (implied and points)):
            self._starts.append(EpisodeStart(env.env_id, env.next_episode - 1, point))
        self.reset_seconds += perf_counter() - began
        return info

    def prepare_one_reset(self) -> None:
        env = self.unprepared.pop(next(iter(self.unprepared)))
        self.status[RUNNING] = env.env_id
        assert env.hooks.prepare_reset is not None
        env.hooks.prepare_reset(env.next_seed())
        self.status[RUNNING] = NO_ENV

    def _end_episode(self, env: ManagedEnv, terminated: Any, truncated: Any, info: Any) -> Any:
        total = float(env.total_reward.sum()) if env.reward_shape else env.total_reward
        self.output.write_end(env.row, total, env.length, env.env_id, terminated, truncated)
        if env.hooks.episode_extras or self._rules.info_keywords:
            extras = env.hooks.episode_extras() if env.hooks.episode_extras else {}
            self._keep(EXTRAS, env, extras | figures_in(info, self._rules.info_keywords))
        if not self.resets_in_the_same_step:
            env.finished = True
            if env.hooks.prepare_reset and self._rules.reset_ahead:
                self.unprepared[env.env_id] = env
            return info
        # Copied now, because the reset may write into the same array and dict.
        if self._reports_steps and self.output.tree.is_exact(env.observation):
            self.output.slots[FINAL].write(env.row, env.observation)
        else:
            self.loose[FINAL_OBSERVATIONS, env.env_id] = snapshot(env.observation)
        if info:
            self._keep(FINAL_INFOS, env, _as_dict(info))
        return self._autoreset(env)

    def _keep(self, table: int, env: ManagedEnv, info: Info) -> None:
        form_ids, rows = self.output.form_ids[table], self.output.tables[table]
        if not self._reports_steps or self._writer.write({env.row: info}, form_ids, rows):
            self.loose[table, env.env_id] = snapshot(info)

    def _autoreset(self, env: ManagedEnv) -> Info:
        info = self.begin_episode(env, None, env.task, implied=self._reports_steps)
        if env.flag_restart:
            env.flag_restart = False
            return {**info, "restarted": True}
        return info

    # Reports

    def report(self, piped: PipedRows) -> Report:
        seconds = self.latest_seconds
        report = Report(self._writer.new_forms, self.loose, self._starts, piped, seconds)
        self._writer.new_forms, self.loose, self._starts = {}, {}, []
        return report

    def discard_report(self) -> None:
        """Forget what a command gathered before it failed, and what the parent was told."""
        self._infos, self.loose, self._starts = {}, {}, []
        self._writer.forget_forms()

    def take_times(self) -> tuple[float, float]:
        """The seconds of steps and of resets since the last call."""
        times = self.busy_seconds - self.reset_seconds, self.reset_seconds
        self.busy_seconds = self.reset_seconds = 0.0
        return times

    # Other ways to use the loop

    def play_for(self, whole: "EnvGroup", slot: Slot, action: Any) -> None:
        """Step this group's one env as a part of `whole`, which takes over the report."""
        own = self.resets_in_the_same_step, self._reports_steps
        self.resets_in_the_same_step = whole.resets_in_the_same_step
        self._reports_steps = whole._reports_steps
        try:
            self.play(slot, self.envs, [action])
        finally:
            self.resets_in_the_same_step, self._reports_steps = own

    def take_over_report(self, part: "EnvGroup") -> None:
        self._writer.widest = max(self._writer.widest, part._writer.widest)
        if part._infos or part.loose or part._starts or part._writer.new_forms:
            forms, loose, starts, _, _ = part.report([])
            self._writer.new_forms |= forms
            self.loose |= loose
            self._starts += starts
            self._infos |= part._infos
            part._infos = {}

    @contextlib.contextmanager
    def in_rollout(self) -> Iterator[None]:
        """Step for a rollout, which needs no infos.

        With autoreset disabled, envs are reset in the same step, as a sampler would.
        """
        same_step = self.resets_in_the_same_step
        self.resets_in_the_same_step, self._reports_steps = not self.has_fillers, False
        try:
            yield
        finally:
            self.resets_in_the_same_step, self._reports_steps = same_step, True
            self._infos = {}

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Steps that the caller has had already: they report nothing, and leave no trace."""
        kept = self.output, self.restore_points, self.busy_seconds, self.reset_seconds
        self.output, self.restore_points, self._reports_steps = self.output.private, None, False
        try:
            yield
        finally:
            self.output, self.restore_points, self.busy_seconds, self.reset_seconds = kept
            self._reports_steps, self._infos, self.loose, self._starts = True, {}, {}, []

    def play_again(self, env: ManagedEnv, action: Any) -> Loose:
        """One step, while `replaying`. The result has the last values of an episode that ended."""
        self.loose = {}
        self.play(self.output.slots[SCRATCH], [env], [snapshot(action)])
        return self.loose


def _as_dict(info: Any) -> Info:
    if not isinstance(info, dict):
        raise TypeError(f"An env's info must be a dict, but it is a {type(info).__name__}.")
    return dict(info)
