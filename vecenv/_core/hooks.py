"""The private members through which vecenv's own envs do better than a plain Gymnasium env."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any, NamedTuple


class EnvHooks(NamedTuple):
    """Each field is the env's member of that name with an underscore before it, if it has one.

    Three more are read where an env's state is taken: `_not_state` names attributes that are no
    part of it, `_counters` holds what a replay without rendering misses, and `_rewards_changed`
    says that a `call` has changed the rewards in mid-episode.
    """

    # Frame skip
    step_repeated: Callable[[Any, int], Any] | None
    """Holds an action for so many steps, in one call."""
    begin_agent_step: Callable[[bool], None] | None
    """Says that the steps from here on are one to the agent. The argument is `max_pool`."""
    cover_frames: Callable[[int, Any], None] | None
    """Makes sound and text span so many steps. It also gets the outermost observation space."""
    never_pooled: Collection[str]
    """The parts of the observation that `max_pool` leaves alone."""
    skips_for_engine: bool
    """Whether a layer of the env does the vector env's frame skip already."""

    # Resets. Both take the seed of the coming reset.
    prepare_reset: Callable[[int | None], None] | None
    """Does a reset's work while the worker is idle."""
    expect_reset: Callable[[int | None], None] | None
    """Begins that work a whole episode early, where it is a start of engines."""

    # Logs and checks
    log_title: str | None
    """The env's name in monitor files."""
    episode_extras: Callable[[], dict[str, float]] | None
    """More figures of the episode that has just ended, for `log()` and monitor files."""
    observation_columns: Callable[[], tuple[list[str], str]] | None
    """The names of the observed numbers, which a batch must share, and advice if it does not."""

    # Recovery
    restore_point_every_episode: bool
    """Whether a replay must never begin in an earlier episode than the current one."""
    refuses_reseeding: bool
    """Whether the env's random numbers are fixed for the whole episode when that begins."""
    steps_to_render: Callable[[], int] | None
    """How many of a replay's last steps must be rendered. 0 stands for all."""
    without_rendering: Callable[[], AbstractContextManager[None]] | None
    joint_mask: Callable[[], Any] | None
    """The legal actions of all agents, from which a trial samples."""

    @staticmethod
    def of(env: Any) -> "EnvHooks":
        """`env` has its wrappers. A few hooks may be a wrapper's, and the rest are the env's."""

        def of_any_layer(name: str, default: Any = None) -> Any:
            return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else default

        inner = env.unwrapped
        return EnvHooks(
            step_repeated=env._step_repeated if repeats_natively(type(env)) else None,
            begin_agent_step=getattr(inner, "_begin_agent_step", None),
            cover_frames=of_any_layer("_cover_frames"),
            never_pooled=of_any_layer("_never_pooled", ()),
            skips_for_engine=env.has_wrapper_attr("_skips_for_engine"),
            prepare_reset=getattr(inner, "_prepare_reset", None),
            expect_reset=getattr(inner, "_expect_reset", None),
            log_title=getattr(inner, "_log_title", None),
            episode_extras=getattr(inner, "_episode_extras", None),
            observation_columns=of_any_layer("_observation_columns"),
            restore_point_every_episode=hasattr(inner, "_restore_point_every_episode"),
            refuses_reseeding=hasattr(inner, "_refuses_reseeding"),
            steps_to_render=getattr(inner, "_steps_to_render", None),
            without_rendering=getattr(inner, "_without_rendering", None),
            joint_mask=getattr(inner, "_joint_mask", None),
        )


def repeats_natively(kind: type) -> bool:
    """Whether it has `_step_repeated`, and no subclass has a `step` which that would bypass."""
    owners = (base for base in kind.__mro__ if {"step", "_step_repeated"} & vars(base).keys())
    return "_step_repeated" in vars(next(owners, object))


def inner_layers_of(env: Any) -> list[Any]:
    """The envs inside one that is no wrapper, such as the PettingZoo env in a `JointEnv`."""
    return env._inner_layers() if hasattr(type(env), "_inner_layers") else []
