"""The trial: whether a snapshot's copy or its replay plays on as the env itself would."""

import ast
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from vecenv._data.records import EnvRecord, Verdict
from vecenv._engine.worker.recovery.diagnosis import (
    UNSEEN_STATE,
    about_unstored,
    about_variables,
    shared_generators,
)
from vecenv._engine.worker.recovery.replay import is_rounding
from vecenv._engine.worker.recovery.shared import SharedState, differing
from vecenv._engine.worker.recovery.trial_play import (
    ANYTHING,
    Branches,
    OriginalPlay,
    TrialPlayer,
    Values,
)

InFork = Callable[[Callable[[], Any]], Any]
"""Gives the result of some work that it does in a throwaway fork, or raises `ForkFailed`."""
_CONTROLS = 3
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


class ForkFailed(Exception):
    """`crashed` is False if a fork would not be whole or harmless, or if it got stuck."""

    def __init__(self, crashed: bool) -> None:
        self.crashed = crashed


class _Attempt(NamedTuple):
    """One way of restoring the snapshot."""

    record: EnvRecord
    difference: str
    doubts: frozenset[str] = frozenset()
    """The keys that are seen not to come back."""
    moved_variables: frozenset[str] = frozenset()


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
            self._original: OriginalPlay = self._in_fork(self._player.play_original)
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
        differences = [attempt.difference for attempt in attempts if attempt.difference]
        for attempt in exact:
            is_replayed = attempt.record.is_replayed_snapshot
            seen = {key: self._unsettle(attempt, key) for key in attempt.doubts}
            differences += filter(None, seen.values())
            # Play says nothing of a key that it has left alone. A replay checks those itself.
            harmless = attempt.doubts & (original.moved | self._of_sets(attempt))
            if not any(seen.values()) and (is_replayed or harmless == attempt.doubts):
                harmless |= original.opaque | (original.remade if is_replayed else frozenset())
                return self._with_variables(attempt, Verdict(is_replayed, harmless=harmless), draws)
        return Verdict(ways[-1].is_replayed_snapshot, refusal=self._refusal(differences, attempts))

    def _with_variables(self, attempt: _Attempt, verdict: Verdict, draws: str) -> Verdict:
        """A variable is harmless if play changes it, and is the same whatever its value."""
        assert attempt.record.state
        moved = self._original.moved_variables | attempt.moved_variables
        harmless, needed = set(), set()
        for key in moved | differing(attempt.record.state.variables, None):
            unsettled = self._attempt(attempt.record, key)
            if not unsettled.difference and key in moved | unsettled.moved_variables:
                harmless.add(key)
            elif key in moved:
                needed.add(key)
        if_shared = draws or about_variables(needed)
        refusal = "" if self._shared.has_one_owner else if_shared
        return verdict._replace(
            refusal=refusal, refusal_if_shared=if_shared, harmless_variables=frozenset(harmless)
        )

    def _attempt(self, record: EnvRecord, unsettled: str = "") -> _Attempt:
        original, player = self._original, self._player
        assert record.verdict
        record.verdict = record.verdict._replace(harmless=original.remade)
        try:
            play = functools.partial(player.play_restored, original, record, unsettled)
            branches: Branches = self._in_fork(play)
        except ForkFailed as failure:
            if not failure.crashed:
                raise
            return _Attempt(record, "the env crashed after the restore")
        difference = branches.lost or self._difference(branches, record)
        moved = branches.moved_variables
        if player.renders and not difference:
            difference, in_drawing = self._compare_pictures(record, unsettled)
            moved |= in_drawing
        doubts = branches.doubted - original.opaque
        if record.is_replayed_snapshot:
            return _Attempt(record, difference, doubts - original.remade, moved)
        return _Attempt(record, difference, doubts | (original.moved - original.opaque), moved)

    def _unsettle(self, attempt: _Attempt, key: str) -> str:
        """What differs if this key is far from what it was. A copy needs what a reset remakes."""
        if key in self._original.remade:
            return about_unstored([key])
        return self._attempt(attempt.record, key).difference

    def _of_sets(self, attempt: _Attempt) -> frozenset[str]:
        """The other env has had these in an order of its own, so that play has tried them."""
        assert attempt.record.state
        return frozenset(attempt.record.state.set_orders) - set(attempt.record.state.unstored)

    def _compare_pictures(self, record: EnvRecord, unsettled: str) -> tuple[str, frozenset[str]]:
        player, in_fork = self._player, self._in_fork
        try:
            are_equal, moved = in_fork(lambda: player.compare_pictures(record, unsettled))
        except ForkFailed:
            are_equal, moved = False, frozenset()
        if are_equal or not self._draws_only_its_state:
            return "", moved
        return "render() gave another picture after the restore", moved

    @functools.cached_property
    def _draws_only_its_state(self) -> bool:
        """False if it cannot draw here, or if a picture depends on those that were drawn before."""
        draw = functools.partial(self._player.last_picture, self._original)
        try:
            return bool(self._in_fork(lambda: draw(True)) == self._in_fork(lambda: draw(False)))
        except ForkFailed:
            return False

    def _difference(self, branches: Branches, record: EnvRecord) -> str:
        has_new_objects = record.is_replayed_snapshot and self._original.remade
        if self._noise is None and any(self._differences(branches)):
            self._learn_noise()
        for step, name, ours, theirs in self._differences(branches):
            if has_new_objects and name.startswith(("the reward", "info", "final_info")):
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
        """In the order of the steps."""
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
            control = self._in_fork(lambda: self._player.play_again(original))
            for step, name, *_ in [*self._differences(control)]:
                if not name.startswith(_RESULTS):
                    self._noise.add(name)
                elif starts := [start for start in original.episode_starts if start <= step]:
                    self._horizon = min(self._horizon, starts[-1])
                else:
                    self._never_repeats = True

    def _refusal(self, differences: list[str], attempts: list[_Attempt]) -> str:
        original = self._original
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
