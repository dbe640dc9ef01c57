"""What every part of the pool shares: its workers and records, and whose turn it is."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from vecenv._engine.crew.base import Crew, name_envs
from vecenv._engine.crew.throttle import ThrottledCrew
from vecenv._engine.pool import turns
from vecenv._engine.pool.actions import Actions
from vecenv._engine.pool.batches import SCRATCH, Batches
from vecenv._engine.pool.dispatch import Dispatcher, Handler
from vecenv._engine.pool.episodes import EpisodeLog, MonitorFiles
from vecenv._engine.pool.journal import Journal
from vecenv._engine.pool.ledger import Ledger
from vecenv._engine.pool.recovery import Recovery
from vecenv._engine.pool.settings import Settings, local_crew
from vecenv._engine.pool.startup import Builder, agreed_spaces, checked_factories
from vecenv._engine.pool.turns import BROKEN, CALL, CALL_BROKEN, CLOSED, IDLE, RESET, STEP
from vecenv._engine.protocol.leaves import Tree


class Core:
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

    def _broadcast(self, messages: list[bytes], handler: Handler) -> None:
        self._turn = BROKEN
        for worker, message in enumerate(messages):
            self._dispatcher.submit(worker, (message, handler, worker))
        self._dispatcher.gather()
        self._turn = IDLE
