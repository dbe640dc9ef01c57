"""Resetting and stepping: in lock-step, or first ready first."""

import contextlib
import warnings
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from vecenv._engine.crew.base import name_envs
from vecenv._engine.pool import turns
from vecenv._engine.pool.actions import copied, take
from vecenv._engine.pool.batches import SCRATCH
from vecenv._engine.pool.core import Core
from vecenv._engine.pool.resets import reset_orders
from vecenv._engine.pool.settings import whole_number
from vecenv._engine.pool.turns import BROKEN, CALL, IDLE, RESET, STEP
from vecenv._engine.protocol.infos import InfoPack
from vecenv._engine.protocol.messages import Command, command

Result = TypeVar("Result")
Assemble = Callable[[Any, np.ndarray, list[tuple[Any, ...]], list[InfoPack]], Result]
"""Makes a face's result of observations, rewards, the `Report.ends` of episodes, and infos.
The pool calls it, so that `profile` does not take its time for the caller's."""

_DRAIN_SECONDS = 3.0


class Stepping(Core):
    # Lock-step

    def step_async(self, actions: Any) -> None:
        began = perf_counter()
        if self._turn is not IDLE or self._unplayable or self._manual_resets:
            self._check_can_step("step", range(self.num_envs))
        if self._flights.env_ids:
            turns.refuse("step", "send")
        slot = self._batches.free_slot() if self._batches.lends else SCRATCH
        messages, columns = self._actions.for_all(slot, actions)
        self._slot = slot
        kept = copied(columns) if self._journal.keeps_episodes else None
        ledger = self._ledger
        self._turn = BROKEN
        self._dispatcher.submit_round((messages, ledger.on_steps, ledger.on_step, (slot, kept)))
        self._turn = STEP
        self._seconds_in_calls += perf_counter() - began

    def reset_async(
        self, seed: Any, options: dict[int, Any], as_task: bool = False, drain: bool = False
    ) -> None:
        """Reset the envs that are keys of `options`. `drain` discards what is pending first."""
        began = perf_counter()
        orders = reset_orders(self._journal.records, self.settings, seed, options, as_task)
        if drain:
            self._drain(options)
        self._settle("reset")
        if self._flights.env_ids & options.keys():
            turns.refuse("reset", "send")
        if self._failed and len(options) < self.num_envs:
            turns.refuse("reset only some envs", BROKEN)
        slot = self._slot = self._batches.free_slot()
        requests = []
        for worker, own in enumerate(self._by_worker(orders, [order[0] for order in orders])):
            message = command(Command.RESET, slot, own, as_task)
            requests.append((message, self._ledger.on_reset, (worker, slot, own, as_task)))
        self._turn = BROKEN
        for worker, request in enumerate(requests):
            self._dispatcher.submit(worker, request)
        self.crew.push(together=True)
        self._unplayable -= options.keys()
        self._failed = False
        self._turn = RESET
        self._profile_from = self._profile_from or began
        self._seconds_in_calls += perf_counter() - began

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, list[InfoPack]]:
        observations, _, _, infos = self.finish(lambda *parts: parts, timeout, RESET)
        self.recovery.note_reset()
        return observations, infos

    def _drain(self, env_ids: Any) -> None:
        """Before a reset of these envs, warn of what is pending, and discard it."""
        pending = "send" if not self._flights.env_ids.isdisjoint(env_ids) else self._turn
        if pending in ("send", STEP, RESET, CALL) and self._turn is not BROKEN:
            warnings.warn(f"reset() discards the results of a pending {pending}.", stacklevel=5)
            self._turn = BROKEN
            patience = None if self.settings.worker_timeout else _DRAIN_SECONDS
            with contextlib.suppress(Exception):  # The reset deals with whatever failed.
                if self._dispatcher.gather(patience):
                    self._discard_results()
                    self._turn = IDLE

    def finish(
        self, assemble: Assemble[Result], timeout: float | None = None, awaited: str = STEP
    ) -> Result:
        """Wait for the pending step, or reset."""
        if self._turn is not awaited:
            turns.refuse_wait(awaited, self._turn)
        began = perf_counter()
        self._turn = BROKEN
        arrived = self._dispatcher.gather(timeout)
        self._seconds_waiting += perf_counter() - began
        if not arrived:
            self._turn = awaited
            self._seconds_in_calls += perf_counter() - began
            turns.timed_out(f"{awaited}_wait", timeout)
        ledger, batches = self._ledger, self._batches
        observations = batches.hand_out(self._slot)
        result = assemble(observations, batches.rewards.copy(), ledger.ends, ledger.infos)
        ledger.ends, ledger.infos = [], []
        self._turn = IDLE
        self._seconds_in_calls += perf_counter() - began
        return result

    def latest_observations(self) -> Any:
        """A copy of the batch that the last lock-step call filled."""
        self._check_open("read observations")
        return self._batches.copy_rows(self._slot, np.arange(self.num_envs))

    # First-ready

    def send(self, actions: Any, env_ids: list[int]) -> None:
        began = perf_counter()
        if self._turn is not IDLE or self._unplayable or self._manual_resets:
            self._check_can_step("send", env_ids)
        if len(set(env_ids)) < len(env_ids):
            raise ValueError(f"env_ids names an env twice: {env_ids}. Send one action to each.")
        flights = self._flights
        if busy := flights.env_ids.intersection(env_ids):
            raise turns.already_sent(name_envs(sorted(busy)))
        columns = self._actions.check(actions, len(env_ids))
        requests, timed = [], flights.wants_times()
        for worker, ids, rows in flights.plan(env_ids):
            message = self._actions.for_some(SCRATCH, ids, columns, rows, timed)
            kept = copied(take(columns, rows)) if self._journal.keeps_episodes else None
            requests.append((worker, (message, self._ledger.on_sent_step, (ids, kept))))
        self._turn = BROKEN
        flights.env_ids.update(env_ids)
        for worker, request in requests:
            self._dispatcher.submit(worker, request)
        self.crew.push(together=False)
        self._turn = IDLE
        self._seconds_in_calls += perf_counter() - began

    def recv(
        self, assemble: Assemble[Result], count: int | None, timeout: float | None
    ) -> tuple[Result, np.ndarray]:
        """Like `finish`, with everything numbered by row, and each row's env."""
        began = perf_counter()
        if self._turn is not IDLE or self._unplayable:
            self._check_can_step("recv", ())
        flights = self._flights
        in_flight = len(flights.env_ids)
        if type(count) is int and 0 < count <= in_flight:
            wanted = count
        else:
            wanted = in_flight if count is None else whole_number("batch_size", count, 1)
            turns.check_in_flight(wanted, in_flight)
        self._turn = BROKEN
        until = None if wanted == in_flight else lambda: len(flights.landed) >= wanted
        arrived = self._dispatcher.gather(timeout, until)
        self._seconds_waiting += perf_counter() - began
        if not arrived:
            self._turn = IDLE
            self._seconds_in_calls += perf_counter() - began
            turns.timed_out("recv", timeout)
        landed, infos, ends = flights.take(wanted)
        env_ids = np.array(landed)
        observations = self._batches.copy_rows(SCRATCH, env_ids)
        result = assemble(observations, self._batches.rewards.take(env_ids, 0), ends, infos)
        self._turn = IDLE
        self._seconds_in_calls += perf_counter() - began
        return result, env_ids
