"""The pool: every face's one way to reset, step and call envs."""

import contextlib
import os
import pickle
import warnings
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from vecenv._base.errors import VecEnvError
from vecenv._engine.crew.base import Crew, name_envs
from vecenv._engine.crew.throttle import ThrottledCrew
from vecenv._engine.pool import checkpoint, turns
from vecenv._engine.pool.actions import Actions, copied, take
from vecenv._engine.pool.batches import SCRATCH, Batches
from vecenv._engine.pool.dispatch import Dispatcher, Handler
from vecenv._engine.pool.episodes import EpisodeLog, MonitorFiles
from vecenv._engine.pool.journal import Journal, attributes_of
from vecenv._engine.pool.ledger import Ledger
from vecenv._engine.pool.profile import Profile, summarise
from vecenv._engine.pool.recovery import Recovery
from vecenv._engine.pool.resets import reset_orders
from vecenv._engine.pool.settings import Settings, local_crew, whole_number
from vecenv._engine.pool.startup import Builder, agreed_spaces, checked_factories
from vecenv._engine.pool.turns import BROKEN, CALL, CALL_BROKEN, CLOSED, IDLE, RESET, STEP
from vecenv._engine.protocol.infos import InfoPack
from vecenv._engine.protocol.leaves import Tree
from vecenv._engine.protocol.messages import Command, EnvRecord, command, result_of

Steps = tuple[Any, np.ndarray, list[tuple[Any, ...]], list[InfoPack]]
"""Observations, rewards, the `Report.ends` of finished episodes, and infos."""

_DRAIN_SECONDS = 3.0


class Pool:
    def __init__(
        self,
        factories: Any,
        settings: Settings,
        adapt: Callable[[Any], Any],
        make_crew: Callable[[int, Settings], Crew] = local_crew,
    ) -> None:
        """`adapt` runs in the worker, on whatever a factory returns."""
        self.factories = checked_factories(factories)
        self.num_envs = len(self.factories)
        self.settings = settings
        self._owner = os.getpid()
        self._turn = IDLE
        self._unplayable: set[int] = set(range(self.num_envs))
        """Envs that need a reset before they can step."""
        self._failed = False
        self._manual_resets = settings.autoreset_mode is AutoresetMode.DISABLED
        self._slot = SCRATCH
        self._profile_from: float | None = None
        self._seconds_in_calls = self._seconds_waiting = 0.0
        self.crew = make_crew(self.num_envs, settings)
        if settings.max_concurrency and settings.max_concurrency < len(self.crew.shares):
            self.crew = ThrottledCrew(self.crew, settings.max_concurrency)
        try:
            self._start(adapt)
        except BaseException:
            self.close(timeout=0.3)  # Not long, as another worker may still be starting.
            raise

    def _start(self, adapt: Callable[[Any], Any]) -> None:
        settings, shares = self.settings, self.crew.shares
        self._dispatcher = Dispatcher(self.crew)
        self._builder = Builder(self._dispatcher, self.factories, adapt, settings)
        self.description = about = self._builder.build_all()
        self.observation_space, self.action_space = agreed_spaces(about, settings.observation_mode)
        self._actions = Actions(self.action_space, shares)
        self._batches = Batches(
            Tree(self.observation_space),
            about.reward_shape,
            self.num_envs,
            self.crew.memory_fd,
            settings.copy,
        )
        self._builder.attach_all(self._batches.layout, self.action_space)
        files = None
        if settings.log_dir is not None:
            first = settings.env_index_offset
            header = {"env_id": about.name, **settings.that_decide_results()}
            indices = range(first, first + self.num_envs)
            files = MonitorFiles(settings.log_dir, indices, header, about.extra_names)
        self.log = EpisodeLog(files)
        self._journal = Journal(self._batches, settings.journal, self._actions.bytes_per_worker())
        self._ledger = Ledger(self._batches, self._journal, self.log, shares)
        self._flights = self._ledger.flights
        self.recovery = Recovery(
            self._dispatcher, self._builder, self._journal, settings.max_restarts
        )
        self._dispatcher.on_fault = self.recovery.on_fault

    # Lock-step

    def step_async(self, actions: Any) -> None:
        began = perf_counter()
        if self._turn is not IDLE or self._unplayable or self._manual_resets:
            self._check_can_step("step", range(self.num_envs))
        if self._flights.env_ids:
            turns.refuse("step", "send")
        columns = self._actions.check(actions, self.num_envs)
        slot = self._slot = self._batches.free_slot()
        messages = self._actions.for_all(slot, columns)
        kept = copied(columns) if self._journal.keeps_episodes else None
        self._turn = BROKEN
        submit, on_step = self._dispatcher.submit, self._ledger.on_step
        for worker, message in enumerate(messages):
            submit(worker, (message, on_step, (worker, slot, kept)))
        self.crew.push(together=True)
        self._turn = STEP
        self._seconds_in_calls += perf_counter() - began

    def step_wait(self, timeout: float | None = None) -> Steps:
        return self._finish(STEP, timeout)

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
        observations, _, _, infos = self._finish(RESET, timeout)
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

    def _finish(self, awaited: str, timeout: float | None) -> Steps:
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
        steps = batches.hand_out(self._slot), batches.rewards.copy(), ledger.ends, ledger.infos
        ledger.ends, ledger.infos = [], []
        self._turn = IDLE
        self._seconds_in_calls += perf_counter() - began
        return steps

    def latest_observations(self) -> Any:
        """A copy of the batch that the last lock-step call filled."""
        self._check_open("read observations")
        return self._batches.copy_rows(self._slot, np.arange(self.num_envs))

    # First-ready

    def send(self, actions: Any, env_ids: list[int]) -> None:
        began = perf_counter()
        self._check_can_step("send", env_ids)
        if len(set(env_ids)) < len(env_ids):
            raise ValueError(f"env_ids names an env twice: {env_ids}. Send one action to each.")
        if busy := self._flights.env_ids.intersection(env_ids):
            raise turns.already_sent(name_envs(sorted(busy)))
        columns = self._actions.check(actions, len(env_ids))
        requests = []
        for worker, positions in self._flights.plan(env_ids):
            ids, own = [env_ids[position] for position in positions], take(columns, positions)
            message = self._actions.for_some(SCRATCH, ids, own, timed=True)
            kept = copied(own) if self._journal.keeps_episodes else None
            requests.append((worker, (message, self._ledger.on_sent_step, (ids, kept))))
        self._turn = BROKEN
        self._flights.env_ids.update(env_ids)
        for worker, request in requests:
            self._dispatcher.submit(worker, request)
        self.crew.push(together=False)
        self._turn = IDLE
        self._seconds_in_calls += perf_counter() - began

    def recv(self, count: int | None, timeout: float | None) -> tuple[Steps, np.ndarray]:
        """Like `step_wait`, with everything numbered by row, and each row's env."""
        began = perf_counter()
        self._check_can_step("recv", ())
        flights = self._flights
        wanted = len(flights.env_ids) if count is None else whole_number("batch_size", count, 1)
        turns.check_in_flight(wanted, len(flights.env_ids))
        self._turn = BROKEN
        until = None if wanted == len(flights.env_ids) else lambda: len(flights.landed) >= wanted
        arrived = self._dispatcher.gather(timeout, until)
        self._seconds_waiting += perf_counter() - began
        if not arrived:
            self._turn = IDLE
            self._seconds_in_calls += perf_counter() - began
            turns.timed_out("recv", timeout)
        landed, infos, ends = flights.take(wanted)
        env_ids = np.array(landed)
        observations = self._batches.copy_rows(SCRATCH, env_ids)
        packs: list[InfoPack] = [([], infos)] if infos else []
        steps = observations, self._batches.rewards[env_ids], ends, packs
        self._turn = IDLE
        self._seconds_in_calls += perf_counter() - began
        return steps, env_ids

    # Calls

    def call_async(self, env_ids: Sequence[int], function: Callable[[Any], Any] | None) -> None:
        """Apply `function` to each env in its worker, or render it if there is none."""
        if function is None:
            self._ask(env_ids, lambda ids, _: command(Command.RENDER, ids))
        else:
            self._ask(env_ids, lambda ids, _: command(Command.CALL, ids, function))

    def call_wait(self, timeout: float | None = None) -> list[Any]:
        values = []
        for worked, answer in self._await_answers(timeout):
            if not worked:
                raise answer.unpack()
            values.append(pickle.loads(answer))
        return values

    def call(self, env_ids: Sequence[int], function: Callable[[Any], Any] | None) -> list[Any]:
        self.call_async(env_ids, function)
        return self.call_wait()

    def set_attr(self, env_ids: Sequence[int], name: str, values: Any, outermost: bool) -> None:
        pickled = [cloudpickle.dumps((name, value, outermost)) for value in values]

        def note(position: int) -> None:
            self._journal.note_attribute(env_ids[position], pickle.loads(pickled[position]))

        def message(ids: list[int], positions: list[int]) -> bytes:
            return command(Command.SET_ATTR, ids, [pickled[position] for position in positions])

        self._ask(env_ids, message, note)
        self.call_wait()

    def _ask(
        self,
        env_ids: Sequence[int],
        make_message: Callable[[list[int], list[int]], bytes],
        on_success: Callable[[int], None] | None = None,
    ) -> None:
        self._settle("call")
        answers: dict[int, tuple[bool, Any]] = {}

        def keep(reply: bytes, positions: list[int]) -> None:
            for position, answer in zip(positions, result_of(reply), strict=True):
                answers[position] = answer
                if on_success and answer[0]:
                    on_success(position)

        requests = [
            (worker, (make_message([env_ids[i] for i in positions], positions), keep, positions))
            for worker, positions in enumerate(self._by_worker(range(len(env_ids)), env_ids))
            if positions
        ]
        self._answers, self._answers_due = answers, len(env_ids)
        # An interrupted `set_attr` leaves the journal in doubt, and a plain call does not.
        self._turn = self._if_interrupted = BROKEN if on_success else CALL_BROKEN
        for worker, request in requests:
            self._dispatcher.submit(worker, request)
        self.crew.push(together=True)
        self._turn = CALL

    def _await_answers(self, timeout: float | None) -> list[tuple[bool, Any]]:
        if self._turn is not CALL:
            turns.refuse_wait(CALL, self._turn)
        self._turn = self._if_interrupted
        if not self._dispatcher.gather(timeout, lambda: len(self._answers) == self._answers_due):
            self._turn = CALL
            turns.timed_out("call_wait", timeout)
        answers, self._answers, self._turn = self._answers, {}, IDLE
        return [answers[position] for position in range(self._answers_due)]

    def _broadcast(self, messages: list[bytes], handler: Handler) -> None:
        self._turn = BROKEN
        for worker, message in enumerate(messages):
            self._dispatcher.submit(worker, (message, handler, worker))
        self._dispatcher.gather()
        self._turn = IDLE

    def profile(self) -> Profile:
        self._settle("profile")
        now, figures = perf_counter(), {}

        def keep(reply: bytes, worker: int) -> None:
            figures[worker] = result_of(reply)

        self._broadcast([command(Command.PROFILE)] * len(self.crew.shares), keep)
        workers = [(share, figures[worker]) for worker, share in enumerate(self.crew.shares)]
        seconds = now - (self._profile_from or now)
        profile = summarise(seconds, self._seconds_in_calls, self._seconds_waiting, workers)
        self._profile_from = perf_counter()
        self._seconds_in_calls = self._seconds_waiting = 0.0
        return profile

    # Checkpoints

    def save_state(self, path: Any) -> None:
        self._check_can_checkpoint("save_state")
        if self._failed:
            turns.refuse("save_state", BROKEN)
        if self._unplayable:
            raise ResetNeeded("Cannot save_state before reset(): there is no episode to save.")
        records = self._journal.export(range(self.num_envs))
        checkpoint.write_checkpoint(path, self._identity(), records)

    def load_state(self, path: Any) -> tuple[Any, list[InfoPack]]:
        self._check_can_checkpoint("load_state")
        records = checkpoint.read_checkpoint(path, self._identity())
        earlier = self._journal.export(range(self.num_envs), with_episodes=not self._failed)
        infos = self._restore(records)
        if lost := [env_id for env_id, info in sorted(infos.items()) if info is None]:
            self._restore(earlier)
            raise VecEnvError(
                f"Replaying {path} did not reproduce {name_envs(lost)}. The envs were made "
                "differently, or depend on more than their seed, options and actions; "
                'seeding="episode" helps those with a hidden generator.',
                lost,
            )
        self._slot = SCRATCH
        for record in records:
            assert record.history is not None
            parts = copied([[part] for part in record.history.observation])
            self._batches.store(SCRATCH, [record.env_id], dict(enumerate(parts)), None)
        return self._batches.hand_out(SCRATCH), [([], list(infos.items()))]

    def _restore(self, records: list[EnvRecord]) -> dict[int, Any]:
        """Replay these records in place of the journal's. An env that differs gets no info."""
        infos: dict[int, Any] = {}
        self._turn = BROKEN
        for worker, share in enumerate(self.crew.shares):
            if any(attributes_of(self._journal.records[env_id]) for env_id in share):
                self._builder.rebuild(worker)  # A `set_attr` cannot be taken back.
        self._journal.adopt(records)
        messages = [command(Command.RESTORE, self._journal.export(s)) for s in self.crew.shares]
        self._broadcast(messages, lambda reply, _: infos.update(result_of(reply)))
        for env_id, info in infos.items():
            if info is None:
                self._journal.give_up(env_id)
        self._unplayable = {record.env_id for record in records if not record.history}
        self._ledger.finished = {r.env_id for r in records if r.history and r.history.finished}
        self._failed = False
        return infos

    def _identity(self) -> dict[str, Any]:
        return {
            "env": self.description.name,
            "num_envs": self.num_envs,
            "observation_space": checkpoint.describe_space(self._batches.layout.tree),
            "action_space": checkpoint.describe_space(self._actions.tree),
            **self.settings.that_decide_results(),
        }

    def _check_can_checkpoint(self, name: str) -> None:
        if not self._journal.keeps_episodes:
            raise VecEnvError(f"{name} needs the journal. Make the envs with journal=True.")
        self._settle(name)
        if self._flights.env_ids:
            turns.refuse(name, "send")

    # Life cycle

    def close(self, timeout: float = 10) -> None:
        if self._turn is CLOSED or os.getpid() != self._owner:  # A fork must leave them be.
            return
        self._turn = CLOSED
        self.crew.close(timeout)
        if hasattr(self, "_batches"):
            self._batches.release()

    @property
    def pending(self) -> str | None:
        return self._turn if self._turn in (STEP, RESET, CALL) else None

    def _settle(self, name: str) -> None:
        """Get ready for a new call, cleaning up after one that failed."""
        if self._turn in (BROKEN, CALL_BROKEN):
            harmless = self._turn is CALL_BROKEN and not self._flights.env_ids
            self._turn = BROKEN
            if not (self.recovery.revive() and harmless):
                self._failed, self._unplayable = True, set(range(self.num_envs))
            self._discard_results()
            self._turn = IDLE
        elif self._turn is not IDLE:
            turns.refuse(name, self._turn)

    def _check_open(self, name: str) -> None:
        if self._turn is CLOSED:
            turns.refuse(name, CLOSED)

    def _check_can_step(self, name: str, env_ids: Any) -> None:
        if self._turn is BROKEN:
            turns.refuse(name, BROKEN)
        self._settle(name)
        if self._failed:
            turns.refuse(name, BROKEN)
        if self._unplayable and (fresh := self._unplayable.intersection(env_ids)):
            raise ResetNeeded(f"Cannot {name} before reset(): {len(fresh)} envs have had none.")
        if self._manual_resets and (over := self._ledger.finished.intersection(env_ids)):
            raise ResetNeeded(
                f"The episode of {name_envs(sorted(over))} is over, and autoreset is disabled. "
                'Call reset(options={"reset_mask": terminated | truncated}) first.'
            )

    def _discard_results(self) -> None:
        self._flights.clear()
        self._ledger.ends, self._ledger.infos = [], []

    def _by_worker(self, items: Any, env_ids: Sequence[int]) -> list[list[Any]]:
        groups: list[list[Any]] = [[] for _ in self.crew.shares]
        for item, env_id in zip(items, env_ids, strict=True):
            groups[self._flights.worker_of[env_id]].append(item)
        return groups
