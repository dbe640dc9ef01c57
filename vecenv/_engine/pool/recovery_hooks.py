"""What the pool tells recovery, and asks of it. `vecenv._recovery.pool` implements this."""

from typing import Protocol

from vecenv._core.records import Attribute, EnvRecord, EnvReset, EpisodeStart
from vecenv._rollouts.buffer import RolloutPart


class RecoveryHooks(Protocol):
    """The pool reports each command that it accepts, so that the journal can repeat it.

    Faults take another way: recovery sets `Requests.on_fault`.
    """

    keeps_episodes: bool
    """Whether actions are journaled. If not, `note_step` and `note_send` are not needed."""
    policy_memory: dict[range, set[str]]
    """For each worker's envs, the attributes that its policy has changed while it played."""

    @property
    def records(self) -> list[EnvRecord]:
        """One for each env. Its task and root seed are always up to date."""

    def resync(self) -> None:
        """If requests and replies may be out of step, drop both, and replace lost workers."""

    def before_command(self) -> None:
        """The envs are at rest, so the workers may renew their frozen copies."""

    def before_step(self) -> int:
        """As `before_command`. Returns a slot that must be filled for the journal, or 0."""

    def before_cancelling(self) -> None:
        """A rollout is about to be cancelled, at a step that depends on timing."""

    def note_step(self, slot: int, command: bytes, ended: bytes) -> None: ...

    def note_send(self, env_ids: list[int], command: bytes) -> None: ...

    def note_starts(self, starts: list[EpisodeStart]) -> None:
        """The autoresets of the step that has just been noted."""

    def note_reset(
        self,
        slot: int,
        share: range,
        resets: list[EnvReset],
        starts: list[EpisodeStart],
        as_task: bool,
    ) -> None: ...

    def note_reset_finished(self) -> None: ...

    def note_rollout(self, env_ids: range, part: RolloutPart) -> None: ...

    def note_weights(self, number: int, pickled: bytes) -> None: ...

    def note_attribute(self, env_id: int, attribute: Attribute) -> None: ...

    def note_call(self, env_id: int, function: bytes) -> None: ...
