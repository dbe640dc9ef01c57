"""Why a replay ended up elsewhere, as far as can be told, and what the user can do about it."""

from vecenv._data.records import EnvRecord

SHARED_GENERATORS = (
    "the envs of its worker draw from np.random or random, which they share. Draw from "
    "self.np_random instead, or give each env a worker of its own"
)
KEPT_WORLD = (
    "its Box2D world remembers earlier episodes, and cannot be stored. Give the env a new b2World "
    "before each reset"
)
_STATE_DICT = "give the env state_dict() and load_state_dict(state)"


def diagnose(record: EnvRecord, made_differently: list[str], drew_from_globals: bool) -> str:
    """A clause about one env, with the likeliest cause first."""
    history = record.history
    assert history
    carried = record.latest or history.restore_point.carried
    if made_differently:
        return (
            f"it was made with another {_some(made_differently)}. Make it as the saved one was "
            "made, and seed whatever its constructor draws"
        )
    if history.called and record.latest:
        return (
            "a `call` may have changed it, and checkpoints repeat no calls. Use `set_attr`, or "
            f"save once the episode has ended, or {_STATE_DICT}"
        )
    if drew_from_globals:
        return SHARED_GENERATORS
    seeding = "" if record.root_seed is not None else '; for a generator, seeding="episode" helps'
    if carried is None:
        return (
            "it was made differently, or carries state between episodes, which a checkpoint of "
            f"version 1 does not hold{seeding}"
        )
    where = f"in {_some(carried.left)}, or elsewhere " if carried.left else ""
    return (
        f"it depends on something {where}that is no plain attribute, such as a simulator's "
        f"memory, a module's variable or the clock. To store that, {_STATE_DICT}{seeding}"
    )


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
