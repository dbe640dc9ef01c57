"""What a replay could not bring back, as far as can be told, and what the user can do about it."""

from collections.abc import Collection

from vecenv._core.records import Candidate, EnvRecord, EnvState
from vecenv._engine.worker.env import ManagedEnv
from vecenv._recovery.state.foreign import UNREADABLE, is_large
from vecenv._recovery.state.tracker import Differences, StateTracker
from vecenv._recovery.worker.shared import SharedState

KEPT_WORLD = (
    "its Box2D world remembers earlier episodes, and cannot be stored. Give the env a new b2World "
    "before each reset"
)
_STATE_DICT = "give the env state_dict() and load_state_dict(state)"
UNSEEN_STATE = (
    "it depends on something that is no attribute, such as a simulator's memory, a function's "
    f"own cache or default, another package's variable, or the clock. To store that, {_STATE_DICT}"
)
_MOST_NAMED = 8
HASH_SEED = hash("vecenv")
"""Equal in processes that hash text alike."""


class Findings:
    """The keys in which a replayed env differs from its original. Each text is about one env."""

    def __init__(self, record: EnvRecord) -> None:
        assert record.history
        self._record, self._history = record, record.history
        self.made = Differences([], [])
        self.variables: set[str] = set()
        """Those of modules and classes that are no plain data, and have changed."""
        self._unstored: set[str] = set()
        self._reordered: set[str] = set()

    def compare_after_reset(self, ours: EnvState, was_used: bool) -> None:
        point = self._history.restore_point
        suspects = {*point.at_risk(), *(ours.unstored if was_used else ())}
        self._unstored = _differing(suspects, ours, point.after_reset)
        self._reordered = _reordered(ours, point.after_reset)

    def compare_at_the_end(self, ours: EnvState) -> None:
        """Compare the replayed state with a checkpoint's latest.

        A checkpoint repeats no calls, so only that state matters.
        """
        latest = self._record.latest
        assert latest
        self._unstored |= _differing(_changed_unseen(self._record), ours, latest)
        self._reordered = _reordered(ours, latest)

    def drop_doubts(self, keys: set[str]) -> None:
        """Drop the doubts about these attributes, which have been copied since."""
        self._unstored -= keys

    def doubted(self) -> frozenset[str]:
        return frozenset(self._unstored | self._reordered)

    def doubt(self) -> str | None:
        """Why an env that has arrived may yet go on differently."""
        verdict = self._record.verdict
        harmless = verdict.harmless | verdict.harmless_variables if verdict else frozenset()
        doubts = [
            _about_the_factory(self.made),
            about_sets(self._reordered - harmless),
            about_unstored((self._unstored | self.variables) - harmless),
        ]
        return ". Also, ".join(filter(None, doubts)) or None

    def cause(self, about_shared_state: str) -> str:
        """Why an env has not arrived, with the likeliest cause first."""
        record = self._record
        if made := _about_the_factory(self.made):
            return made
        if self._history.called and record.latest and not record.verdict:
            return (
                "a `call` may have changed it, and checkpoints repeat no calls. Use `set_attr`, or "
                f"save once the episode has ended, or {_STATE_DICT}"
            )
        if doubt := about_shared_state or self.doubt():
            return doubt
        seeding = '; for a generator, seeding="episode" helps' if record.root_seed is None else ""
        if self._history.restore_point.state is None:
            return (
                "it was made differently, or carries state between episodes, which a checkpoint "
                f"of version 1 does not hold{seeding}"
            )
        options = "it has other options than the saved env, or " if record.latest else ""
        return f"{options}{UNSEEN_STATE}{seeding}"


def obstacle_to(candidate: Candidate, env: ManagedEnv, tracker: StateTracker) -> str:
    """What can be told of a snapshot's restore before it has changed anything."""
    verdict, layers = candidate.verdict, tuple(tracker.layers.by_name)
    if why := _about_the_factory(
        _made_differently(candidate.digests, tracker, verdict.is_replayed)
    ):
        return why
    if layers != candidate.layers:
        return (
            f"its layers are {', '.join(layers)}, and the snapshot's {', '.join(candidate.layers)}"
        )
    if candidate.is_reseeded and env.hooks.refuses_reseeding:
        return "its engine fixes an episode's random numbers when that begins. Leave out seed"
    if candidate.hash_seed not in (None, HASH_SEED):
        return (
            "it holds a set of strings, and the snapshot is from a process that orders those "
            "otherwise. Make both vector envs with the same context, or set PYTHONHASHSEED=0"
        )
    if tracker.first_reset and tracker.keeps_its_world():
        return KEPT_WORLD
    if not verdict.is_replayed:
        if tracker.structures() != candidate.structures:
            return "its simulator has another structure, or other textures or meshes"
        return about_unstored(set(tracker.attributes.changed_unseen()) - verdict.harmless)
    if lasting := [name for name in candidate.set_since if not tracker.stores(name)]:
        return (
            f"set_attr has changed its {_some(lasting)}, which cannot be taken back. Set that "
            "before you take the snapshot too"
        )
    return ""


def is_made_alike(state: EnvState, tracker: StateTracker) -> bool:
    """Whether the tracker's env is made as the one that a snapshot's state is of."""
    has_its_layers = state.layers == tuple(tracker.layers.by_name)
    return has_its_layers and not any(_made_differently(state.digests, tracker, True))


def _made_differently(
    digests: dict[str, int], tracker: StateTracker, is_replayed: bool
) -> Differences:
    made = tracker.made_differently(digests, before_a_replay=is_replayed)
    # That seed is only a label, which a factory's own reset may have left.
    return made._replace(in_value=[key for key in made.in_value if "_np_random_seed" not in key])


def shared_generators(shared: SharedState, drawn_variables: Collection[str] = ()) -> str:
    names = _some({*shared.variables.drawn, *drawn_variables})
    return (
        f"the envs of its worker draw from {names or 'np.random, random or torch'}, which they "
        f"share{'' if shared.own_process else ' with your own code'}. Draw from self.np_random "
        "instead, or give each env a worker of its own"
    )


def about_variables(keys: Collection[str]) -> str:
    if not keys:
        return ""
    return (
        f"{_some(keys)} has changed, and belongs to a module or class, which the envs of a process "
        "share. Keep it in an attribute of the env, or give each env a worker of its own"
    )


def about_the_outside(reason: str) -> str:
    return f"no action is played twice, as {reason}"


def about_sets(keys: Collection[str]) -> str:
    if not keys:
        return ""
    return (
        f"the set in {_some(keys)} has its items in another order, which cannot be restored. If "
        "the env iterates over it, sort it first, or keep the items in a dict"
    )


def foreseen_doubt(record: EnvRecord) -> str:
    """What can be told of a checkpoint's record without replaying it."""
    history = record.history
    assert history
    variables = record.latest and record.latest.variables
    # One that is new is likely loaded at the first reset, and so comes back.
    moved = variables.unstored.keys() - {*variables.left, *variables.caches} if variables else ()
    return about_unstored({*history.restore_point.at_risk(), *_changed_unseen(record), *moved})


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


def about_unstored(keys: Collection[str]) -> str:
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
