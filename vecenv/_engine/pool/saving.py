"""Saving the journal as a checkpoint, and replaying one."""

from typing import Any

from gymnasium.error import ResetNeeded

from vecenv._base.errors import VecEnvError
from vecenv._engine.crew.base import name_envs
from vecenv._engine.pool import checkpoint, turns
from vecenv._engine.pool.actions import copied
from vecenv._engine.pool.batches import SCRATCH
from vecenv._engine.pool.core import Core
from vecenv._engine.pool.journal import attributes_of
from vecenv._engine.pool.turns import BROKEN
from vecenv._engine.protocol.infos import InfoPack
from vecenv._engine.protocol.messages import Command, EnvRecord, command, result_of


class Saving(Core):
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
