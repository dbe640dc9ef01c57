"""Saving the journal as a checkpoint, and replaying one."""

import contextlib
import copy
from typing import Any

from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from vecenv._base.errors import VecEnvError, ignoring, name_envs, reraise_interrupt
from vecenv._data.infos import InfoPack
from vecenv._data.layout import SCRATCH
from vecenv._data.messages import Command, command
from vecenv._data.records import Description, EnvRecord
from vecenv._data.trees import Tree
from vecenv._engine.pool.buffers import Buffers
from vecenv._engine.pool.checkpoint_file import CheckpointFile
from vecenv._engine.pool.recovery import Recovery
from vecenv._engine.pool.requests import Request, Requests
from vecenv._engine.pool.settings import Settings


class Checkpoints:
    def __init__(
        self,
        recovery: Recovery,
        buffers: Buffers,
        actions: Tree,
        description: Description,
        settings: Settings,
    ) -> None:
        self._recovery, self._buffers, self._settings = recovery, buffers, settings
        self._state, self._journal = recovery.state, recovery.journal
        self._requests, self._builder = recovery.requests, recovery.builder
        self._env_ids = range(buffers.layout.num_envs)
        self._file = CheckpointFile(description.name, buffers.layout, actions, settings)

    def save(self, path: Any) -> None:
        self._prepare("save_state")
        self._state.check_intact("save_state")
        if self._state.unstarted:
            raise ResetNeeded("Cannot save_state before reset(): there is no episode to save.")
        self._file.write(path, self._journal.export(self._env_ids))

    def load(self, path: Any) -> InfoPack:
        """Replay the file's episodes, and leave their observations in the scratch slot."""
        self._prepare("load_state")
        records = self._file.read(path)
        earlier = self._journal.export(self._env_ids, with_episodes=not self._state.failed)
        played = any(r.history and (r.history.length or r.next_episode > 1) for r in earlier)
        rehearsed = played and self._rehearse(path, records)
        try:
            infos = self._restore(copy.deepcopy(records))
            if rehearsed and None in infos.values():  # It takes envs that have not been used.
                infos = self._restore(records, rebuild=True)
            _check_reproduced(path, infos)
        except Exception as error:
            reraise_interrupt(error)
            self._recovery.resync()
            self._restore(earlier)
            raise
        self._journal.copy_observations_to(self._buffers.slots[SCRATCH])
        return InfoPack([], infos)

    def _prepare(self, name: str) -> None:
        if not self._journal.keeps_episodes:
            raise VecEnvError(f"{name} needs the journal. Make the envs with journal=True.")
        if not self._state.failed:
            self._requests.wait()  # An interrupted `set_attr` may not be in the journal yet.

    def _rehearse(self, path: Any, records: list[EnvRecord]) -> bool:
        """Replay in spare workers, so that a refusal touches no running episode.

        False if there can be no second set of these envs, as when each holds a port.
        """
        with contextlib.ExitStack() as stack:
            built = False
            with ignoring(Exception):
                spare = self._requests.transport.spare()
                stack.callback(spare.close, 10)
                requests = Requests(spare, self._settings.max_concurrency)
                for worker in range(len(spare.shares)):
                    self._builder.start(requests, worker)
                built = requests.wait(until=lambda: False)
            if built:
                try:
                    infos = _replay(requests, records)
                except Exception as error:
                    error.add_note(f"While replaying {path}. The running envs were not touched.")
                    raise
                _check_reproduced(path, infos)
        return built

    def _restore(self, records: list[EnvRecord], rebuild: bool = False) -> dict[int, Any]:
        """Replay these records in place of the journal's. An env that differs gets no info."""
        journal = self._journal
        try:
            for worker, share in enumerate(self._requests.transport.shares):
                # A `set_attr` cannot be taken back.
                if rebuild or any(journal.records[env_id].all_attributes() for env_id in share):
                    self._builder.start(self._requests, worker)
            journal.adopt(records)
            infos = _replay(self._requests, journal.export(self._env_ids))
            for env_id, info in infos.items():
                if info is None:
                    journal.give_up(env_id)
            manual = self._settings.autoreset_mode is AutoresetMode.DISABLED
            self._state.note_restored(
                unstarted={record.env_id for record in records if not record.history},
                over={r.env_id for r in records if manual and r.history and r.history.finished},
            )
        except BaseException:
            self._recovery.abort()
            raise
        return infos


def _replay(requests: Requests, records: list[EnvRecord]) -> dict[int, Any]:
    replays = [
        Request.to(worker, command(Command.RESTORE, records[share.start : share.stop]))
        for worker, share in enumerate(requests.transport.shares)
    ]
    requests.submit(replays, together=True)
    requests.wait()
    return {env_id: info for replay in replays for env_id, info in replay.result.items()}


def _check_reproduced(path: Any, infos: dict[int, Any]) -> None:
    if lost := [env_id for env_id, info in infos.items() if info is None]:
        raise VecEnvError(
            f"Replaying {path} did not reproduce {name_envs(lost)}. The envs were made "
            "differently, or depend on more than their seed, options, `set_attr`s and actions; "
            'seeding="episode" helps those with a hidden generator.',
            lost,
        )
