"""Working out each env's seed and options for an explicit reset."""

import copy
import numbers
import secrets
from typing import Any

from vecenv._engine.pool.settings import Settings
from vecenv._engine.protocol.messages import EnvRecord

Order = tuple[int, int | None, int | None, Any]
"""An env, its seed, a new root for its episodes' seeds, and its options."""


def reset_orders(
    records: list[EnvRecord], settings: Settings, seed: Any, options: dict[int, Any], as_task: bool
) -> list[Order]:
    """An order for each env in `options`."""
    per_episode = settings.seeding == "episode"
    shared = _checked(seed) if seed is None or isinstance(seed, numbers.Number) else None
    listed = [None] * len(records)
    if seed is not None and shared is None:
        listed = _checked_list(seed, len(records))
    orders = []
    for env_id, own_options in options.items():
        record, own_seed, root = records[env_id], listed[env_id], None
        if per_episode:
            root = shared if own_seed is None else own_seed
            if root is None and record.root_seed is None:
                root = secrets.randbits(63)
        elif shared is not None:
            own_seed = shared + settings.env_index_offset + env_id
        if not as_task and record.task is not None:
            both = isinstance(record.task, dict) and isinstance(own_options, dict)
            if both or own_options is None:
                own_options = {**record.task, **own_options} if both else record.task
        orders.append((env_id, own_seed, root, copy.deepcopy(own_options)))
    return orders


def _checked_list(seeds: Any, count: int) -> list[Any]:
    if getattr(seeds, "ndim", 1) == 0 or not hasattr(seeds, "__len__"):
        raise TypeError(f"seed must be None, a whole number or a list of them, not {seeds!r}.")
    if len(seeds) != count:
        raise ValueError(f"A list of seeds needs one for each of {count} envs, not {len(seeds)}.")
    return [_checked(seed) for seed in seeds]


def _checked(seed: Any) -> int | None:
    if seed is None:
        return None
    if not isinstance(seed, numbers.Integral):
        raise TypeError(f"A seed must be a whole number or None, not {seed!r}.")
    if int(seed) < 0:
        raise ValueError(f"A seed must be 0 or more, not {seed}.")
    return int(seed)
