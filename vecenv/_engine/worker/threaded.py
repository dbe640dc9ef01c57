"""A worker's envs on threads. Each thread runs the one loop, on a group of its own env alone."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

from vecenv._data.records import Candidate, EnvRecord, EnvReset, Restored, StepRules
from vecenv._data.trees import Tree
from vecenv._engine.worker.env import ManagedEnv
from vecenv._engine.worker.group import EnvGroup
from vecenv._engine.worker.output import RowWriter, Slot
from vecenv._engine.worker.recovery import EnvRecovery, SharedState
from vecenv._engine.worker.threads import EnvThreads


class ThreadedGroup(EnvGroup):
    """It gathers what the `singles` report, in the order of the envs."""

    def __init__(
        self,
        envs: list[ManagedEnv],
        rules: StepRules,
        output: RowWriter,
        status: memoryview,
        threads: EnvThreads,
    ) -> None:
        super().__init__(envs, rules, output, status)
        self._threads, rules = threads, rules._replace(reset_ahead=False)
        self.singles = {
            env.env_id: EnvGroup([env], rules, output, threads.statuses[env.env_id]) for env in envs
        }

    def take_times(self) -> tuple[float, float]:
        """The time with any env at work, of which resets get their share of all envs' work."""
        busy, self._threads.busy_seconds = self._threads.busy_seconds, 0.0
        steps, resets = map(sum, zip(*[s.take_times() for s in self.singles.values()], strict=True))
        in_resets = busy * resets / (steps + resets) if resets else 0.0
        return busy - in_resets, in_resets

    def discard_report(self) -> None:
        super().discard_report()
        for single in self.singles.values():
            single.discard_report()

    def play(self, slot: Slot, envs: Sequence[ManagedEnv], actions: Any) -> object:
        def play(position: int) -> None:
            self.singles[envs[position].env_id].play_for(self, slot, actions[position])

        began, env_ids = perf_counter(), [env.env_id for env in envs]
        with self._threads.draws.noticed(env_ids):
            self._threads.map(env_ids, play)
        self._gather(envs)
        self.busy_seconds += perf_counter() - began
        return True

    def reset_unreported(self, slot: Slot, chosen: dict[int, EnvReset]) -> None:
        singles = [*self.singles.values()]
        with self._threads.draws.noticed([*chosen]):
            self._threads.map(
                [*self.singles], lambda at: singles[at].reset_unreported(slot, chosen)
            )
        self._gather(self.envs)

    def _gather(self, envs: Sequence[ManagedEnv]) -> None:
        for env in envs:
            self.take_over_report(self.singles[env.env_id])


class ThreadedRecovery:
    """`EnvRecovery`, with the envs side by side, and each on its own thread."""

    def __init__(
        self,
        group: ThreadedGroup,
        rules: StepRules,
        actions: Tree,
        shared: SharedState,
        threads: EnvThreads,
    ) -> None:
        self._threads, singles = threads, [*group.singles.values()]
        made = threads.map(
            [*group.singles],
            lambda at: EnvRecovery(singles[at], rules, actions, shared),
        )
        self._of_env = dict(zip(group.singles, made, strict=True))

    def states_of(self, env_ids: list[int], for_snapshots: bool) -> list[Any]:
        def state_of(at: int) -> Any:
            return self._of_env[env_ids[at]].states_of([env_ids[at]], for_snapshots)[0]

        return self._threads.map(env_ids, state_of)

    def note_call(self, env_id: int) -> None:
        self._of_env[env_id].note_call(env_id)

    def verdicts(self, ways: list[list[EnvRecord]], in_fork: Any) -> list[None]:
        """A fork would lack the threads."""
        return [None] * len(ways)

    def obstacles_to(self, candidates: list[Candidate]) -> dict[int, str]:
        return self._each(EnvRecovery.obstacles_to, candidates)

    def restore(self, records: list[EnvRecord]) -> dict[int, Restored]:
        return self._each(EnvRecovery.restore, records)

    def _each(self, method: Any, records: Sequence[Candidate | EnvRecord]) -> dict[int, Any]:
        ids = [record.env_id for record in records]
        parts = self._threads.map(ids, lambda at: method(self._of_env[ids[at]], [records[at]]))
        return {env_id: value for part in parts for env_id, value in part.items()}
