"""Saving the envs' records as a checkpoint, and loading one without harm to running episodes."""

import copy
import logging
from pathlib import Path
from typing import Any

from gymnasium.error import ResetNeeded

from vecenv._core.errors import VecEnvError, explain_by_env, reraise_interrupt
from vecenv._core.infos import Infos
from vecenv._core.records import EnvRecord
from vecenv._engine.pool.state import PoolState
from vecenv._recovery.checkpoint_file import CheckpointFile
from vecenv._recovery.healing import Healer
from vecenv._recovery.rewinder import NoSecondSet, Outcomes, Rewinder, doubts_in, lost_in
from vecenv._recovery.worker.diagnosis import foreseen_doubt

logger = logging.getLogger("vecenv")


class Checkpoints:
    def __init__(
        self, state: PoolState, rewinder: Rewinder, healer: Healer, file: CheckpointFile
    ) -> None:
        self._state, self._rewinder, self._healer, self._file = state, rewinder, healer, file
        self._told: set[str] = set()

    def save(self, path: Any, verify: bool) -> None:
        self._rewinder.prepare("save_state")
        self._state.check_intact("save_state")
        if self._state.unstarted:
            raise ResetNeeded("Cannot save_state before reset(): there is no episode to save.")
        self._check_replays(f"save {path}")
        records = self._rewinder.take()
        doubts = {r.env_id: doubt for r in records if (doubt := foreseen_doubt(r))}

        def check(draft: Path) -> None:
            nonlocal doubts
            doubts = doubts_in(self._verify(path, draft))

        self._file.write(path, records, check if verify else None)
        self._warn(f"{path} may not resume exactly", doubts)

    def load(self, path: Any) -> Infos:
        rewinder = self._rewinder
        rewinder.prepare("load_state")
        self._check_replays(f"load {path}")
        records, earlier = self._file.read(path), rewinder.take()
        may_rebuild = any(record.next_episode for record in earlier)
        if any(map(_has_played, earlier)):
            try:
                _check_reproduced(path, rewinder.rehearse(records))
            except NoSecondSet:
                may_rebuild = False
            except Exception as error:
                error.add_note(f"While replaying {path}. The running envs were not touched.")
                raise
        try:
            outcomes = rewinder.restore(copy.deepcopy(records))
            if may_rebuild and (lost_in(outcomes) or doubts_in(outcomes)):
                outcomes = rewinder.restore(records, rebuild=True)  # Unused envs may do better.
            _check_reproduced(path, outcomes)
        except Exception as error:
            reraise_interrupt(error)
            self._state.abort_if_moving()
            self._healer.resync()
            rewinder.restore(earlier)
            raise
        self._warn(f"The envs of {path} may not go on exactly", doubts_in(outcomes))
        return {env_id: outcome.info for env_id, outcome in outcomes.items()}

    def _check_replays(self, doing: str) -> None:
        if why := self._rewinder.why_no_replay():
            raise VecEnvError(
                f"Cannot {doing}: loading plays actions again, and an env must not see one twice, "
                f"as {why}. If that does no harm, pass replay=True."
            )

    def _verify(self, path: Any, draft: Path) -> Outcomes:
        try:
            outcomes = self._rewinder.rehearse(self._file.read(draft))
        except NoSecondSet as error:
            raise VecEnvError(
                f"Cannot verify {path}, as no second set of these envs can be built beside the "
                f"first ({error}). Save without verify=True. No file was changed."
            ) from error
        except Exception as error:
            reraise_interrupt(error)
            raise VecEnvError(
                f"{path} would not load: replaying it raised {error!r}. No file was changed."
            ) from error
        if lost := lost_in(outcomes):
            raise VecEnvError(
                f"{path} would not load, as a replay does not reproduce {explain_by_env(lost)}. "
                "No file was changed.",
                lost,
            )
        return outcomes

    def _warn(self, subject: str, doubts: dict[int, str]) -> None:
        """Each doubt once, since a run saves again and again."""
        if news := {env_id: doubt for env_id, doubt in doubts.items() if doubt not in self._told}:
            self._told.update(news.values())
            logger.warning("%s. In %s.", subject, explain_by_env(news))


def _has_played(record: EnvRecord) -> bool:
    return record.history is not None and (record.history.steps > 0 or record.next_episode > 1)


def _check_reproduced(path: Any, outcomes: Outcomes) -> None:
    if lost := lost_in(outcomes):
        raise VecEnvError(f"Replaying {path} did not reproduce {explain_by_env(lost)}.", lost)
