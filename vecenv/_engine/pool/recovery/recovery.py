"""The pool's one door to the journal, and to healing, checkpoints and snapshots."""

from time import perf_counter
from typing import Any

from vecenv._data.infos import Infos
from vecenv._data.records import Attribute, EnvRecord, EnvReset, EpisodeStart
from vecenv._data.trees import Tree
from vecenv._engine.pool.buffers import Buffers
from vecenv._engine.pool.builder import Builder
from vecenv._engine.pool.recovery.checkpoint_file import CheckpointFile
from vecenv._engine.pool.recovery.checkpoints import Checkpoints
from vecenv._engine.pool.recovery.copies import FrozenCopies
from vecenv._engine.pool.recovery.healing import Healer
from vecenv._engine.pool.recovery.journal import Journal
from vecenv._engine.pool.recovery.restarts import Restarts
from vecenv._engine.pool.recovery.rewinder import Rewinder
from vecenv._engine.pool.recovery.snapshots import Snapshots
from vecenv._engine.pool.requests import Requests
from vecenv._engine.pool.settings import Settings
from vecenv._engine.pool.state import PoolState
from vecenv._rollouts.records import RolloutPart


class Recovery:
    """The pool tells it what the workers have done. Faults reach it through `requests`."""

    def __init__(
        self,
        state: PoolState,
        requests: Requests,
        builder: Builder,
        buffers: Buffers,
        actions: Tree,
        settings: Settings,
        env_name: str,
    ) -> None:
        self.keeps_episodes = settings.journal
        transport = requests.transport
        self._journal = journal = Journal(buffers, settings, actions)
        self.note_step, self.note_send = journal.note_step, journal.note_send
        """These two matter only where episodes are kept, and come before `note_starts`."""
        self.note_starts, self.lasting_settings = journal.note_starts, journal.lasting_settings
        self._copies = copies = FrozenCopies(
            requests, settings.max_restarts > 0, settings.threads > 1
        )
        self.before_command = copies.renew_if_due
        """For a moment at which the envs are fit to be copied."""
        self._restarts = Restarts(settings.max_restarts, transport.shares)
        self._healer = Healer(state, requests, builder, journal, copies, self._restarts)
        self.policy_memory = self._healer.policy_memory
        rewinder = Rewinder(state, requests, builder, journal, copies, settings)
        self.why_no_replay = rewinder.why_no_replay
        sizes = [] if transport.in_process else [*map(len, transport.shares)]
        file = CheckpointFile(env_name, buffers.layout, actions, settings, sizes)
        self._checkpoints = Checkpoints(state, rewinder, self._healer, file)
        self.snapshots = Snapshots(
            state, rewinder, self._healer, buffers.layout.tree, file.identity
        )

    @property
    def restart_count(self) -> int:
        return self._restarts.count

    @property
    def records(self) -> list[EnvRecord]:
        """Each env's task and root seed are always up to date here."""
        return self._journal.records

    # What the workers are about to do

    def before_step(self) -> int:
        """As `before_command`. The result is a slot that must be filled for the journal, or 0."""
        if perf_counter() >= self._copies.due_at:
            self._copies.renew_if_due()
        return self._journal.observations.spare

    def before_cancelling(self) -> None:
        """How far a cancelled rollout comes is chance, so that no frozen copy can repeat it."""
        self._copies.forget()

    # What they have done

    def note_reset(
        self,
        slot: int,
        share: range,
        resets: list[EnvReset],
        starts: list[EpisodeStart],
        as_task: bool,
    ) -> None:
        self._journal.note_resets(resets, starts, as_task)
        self._journal.observations.note_rows(slot, slice(share.start, share.stop))

    def note_reset_finished(self) -> None:
        self._healer.note_reset()

    def note_rollout(self, share: range, part: RolloutPart) -> None:
        self._journal.note_rollout(share, part)

    def note_weights(self, number: int, pickled: bytes) -> None:
        self._copies.note_weights(number, pickled)

    def note_attribute(self, env_id: int, attribute: Attribute) -> None:
        self._journal.note_attribute(env_id, attribute)

    def note_call(self, env_id: int, function: bytes) -> None:
        self._journal.note_call(env_id, function)

    # Going back

    def resync(self) -> None:
        """If requests and replies may be out of step, drop both, and replace lost workers."""
        self._healer.resync()

    def save(self, path: Any, verify: bool) -> None:
        self._checkpoints.save(path, verify)

    def load(self, path: Any) -> Infos:
        """The observations are left in the scratch slot."""
        return self._checkpoints.load(path)
