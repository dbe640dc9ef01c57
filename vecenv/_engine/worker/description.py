"""What the parent learns of a worker's envs once they are built."""

import warnings
from typing import Any

from gymnasium import Space

from vecenv._base.errors import ignoring
from vecenv._data.pickling import dumps
from vecenv._data.records import Description
from vecenv._engine.worker.env import ManagedEnv


def describe(envs: list[ManagedEnv], info_keywords: tuple[str, ...]) -> Description:
    first = envs[0]
    spec = first.unwrapped.spec
    title = getattr(first.unwrapped, "_log_title", None)
    name = spec.id if spec and not title else type(first.unwrapped).__name__
    extras = [env.episode_extras() for env in envs if env.episode_extras]
    extra_names = [*dict.fromkeys(name for own in extras for name in own)]
    if taken := sorted(set(extra_names) & set(info_keywords)):
        raise ValueError(f"These envs log {taken} themselves. Take that out of info_keywords.")
    return Description(
        _shared_if_equal([env.wrapped.observation_space for env in envs]),
        _shared_if_equal([env.wrapped.action_space for env in envs]),
        first.reward_space,
        first.reward_shape,
        dict(first.wrapped.metadata),
        first.wrapped.render_mode,
        name,
        title or name,
        [*extra_names, *info_keywords],
        _pickled_spec(first),
        [_columns_of(env.wrapped) for env in envs],
    )


def _columns_of(env: Any) -> tuple[list[str], str]:
    if not env.has_wrapper_attr("_observation_columns"):
        return [], ""
    return env.get_wrapper_attr("_observation_columns")()


def _shared_if_equal(spaces: list[Space[Any]]) -> list[Space[Any]]:
    return [spaces[0] if space is spaces[0] or space == spaces[0] else space for space in spaces]


def _pickled_spec(env: ManagedEnv) -> bytes:
    # A wrapper warns if it cannot copy the spec, though the user has not asked for it.
    with ignoring(Exception), warnings.catch_warnings(action="ignore"):
        return dumps(env.wrapped.spec if env.env_id == 0 else None)
    return dumps(None)
