"""The one loop that steps envs, skips frames and resets them automatically."""

import copy
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._engine.protocol.infos import Row, pack_infos
from vecenv._engine.protocol.messages import Rules
from vecenv._engine.protocol.status import BEAT, NO_ENV, RUNNING
from vecenv._engine.worker.member import Member
from vecenv._engine.worker.output import Output


class EnvGroup:
    """A worker's envs. Arrays go to `output`, and everything else is returned as a `Report`."""

    def __init__(
        self, members: list[Member], rules: Rules, output: Output, status: memoryview
    ) -> None:
        self.members = members
        self.output = output
        self.status = status
        self.unprepared: dict[int, Member] = {}
        """Finished envs that can get their next episode ready while the worker is idle."""
        self.busy_seconds = self.reset_seconds = 0.0
        self._rules = rules
        self._same_step = rules.autoreset_mode is AutoresetMode.SAME_STEP
        self._infos: list[Row] = []
        self._ends: list[tuple[Any, ...]] = []
        self._starts: list[tuple[Any, ...]] = []
        if output.is_flat:
            for member in members:
                member.targets = [columns[0][member.row].data for columns in output.slots]

    def step(
        self, slot: int, members: Sequence[Member], actions: Any, timed: int = 0
    ) -> tuple[Any, ...] | None:
        """Step each member. The result is None if shared memory says it all."""
        status, rewards, infos = self.status, self.output.rewards, self._infos
        is_flat = self.output.is_flat
        began = perf_counter()
        position = -1  # Cheaper than `zip`, which counts with few envs.
        for member in members:
            position += 1
            status[RUNNING] = member.env_id
            row = member.row
            if member.finished:
                info = self._autoreset(member)
                observation = member.observation
                rewards[row] = 0.0
            else:
                observation, reward, terminated, truncated, info = member.step(actions[position])
                rewards[row] = reward
                member.observation = observation
                member.total += rewards[row]
                member.length += 1
                if terminated or truncated:
                    info = self._end_episode(member, bool(terminated), bool(truncated), info)
                    observation = member.observation
            if info:
                infos.append((member.env_id, info.copy() if type(info) is dict else _as_dict(info)))
            if is_flat:
                try:
                    # A memoryview compares shape and dtype itself, at half an array's cost.
                    member.targets[slot][:] = observation
                    continue
                except (TypeError, ValueError, BufferError, NotImplementedError):
                    pass
            self.output.write(slot, row, observation)
        seconds = perf_counter() - began
        self.busy_seconds += seconds
        status[RUNNING] = NO_ENV
        if timed or infos or self._ends or self._starts or self.output.needs_pipe:
            return self._report(slot, members, seconds)
        return None

    def reset(self, slot: int, chosen: dict[int, tuple[Any, Any]]) -> tuple[Any, ...]:
        """Reset the `chosen` envs with their (seed, options). The others repeat their row."""
        began = perf_counter()
        for member in self.members:
            self.status[RUNNING] = member.env_id
            if member.env_id in chosen:
                member.flag_restart = False
                if info := self._begin_episode(member, *chosen[member.env_id]):
                    self._infos.append((member.env_id, dict(info)))
            elif member.observation is None:
                continue
            self.output.write(slot, member.row, member.observation)
        self.busy_seconds += perf_counter() - began
        self.status[RUNNING] = NO_ENV
        return self._report(slot, self.members, 0.0)

    def prepare_one_reset(self) -> None:
        member = self.unprepared.pop(next(iter(self.unprepared)))
        self.status[RUNNING] = member.env_id
        assert member.prepare_reset is not None
        member.prepare_reset(member.next_seed())
        self.status[RUNNING] = NO_ENV

    def discard_report(self) -> None:
        """Forget what a command gathered before it failed."""
        self._infos, self._ends, self._starts = [], [], []

    def _end_episode(self, member: Member, terminated: bool, truncated: bool, info: Any) -> Any:
        extras = member.episode_extras() if member.episode_extras else None
        total = float(member.total.sum()) if member.reward_shape else member.total
        # Copied now, because the reset may write into the same array and dict.
        final = (_snapshot(member.observation), _snapshot(info)) if self._same_step else None
        end = (member.env_id, terminated, truncated, total, member.length, extras, final)
        self._ends.append(end)
        if self._same_step:
            return self._autoreset(member)
        member.finished = True
        if member.prepare_reset and self._rules.reset_ahead:
            self.unprepared[member.env_id] = member
        return info

    def _autoreset(self, member: Member) -> dict[str, Any]:
        info = self._begin_episode(member, None, member.task and copy.deepcopy(member.task))
        if member.flag_restart:
            member.flag_restart = False
            return {**info, "restarted": True}
        return info

    def _begin_episode(self, member: Member, seed: int | None, options: Any) -> dict[str, Any]:
        began = perf_counter()
        self.status[BEAT] += 1
        self.unprepared.pop(member.env_id, None)
        if seed is None:
            seed = member.next_seed()
        if self._rules.report_starts:
            generator = member.generator_state() if seed is None else None
            self._starts.append((member.env_id, member.next_episode, seed, generator))
        member.next_episode += 1
        info = member.reset(seed, options)
        self.reset_seconds += perf_counter() - began
        return info

    def _report(self, slot: int, members: Sequence[Member], seconds: float) -> tuple[Any, ...]:
        infos, ends, starts = self._infos, self._ends, self._starts
        self._infos, self._ends, self._starts = [], [], []
        piped = None
        if self.output.needs_pipe:
            rows = [member.row for member in members]
            piped = ([member.env_id for member in members], *self.output.piped(slot, rows))
        return pack_infos(infos) if infos else None, ends, starts, piped, seconds


def _as_dict(info: Any) -> dict[Any, Any]:
    if not isinstance(info, dict):
        raise TypeError(f"An env's info must be a dict, but it is a {type(info).__name__}.")
    return dict(info)


def _snapshot(value: Any) -> Any:
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    return {} if type(value) is dict and not value else copy.deepcopy(value)
