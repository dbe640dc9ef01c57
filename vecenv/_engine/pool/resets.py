"""Working out each env's seed and options for an explicit reset."""

import copy
import numbers
import secrets
from typing import Any

from vecenv._data.records import EnvRecord, EnvReset
from vecenv._engine.pool.settings import Settings


def plan_resets(
    records: list[EnvRecord], settings: Settings, seed: Any, options: dict[int, Any], as_task: bool
) -> dict[int, EnvReset]:
    """The reset of each env in `options`."""
    per_episode = settings.seeding == "episode"
    shared = _checked(seed) if seed is None or isinstance(seed, numbers.Number) else None
    listed = [None] * len(records)
    if seed is not None and shared is None:
        listed = _checked_list(seed, len(records))
    resets = {}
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
        resets[env_id] = EnvReset(env_id, own_seed, root, copy.deepcopy(own_options))
    return resets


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
