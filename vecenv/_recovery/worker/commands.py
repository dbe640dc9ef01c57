"""A worker's answers to the commands that take, try and restore the state of its envs."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from vecenv._core.messages import Command
from vecenv._core.records import Candidate, EnvRecord, Restored, StepRules
from vecenv._core.trees import Tree
from vecenv._engine.worker.logs import logs_muted
from vecenv._engine.worker.server import Server
from vecenv._engine.worker.threads import EnvThreads, ThreadedGroup
from vecenv._recovery.worker.envs import EnvRecovery
from vecenv._recovery.worker.outside import Outside
from vecenv._recovery.worker.shared import SharedState


class WorkerRecovery:
    """The server's `WorkerRecoveryHooks`. It is made once the server's envs are built."""

    def __init__(self, server: Server) -> None:
        self._server, rules, envs = server, server.rules, [*server.envs.values()]
        replay = rules.replay if rules.keeps_episodes else False
        self._outside = outside = Outside(replay, envs, server.process, server.status)
        shared = SharedState(
            envs, server.generators, server.own_process, rules.keeps_episodes, outside
        )
        self._envs: Any
        if server.threads and isinstance(server.group, ThreadedGroup):
            self._envs = _ThreadedRecovery(
                server.group, rules, server.action_tree, shared, server.threads
            )
        else:
            self._envs = EnvRecovery(server.group, rules, server.action_tree, shared)
        self.why_no_replay, self.rendering = outside.look, shared.variables.rendering
        self.note_call = self._envs.note_call
        self.handlers: dict[int, Callable[..., Any]] = {
            Command.GET_STATE: self._get_state,
            Command.TRY: lambda ways: self._envs.verdicts(ways, server.process.in_fork),
            Command.CHECK: self._check,
            Command.RESTORE: self._restore,
            Command.CATCH_UP: self._catch_up,
        }

    def _get_state(self, env_ids: list[int], for_snapshots: bool) -> list[Any]:
        self._server.watches_generators |= for_snapshots
        return self._envs.states_of(env_ids, for_snapshots)

    def _check(self, candidates: list[Candidate]) -> dict[int, str]:
        self._server.watches_generators = True
        return self._envs.obstacles_to(candidates)

    def _restore(self, records: list[EnvRecord]) -> dict[int, Restored]:
        # These steps were logged when they were first taken.
        with logs_muted() if self._server.own_process else contextlib.nullcontext():
            return self._envs.restore(records)

    def _catch_up(self, commands: list[bytes], records: list[EnvRecord]) -> dict[int, Restored]:
        """In a woken frozen copy: repeat what it has missed, and check the envs by the journal."""
        with logs_muted():
            with self._outside.forbidden():  # If it stops this, the worker is rebuilt.
                self._server.repeat(commands)
            return self._envs.verify(records)


class _ThreadedRecovery:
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
