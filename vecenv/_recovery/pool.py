"""The pool that adapters use: the engine's, with healing, checkpoints and snapshots."""

from collections.abc import Iterable
from time import perf_counter
from typing import Any

from vecenv._core.checks import check_seed
from vecenv._core.columns import SCRATCH
from vecenv._core.records import EnvRecord
from vecenv._engine.pool.builder import Builder
from vecenv._engine.pool.pool import AfterReset, Pool, Result
from vecenv._engine.pool.recovery_hooks import RecoveryHooks
from vecenv._engine.pool.state import exclusive
from vecenv._recovery.checkpoint_file import CheckpointFile
from vecenv._recovery.checkpoints import Checkpoints
from vecenv._recovery.frozen_copies import FrozenCopies
from vecenv._recovery.healing import Healer, Restarts
from vecenv._recovery.journal import Journal
from vecenv._recovery.rewinder import Rewinder
from vecenv._recovery.snapshots import Snapshot, Snapshots
from vecenv._recovery.worker.commands import WorkerRecovery


class RecoveringPool(Pool):
    _worker_recovery = WorkerRecovery

    def _make_recovery(self, builder: Builder) -> RecoveryHooks:
        state, requests, settings = self.state, self._requests, self.settings
        shares, layout, actions = self.transport.shares, self._buffers.layout, self._commands.tree
        self.journal = journal = Journal(self._buffers, settings, actions)
        self.frozen_copies = copies = FrozenCopies(
            requests, settings.max_restarts > 0, settings.threads > 1
        )
        self.restarts = Restarts(settings.max_restarts, shares)
        healer = Healer(state, requests, builder, journal, copies, self.restarts)
        self._rewinder = rewinder = Rewinder(state, requests, builder, journal, copies, settings)
        sizes = [] if self.transport.in_process else [*map(len, shares)]
        file = CheckpointFile(self.description.name, layout, actions, settings, sizes)
        self._checkpoints = Checkpoints(state, rewinder, healer, file)
        self._snapshots = Snapshots(state, rewinder, healer, layout.tree, file.identity)
        return _Hooks(journal, copies, healer)

    @exclusive
    def why_no_replay(self) -> str:
        self._settle("why_no_replay", self._env_ids)
        return self._rewinder.why_no_replay() if self.settings.journal else "there is no journal"

    @exclusive
    def save_state(self, path: Any, verify: bool) -> None:
        self._settle("save_state", self._env_ids)
        self._monitor.try_to_write()
        self._checkpoints.save(path, verify)

    @exclusive
    def load_state(self, path: Any, assemble: AfterReset[Result]) -> Result:
        self._settle("load_state", self._env_ids)
        infos = self._checkpoints.load(path)
        return assemble(self._after_going_back(self._env_ids), infos)

    @exclusive
    def snapshot(self, env_ids: list[int]) -> list[Snapshot]:
        self._settle("snapshot", env_ids)
        return self._snapshots.take(env_ids)

    @exclusive
    def restore(
        self, snapshots: Any, env_ids: list[int], seed: Any, assemble: AfterReset[Result]
    ) -> Result:
        self._settle("restore", self._env_ids)
        infos = self._snapshots.restore(snapshots, env_ids, check_seed(seed))
        return assemble(self._after_going_back(env_ids), infos)

    def _after_going_back(self, env_ids: Iterable[int]) -> Any:
        """Returns the batch of observations, which the workers have left in the scratch slot."""
        self.state.note_moved(env_ids)
        self._results.slot = SCRATCH
        self._results.clear()
        return self._buffers.hand_out(SCRATCH)


class _Hooks:
    """Routes each of the pool's `RecoveryHooks` to the part that needs it."""

    def __init__(self, journal: Journal, copies: FrozenCopies, healer: Healer) -> None:
        self._journal, self._copies = journal, copies
        self.keeps_episodes, self.note_reset = journal.keeps_episodes, journal.note_reset
        self.note_step, self.note_send = journal.note_step, journal.note_send
        self.note_starts, self.note_rollout = journal.note_starts, journal.note_rollout
        self.note_attribute, self.note_call = journal.note_attribute, journal.note_call
        self.before_command, self.note_weights = copies.renew_if_due, copies.note_weights
        self.before_cancelling = copies.forget  # No copy could repeat a cancelled rollout.
        self.resync, self.note_reset_finished = healer.resync, healer.note_reset
        self.policy_memory: dict[range, set[str]] = healer.policy_memory

    @property
    def records(self) -> list[EnvRecord]:
        return self._journal.records

    def before_step(self) -> int:
        if perf_counter() >= self._copies.due_at:
            self._copies.renew_if_due()
        return self._journal.observations.spare
