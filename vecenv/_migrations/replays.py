"""Episodes of checkpoints up to version 3, whose last observation today's envs may not give.

Such a file may have pooled masks, or blank ones that allow nothing. An env's hook
`_as_in_old_checkpoints` knows of its own differences, such as a frame stack with skipped frames.
"""

from collections.abc import Callable
from typing import Any

from vecenv._base.masks import is_mask_leaf
from vecenv._data.records import ReplayMigration
from vecenv._data.trees import Leaf, Tree


def replay_migration(version: int) -> ReplayMigration | None:
    return _replay_as_saved if version <= 3 else None


def _replay_as_saved(env: Any, observations: Tree, replay: Callable[..., Any]) -> Any:
    """The old way shows that the episode is the saved one. The env is left as today's leaves it."""
    if any(map(_is_mask, observations.leaves)) and (info := replay(skips=_is_mask)) is not None:
        return info
    if not hasattr(env, "_as_in_old_checkpoints"):
        return None

    def replay_the_old_way() -> Any:
        with env._as_in_old_checkpoints():
            return replay(skips=_is_mask)

    if replay_the_old_way() is None:
        return None
    info = replay(skips=lambda leaf: True)
    return replay_the_old_way() if info is None else info  # Today the episode may end otherwise.


def _is_mask(leaf: Leaf) -> bool:
    return is_mask_leaf(leaf.path)
