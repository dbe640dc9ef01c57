"""What a replay could not bring back, as far as can be told, and what the user can do about it."""

from collections.abc import Collection

from vecenv._data.records import Candidate, EnvRecord, EnvState
from vecenv._engine.worker.env import ManagedEnv
from vecenv._engine.worker.recovery.state.foreign import UNREADABLE, is_large
from vecenv._engine.worker.recovery.state.tracker import Differences, StateTracker

SHARED_GENERATORS = (
    "the envs of its worker draw from np.random or random, which they share. Draw from "
    "self.np_random instead, or give each env a worker of its own"
)
KEPT_WORLD = (
    "its Box2D world remembers earlier episodes, and cannot be stored. Give the env a new b2World "
    "before each reset"
)
_STATE_DICT = "give the env state_dict() and load_state_dict(state)"
_MOST_NAMED = 8


class Findings:
    """The keys in which a replayed env differs from its original. Each text is about one env."""

    def __init__(self, record: EnvRecord) -> None:
        assert record.history
        self._record, self._history = record, record.history
        self.made = Differences([], [])
        self._unstored: set[str] = set()
        self._reordered: set[str] = set()

    def compare_after_reset(self, ours: EnvState, was_used: bool) -> None:
        point = self._history.restore_point
        suspects = {*point.at_risk(), *(ours.unstored if was_used else ())}
        self._unstored = _differing(suspects, ours, point.after_reset)
        self._reordered = _reordered(ours, point.after_reset)

    def compare_at_the_end(self, ours: EnvState) -> None:
        """For a checkpoint, which repeats no calls, and knows the state that matters."""
        latest = self._record.latest
        assert latest
        self._unstored |= _differing(_changed_unseen(self._record), ours, latest)
        self._reordered = _reordered(ours, latest)

    def doubt(self) -> str | None:
        """Why an env that has arrived may yet go on differently."""
        doubts = [
            _about_the_factory(self.made),
            self._about_sets(),
            _about_unstored(self._unstored),
        ]
        return ". Also, ".join(filter(None, doubts)) or None

    def cause(self, drew_from_globals: bool) -> str:
        """Why an env has not arrived, with the likeliest cause first."""
        record = self._record
        if made := _about_the_factory(self.made):
            return made
        if self._history.called and record.latest and not record.hurries:
            return (
                "a `call` may have changed it, and checkpoints repeat no calls. Use `set_attr`, or "
                f"save once the episode has ended, or {_STATE_DICT}"
            )
        if drew_from_globals:
            return SHARED_GENERATORS
        if doubt := self.doubt():
            return doubt
        seeding = '; for a generator, seeding="episode" helps' if record.root_seed is None else ""
        if self._history.restore_point.state is None:
            return (
                "it was made differently, or carries state between episodes, which a checkpoint "
                f"of version 1 does not hold{seeding}"
            )
        return (
            "it depends on something that is no attribute, such as a simulator's memory, a "
            "module's variable, the order of a set of strings, or the clock. Sort such a set. To "
            f"store the others, {_STATE_DICT}{seeding}"
        )

    def _about_sets(self) -> str:
        if not self._reordered:
            return ""
        return (
            f"the set in {_some(self._reordered)} has its items in another order, which cannot be "
            "restored. If the env iterates over it, sort it first, or keep the items in a dict"
        )


def obstacle_to(candidate: Candidate, env: ManagedEnv, tracker: StateTracker) -> str:
    """What can be told of a snapshot's restore before it has changed anything."""
    made = tracker.made_differently(candidate.digests)
    # That seed is only a label, which a factory's own reset may have left.
    made = made._replace(in_value=[key for key in made.in_value if "_np_random_seed" not in key])
    if why := _about_the_factory(made) or tracker.misfit(candidate):
        return why
    if candidate.is_reseeded and hasattr(env.unwrapped, "_has_fixed_luck"):
        return "its engine draws an episode's luck when that begins. Leave out seed"
    if not candidate.is_replayed:
        return _about_unstored(tracker.changed_unseen())
    if lasting := [name for name in candidate.set_since if not tracker.stores(name)]:
        return (
            f"set_attr has changed its {_some(lasting)}, which cannot be taken back. Set that "
            "before you take the snapshot too"
        )
    return KEPT_WORLD if tracker.first_reset and tracker.keeps_its_world() else ""


def foreseen_doubt(record: EnvRecord) -> str:
    """What can be told of a checkpoint's record without replaying it."""
    history = record.history
    assert history
    return _about_unstored({*history.restore_point.at_risk(), *_changed_unseen(record)})


def _changed_unseen(record: EnvRecord) -> list[str]:
    """The keys whose change a checkpoint's restore point may not know of."""
    assert record.history and record.latest
    unstored = record.latest.unstored
    return [key for key in unstored if record.history.called or is_large(unstored[key])]


def _about_the_factory(made: Differences) -> str:
    if made.in_order:
        return (
            f"it was made with the items of {_some(made.in_order)} in another order. The order of "
            "a set differs between processes, so sort any that they come from, and seed whatever "
            "shuffles them"
        )
    if made.in_value:
        return (
            f"it was made with another {_some(made.in_value)}. If that matters, make it as the "
            "first one was made, and seed whatever its constructor draws"
        )
    return ""


def _about_unstored(keys: Collection[str]) -> str:
    if not keys:
        return ""
    return (
        f"changes in {_some(keys)} are not stored, as that is no plain data. If they last from "
        f"one episode to the next, {_STATE_DICT}"
    )


def _differing(keys: Collection[str], ours: EnvState, theirs: EnvState | None) -> set[str]:
    expected = theirs.unstored if theirs else {}
    seen = {key: ours.unstored.get(key) for key in keys}
    return {key for key in keys if seen[key] == UNREADABLE or seen[key] != expected.get(key)}


def _reordered(ours: EnvState, theirs: EnvState | None) -> set[str]:
    expected = theirs.set_orders if theirs else {}
    return {key for key, order in ours.set_orders.items() if expected.get(key, order) != order}


def _some(keys: Collection[str]) -> str:
    more = len(keys) - _MOST_NAMED
    return ", ".join(sorted(keys)[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
