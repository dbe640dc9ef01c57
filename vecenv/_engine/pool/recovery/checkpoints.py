"""Saving the journal and the envs' state as a checkpoint, and replaying one."""

import contextlib
import copy
import functools
from pathlib import Path
from typing import Any

from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from vecenv._base.errors import VecEnvError, explain_by_env, reraise_interrupt
from vecenv._data.infos import InfoPack
from vecenv._data.layout import SCRATCH, Layout
from vecenv._data.messages import Command, command
from vecenv._data.records import Description, EnvRecord, Restored
from vecenv._data.trees import Tree
from vecenv._engine.pool.recovery.checkpoint_file import CheckpointFile
from vecenv._engine.pool.recovery.healing import Recovery
from vecenv._engine.pool.requests import Request, Requests
from vecenv._engine.pool.settings import Settings

Outcomes = dict[int, Restored]


class _NoSecondSet(Exception):
    """There cannot be two sets of these envs, as when each holds a port."""


class Checkpoints:
    def __init__(
        self,
        recovery: Recovery,
        layout: Layout,
        actions: Tree,
        description: Description,
        settings: Settings,
    ) -> None:
        self._recovery, self._settings = recovery, settings
        self._state, self._journal = recovery.state, recovery.journal
        self._requests, self._builder = recovery.requests, recovery.builder
        self._env_ids = range(layout.num_envs)
        transport = self._requests.transport
        sizes = [] if transport.in_process else [*map(len, transport.shares)]
        self._file = CheckpointFile(description.name, layout, actions, settings, sizes)

    def save(self, path: Any, verify: bool) -> None:
        self._prepare("save_state")
        self._state.check_intact("save_state")
        if self._state.unstarted:
            raise ResetNeeded("Cannot save_state before reset(): there is no episode to save.")
        check = functools.partial(self._verify, path) if verify else None
        self._file.write(path, self._export(), check)

    def load(self, path: Any) -> InfoPack:
        """Replay the file's episodes, and leave their observations in the scratch slot."""
        self._prepare("load_state")
        records = self._file.read(path)
        if self._state.failed:
            earlier = self._journal.export(self._env_ids, with_episodes=False)
        else:
            earlier = self._export()
        may_rebuild = any(record.next_episode for record in earlier)
        if any(r.history and (r.history.steps or r.next_episode > 1) for r in earlier):
            try:
                _check_reproduced(path, self._rehearse(records))
            except _NoSecondSet:
                may_rebuild = False
            except Exception as error:
                error.add_note(f"While replaying {path}. The running envs were not touched.")
                raise
        try:
            outcomes = self._restore(copy.deepcopy(records))
            if may_rebuild and _lost(outcomes):  # It takes envs that have not been used.
                outcomes = self._restore(records, rebuild=True)
            _check_reproduced(path, outcomes)
        except Exception as error:
            reraise_interrupt(error)
            self._recovery.resync()
            self._restore(earlier)
            raise
        self._journal.observations.copy_to(SCRATCH)
        return InfoPack([], {env_id: outcome.info for env_id, outcome in outcomes.items()})

    def _prepare(self, name: str) -> None:
        if not self._journal.keeps_episodes:
            raise VecEnvError(f"{name} needs the journal. Make the envs with journal=True.")
        if not self._state.failed:
            self._requests.wait()  # An interrupted `set_attr` may not be in the journal yet.

    def _export(self) -> list[EnvRecord]:
        """The journal's records, each with its env's present state."""
        workers, message = range(len(self._requests.transport.shares)), command(Command.GET_STATE)
        asked = [Request.to(worker, message, expendable=True) for worker in workers]
        self._requests.submit(asked, together=True)
        self._requests.wait()
        states = [carried for request in asked for carried in request.result]
        records = self._journal.export(self._env_ids)
        for record, carried in zip(records, states, strict=True):
            record.latest = carried
        return records

    def _verify(self, path: Any, draft: Path) -> None:
        try:
            lost = _lost(self._rehearse(self._file.read(draft)))
        except _NoSecondSet as error:
            raise VecEnvError(
                f"Cannot verify {path}, as no second set of these envs can be built beside the "
                f"first ({error}). Save without verify=True. No file was changed."
            ) from error
        except Exception as error:
            reraise_interrupt(error)
            raise VecEnvError(
                f"{path} would not load: replaying it raised {error!r}. No file was changed."
            ) from error
        if lost:
            raise VecEnvError(
                f"{path} would not load, as a replay does not reproduce {explain_by_env(lost)}. "
                "No file was changed.",
                lost,
            )

    def _rehearse(self, records: list[EnvRecord]) -> Outcomes:
        """Replay in spare workers, which touches no running episode."""
        with contextlib.ExitStack() as stack:
            try:
                spare = self._requests.transport.spare()
                stack.callback(spare.close, 10)
                requests = Requests(spare, self._settings.max_concurrency)
                for worker in range(len(spare.shares)):
                    self._builder.start(requests, worker)
                requests.wait(until=lambda: False)
            except Exception as error:
                reraise_interrupt(error)
                raise _NoSecondSet(repr(error)) from error
            return _replay(requests, records)

    def _restore(self, records: list[EnvRecord], rebuild: bool = False) -> Outcomes:
        """Replay these records in place of the journal's."""
        journal, copies = self._journal, self._recovery.copies
        try:
            copies.forget()
            for worker, share in enumerate(self._requests.transport.shares):
                # A `set_attr` cannot be taken back.
                if rebuild or any(journal.records[env_id].all_attributes() for env_id in share):
                    self._builder.start(self._requests, worker)
            journal.adopt(records)
            outcomes = _replay(self._requests, records)
            for record in records:
                if why := outcomes[record.env_id].lost:
                    journal.give_up(record.env_id, why)
                elif record.latest and record.history and record.history.called:
                    journal.note_overwritten(record.env_id, record.latest)
            manual = self._settings.autoreset_mode is AutoresetMode.DISABLED
            self._state.note_restored(
                unstarted={record.env_id for record in records if not record.history},
                over={r.env_id for r in records if manual and r.history and r.history.finished},
            )
            if all(record.history for record in records):
                copies.renew_if_due()
                self._requests.wait()
        except BaseException:
            self._recovery.abort()
            raise
        return outcomes


def _replay(requests: Requests, records: list[EnvRecord]) -> Outcomes:
    replays = [
        Request.to(worker, command(Command.RESTORE, records[share.start : share.stop]))
        for worker, share in enumerate(requests.transport.shares)
    ]
    requests.submit(replays, together=True)
    requests.wait()
    return {env_id: outcome for replay in replays for env_id, outcome in replay.result.items()}


def _lost(outcomes: Outcomes) -> dict[int, str]:
    return {env_id: outcome.lost for env_id, outcome in outcomes.items() if outcome.lost}


def _check_reproduced(path: Any, outcomes: Outcomes) -> None:
    if lost := _lost(outcomes):
        raise VecEnvError(f"Replaying {path} did not reproduce {explain_by_env(lost)}.", lost)
