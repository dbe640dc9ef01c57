"""The trial: whether a snapshot's copy or its replay plays on as the env itself would."""

import ast
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from vecenv._core.records import EnvRecord, Verdict
from vecenv._core.sandbox import Reach
from vecenv._engine.worker.hosts import ForkFailed, InFork
from vecenv._recovery.state.variables import caches_in
from vecenv._recovery.worker.diagnosis import (
    UNSEEN_STATE,
    about_unstored,
    about_variables,
    shared_generators,
)
from vecenv._recovery.worker.replay import is_rounding
from vecenv._recovery.worker.shared import SharedState
from vecenv._recovery.worker.trial_play import ANYTHING, Branches, OriginalPlay, TrialPlayer, Values

_CONTROLS = 3
_IN_RENDERING = Reach.NOTHING
"""No attempt to reach outside is fatal there, as a library may just look for a screen."""
_RESULTS = (
    "the observation",
    "the reward",
    "terminated",
    "truncated",
    "final_obs",
    "the exception",
)
_NEVER_REPEATS = (
    "it does not play the same twice even without a restore. Seed every generator that it draws "
    "from, its spaces' too, and keep the clock out of its results"
)


class _Attempt(NamedTuple):
    """One way of restoring the snapshot."""

    record: EnvRecord
    difference: str
    doubts: frozenset[str] = frozenset()
    """The keys that are seen not to come back."""


class SnapshotTrial:
    """docs/architecture.md describes its course."""

    def __init__(self, player: TrialPlayer, shared: SharedState, in_fork: InFork) -> None:
        self._player, self._shared, self._in_fork = player, shared, in_fork
        self._noise: set[str] | None = None
        """The names of the values that differ between plays even without a restore."""
        self._never_repeats = False

    def verdict(self, ways: list[EnvRecord]) -> Verdict | None:
        """`ways` has the snapshot as a copy, and then as a replay. None if it cannot be tried."""
        try:
            self._original: OriginalPlay = self._in_fork(self._player.play_original, Reach.ANY)
            self._horizon = len(self._original.steps)
            return self._decide(ways) if self._horizon else None
        except ForkFailed:
            return None

    def _decide(self, ways: list[EnvRecord]) -> Verdict:
        original, shared = self._original, self._shared
        draws = shared_generators(shared, original.drawn_variables) if original.drew else ""
        if draws and not shared.has_one_owner:
            return Verdict(ways[0].is_replayed_snapshot, refusal=draws)
        attempts = []
        for record in ways if original.stays_copyable else ways[-1:]:
            attempts.append(attempt := self._attempt(record))
            if not (attempt.difference or attempt.doubts):
                break
        # What a way loses counts against it even if it has not shown, and copies are faster.
        exact = sorted((a for a in attempts if not a.difference), key=lambda a: len(a.doubts))
        for attempt in exact:
            is_replayed = attempt.record.is_replayed_snapshot
            # The other env has had its sets in an order of its own, so the play has tried those.
            harmless = attempt.doubts & _sets_of(attempt.record)
            # Play says nothing of a key that it has left alone. A replay checks those itself.
            moved = (attempt.doubts - harmless) & original.moved
            if moved & original.remade or any(map(self._depends_on, moved)):
                continue
            if is_replayed or harmless | moved == attempt.doubts:
                harmless |= moved | original.opaque | (original.remade if is_replayed else set())
                return self._with_variables(Verdict(is_replayed, harmless=harmless), draws)
        return Verdict(ways[-1].is_replayed_snapshot, refusal=self._refusal(attempts))

    def _with_variables(self, verdict: Verdict, draws: str) -> Verdict:
        """A variable is harmless if it is a cache, or if play changes it and never reads it."""
        original = self._original
        caches = caches_in(original.variables)
        harmless = {
            key for key in caches if not self._differs(self._player.play_with_empty_cache, key)
        }
        moved = original.moved_variables - caches
        harmless |= {key for key in moved if not self._depends_on(key, is_variable=True)}
        needed = original.moved_variables - harmless
        if_shared = draws or about_variables(needed)
        refusal = about_unstored(needed & original.variables.unstored.keys())
        return verdict._replace(
            refusal=refusal if self._shared.has_one_owner else refusal or if_shared,
            refusal_if_shared=if_shared,
            harmless_variables=frozenset(harmless),
        )

    def _attempt(self, record: EnvRecord) -> _Attempt:
        original, player = self._original, self._player
        assert record.verdict
        record.verdict = record.verdict._replace(harmless=original.remade)
        branches = self._played(player.play_restored, record)
        has_new_objects = record.is_replayed_snapshot and bool(original.remade)
        difference = self._difference(branches, forgives_rounding=has_new_objects)
        if player.renders and not (difference or self._keeps_the_picture(record)):
            difference = "render() gave another picture after the restore"
        if record.is_replayed_snapshot:
            doubts = branches.doubted - original.remade
        else:
            doubts = branches.doubted | original.moved
        return _Attempt(record, difference, doubts - original.opaque)

    def _depends_on(self, key: str, is_variable: bool = False) -> bool:
        return self._differs(self._player.play_without, key, is_variable)

    def _differs(self, play: Callable[..., Branches], *arguments: Any) -> bool:
        return bool(self._difference(self._played(play, *arguments)))

    def _played(self, play: Callable[..., Branches], *arguments: Any) -> Branches:
        try:
            branches: Branches = self._in_fork(lambda: play(self._original, *arguments), Reach.ANY)
        except ForkFailed as failure:
            if not failure.crashed:
                raise
            return Branches([], "the env crashed after the restore")
        return branches

    def _keeps_the_picture(self, record: EnvRecord) -> bool:
        with contextlib.suppress(ForkFailed):
            if self._in_fork(lambda: self._player.keeps_the_picture(record), _IN_RENDERING):
                return True
        return not self._renders_only_its_state

    @functools.cached_property
    def _renders_only_its_state(self) -> bool:
        """False if it cannot render here, or if a picture depends on earlier ones."""
        render = functools.partial(self._player.last_picture, self._original)
        try:
            pictures = [
                self._in_fork(functools.partial(render, each), _IN_RENDERING)
                for each in (True, False)
            ]
            return bool(pictures[0] == pictures[1])
        except ForkFailed:
            return False

    def _difference(self, branches: Branches, forgives_rounding: bool = False) -> str:
        if branches.lost:
            return branches.lost
        if self._noise is None and any(self._differences(branches)):
            self._learn_noise()
        for step, name, ours, theirs in self._differences(branches):
            if forgives_rounding and name.startswith(("the reward", "info", "final_info")):
                with contextlib.suppress(ValueError, SyntaxError, TypeError):
                    if is_rounding(ast.literal_eval(ours), ast.literal_eval(theirs)):
                        continue
            when = f"{step + 1} step{'s' * bool(step)} after the restore"
            if name == "the exception":
                return f"{when}, the env raised {ours}"
            if ours.startswith("#") or theirs.startswith("#"):
                return f"{when}, {name} differed"
            return f"{when}, {name} was {ours} in place of {theirs}"
        return ""

    def _differences(self, branches: Branches) -> Iterator[tuple[int, str, str, str]]:
        """The values that differ from the original's play, in the order of the steps."""
        for step, expected in enumerate(self._original.steps[: self._horizon]):
            for steps in branches.steps:
                ours: Values = steps[step] if step < len(steps) else expected
                for name in dict.fromkeys(itertools.chain(ours, expected)):
                    texts = ours.get(name, "missing"), expected.get(name, "missing")
                    is_compared = ANYTHING not in texts and name not in (self._noise or ())
                    if is_compared and texts[0] != texts[1]:
                        yield step, name, *texts

    def _learn_noise(self) -> None:
        """An episode that is seeded anew from the system is not compared, nor any after it."""
        original, self._noise = self._original, set()
        for _ in range(_CONTROLS):
            control = self._in_fork(lambda: self._player.play_again(original), Reach.ANY)
            for step, name, *_ in [*self._differences(control)]:
                if not name.startswith(_RESULTS):
                    self._noise.add(name)
                elif starts := [start for start in original.episode_starts if start <= step]:
                    self._horizon = min(self._horizon, starts[-1])
                else:
                    self._never_repeats = True

    def _refusal(self, attempts: list[_Attempt]) -> str:
        original = self._original
        differences = [attempt.difference for attempt in attempts if attempt.difference]
        suspects = attempts[-1].doubts
        cause = (
            _NEVER_REPEATS * self._never_repeats
            or about_unstored(suspects | (original.moved - original.remade))
            or about_variables(original.moved_variables)
            or about_unstored(original.opaque | original.remade)
            or UNSEEN_STATE
        )
        # A replay that has not arrived says less than a copy, which names a step and a value.
        by_value = [each for each in differences if "after the restore" in each]
        if not by_value:
            return cause if suspects or self._never_repeats else next(iter(differences), cause)
        return f"in a trial, {by_value[-1]}. Most likely {cause}"


def _sets_of(record: EnvRecord) -> set[str]:
    assert record.state
    return record.state.set_orders.keys() - record.state.unstored.keys()
