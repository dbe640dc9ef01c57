"""One env in a worker: how its episodes begin, what the parent learns of it, and closing it."""

import copy
import functools
import logging
import sys
import threading
import warnings
import zlib
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space

from vecenv._core.errors import ignoring, refuse_several_agents, reraise_interrupt
from vecenv._core.hooks import EnvHooks, inner_layers_of
from vecenv._core.pickling import dumps
from vecenv._core.records import Description, StepRules
from vecenv._core.trees import as_array
from vecenv._engine.worker.generators import state_of, with_state
from vecenv._engine.worker.skipping import Step, skipping_step

# One env in a worker, and how its episodes begin.


class ManagedEnv:
    def __init__(self, env: Any, env_id: int, row: int, rules: StepRules) -> None:
        if not isinstance(refuse_several_agents(env), gymnasium.Env):
            raise TypeError(
                f"The factory returned a {type(env).__module__}.{type(env).__qualname__}, not a "
                "gymnasium.Env. Return the env from the factory; for an old Gym env, use shimmy."
            )
        self.wrapped: Any = env
        self.unwrapped: Any = env.unwrapped
        self.env_id = env_id
        self.row = row
        self.index = rules.env_index_offset + env_id
        space = env.has_wrapper_attr("reward_space") and env.get_wrapper_attr("reward_space")
        self.reward_space = space if isinstance(space, gymnasium.Space) else None
        self.reward_shape: tuple[int, ...] = getattr(space, "shape", None) or ()
        self.hooks = hooks = EnvHooks.of(env)
        frames = 1 if hooks.skips_for_engine else rules.frame_skip
        self.env_step = skipping_step(env, hooks, frames, rules.max_pool)
        if self.reward_shape:
            self.env_step = _checking_rewards(self.env_step, self.reward_shape)
        self.step = self.env_step
        self.restore_point_every_episode = hooks.restore_point_every_episode

        self.root_seed: int | None = None
        self.stream = self.index
        """What stands for this env in its episodes' seeds. A restore brings its source's."""
        self.next_episode = 0
        self.task: Any = None
        self.observation: Any = None
        self.info: Any = {}
        self.total_reward: Any = 0.0
        self.length = 0
        self.finished = False
        self.flag_restart = False
        self.restore_point_due_at = 0.0
        self.steps_before = 0
        """From the latest restore point to the start of this episode."""

    @property
    def abandoned(self) -> bool:
        """Whether a replay failed, so that the next step only ends the episode."""
        return self.step is not self.env_step

    def next_seed(self) -> int | None:
        if self.root_seed is None:
            return None
        sequence = np.random.SeedSequence([self.root_seed, self.stream, self.next_episode])
        return int(sequence.generate_state(1)[0])

    def reset(self, seed: int | None, options: Any) -> dict[str, Any]:
        """Begin an episode, keep its first observation, and return its info."""
        # Envs written for Stable-Baselines3 may take no `options`.
        keywords = {} if seed is None else {"seed": seed}
        if options is not None:
            keywords["options"] = copy.deepcopy(options)  # The env may edit them.
        result = self.wrapped.reset(**keywords)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise TypeError(
                f"reset() returned a {type(result).__name__}, but must return (observation, info) "
                "with a dict as info. For an old Gym env, use shimmy."
            )
        self.observation, self.info = result
        self.total_reward, self.length, self.finished = 0.0, 0, False
        self.step = self.env_step
        return result[1]

    def leave_stream(self, origin: Any) -> None:
        """A new stream, so that a fatal episode is not played again, and the same in every run."""
        seed = zlib.crc32(repr((origin, self.index)).encode())
        if isinstance(generator := self.unwrapped.np_random, np.random.RandomState):
            generator.seed(seed)
        elif isinstance(generator, np.random.Generator):
            self.set_generator_state(np.random.PCG64(seed).state, -1)

    def truncate_next_step(self) -> None:
        """The next step leaves the env alone, and ends the episode at its last observation."""
        last = self.observation
        reward = np.zeros(self.reward_shape) if self.reward_shape else 0.0
        self.step = lambda action: (last, reward, False, True, {"restarted": True})
        self.restore_point_due_at = 0.0

    def generator_state(self) -> tuple[Any, int | None] | None:
        generator = self.unwrapped.np_random
        if not isinstance(generator, np.random.Generator | np.random.RandomState):
            return None
        # Not the property, which replaces a generator whose seed it does not know.
        return state_of(generator), getattr(self.unwrapped, "_np_random_seed", None)

    def set_generator_state(self, state: Any, seed: int | None) -> None:
        generator = self.unwrapped.np_random
        if (restored := with_state(generator, state)) is not generator:
            self.unwrapped.np_random = restored
        self.unwrapped._np_random_seed = seed


def one_number(reward: Any) -> float:
    """A reward may come in an array, list or tensor of one element."""
    with ignoring(TypeError), ignoring(ValueError):
        if (array := as_array(reward)).dtype.kind in "biuf":
            return float(array.item())
    raise TypeError(
        f"A reward must be one number, unless the env has a `reward_space`, but it is {reward!r}."
    )


def _checking_rewards(step: Step, shape: tuple[int, ...]) -> Step:
    def checked(action: Any) -> tuple[Any, ...]:
        result = step(action)
        if np.shape(result[1]) != shape:
            raise ValueError(
                f"The reward has shape {np.shape(result[1])}, but reward_space has shape {shape}."
            )
        return result

    return checked


def layers_of(env: Any) -> list[Any]:
    """The wrappers from the outermost one in, the env, and the layers that it says it holds."""
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper):
        layers.append(layers[-1].env)
    return layers + inner_layers_of(layers[-1])


# What the parent learns of a worker's envs once they are built.


def describe(envs: list[ManagedEnv], info_keywords: tuple[str, ...]) -> Description:
    first = envs[0]
    spec = first.unwrapped.spec
    title = first.hooks.log_title
    name = spec.id if spec and not title else type(first.unwrapped).__name__
    extras = [env.hooks.episode_extras() for env in envs if env.hooks.episode_extras]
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
        [columns() if (columns := env.hooks.observation_columns) else ([], "") for env in envs],
    )


def _shared_if_equal(spaces: list[Space[Any]]) -> list[Space[Any]]:
    return [spaces[0] if space is spaces[0] or space == spaces[0] else space for space in spaces]


def _pickled_spec(env: ManagedEnv) -> bytes:
    # A wrapper warns if it cannot copy the spec, though the user has not asked for it.
    with ignoring(Exception), warnings.catch_warnings(action="ignore"):
        return dumps(env.wrapped.spec if env.env_id == 0 else None)
    return dumps(None)


# Closing a worker's envs, each once, even if one of them blocks or raises.


def close_one(waiting: dict[int, ManagedEnv], env_id: int) -> None:
    try:
        if env := waiting.pop(env_id, None):
            env.wrapped.close()
    except Exception as error:
        reraise_interrupt(error)
        logging.getLogger("vecenv").warning(
            "Env %d raised an error in close().", env_id, exc_info=True
        )


def close_all(waiting: dict[int, ManagedEnv], patience: float) -> None:
    """Close in this thread, as windows and GL contexts need. If that stalls, others take over.

    Each env leaves `waiting` as its turn comes, so that after an interrupt the rest can follow.
    """
    finished = threading.Event()

    def close_waiting() -> None:
        for env_id in list(waiting):
            close_one(waiting, env_id)

    def relieve() -> None:
        left = len(waiting)
        while not finished.wait(patience) and waiting:
            if len(waiting) >= left - 1:
                helpers.append(threading.Thread(target=close_waiting, daemon=True))
                helpers[-1].start()
            left = len(waiting)

    helpers: list[threading.Thread] = []
    watcher = threading.Thread(target=relieve, daemon=True)
    try:
        watcher.start()
    except RuntimeError:  # The interpreter is shutting down, and starts no more threads.
        close_waiting()
        return
    try:
        close_waiting()
    finally:
        finished.set()
    watcher.join()
    for helper in helpers:
        helper.join()


# Gymnasium's MuJoCo viewers render in whichever GL context is current, and so in another env's.


def separate_gl_contexts() -> None:
    """Make each viewer switch to its own context first. This never imports MuJoCo."""
    rendering: Any = sys.modules.get("gymnasium.envs.mujoco.mujoco_rendering")
    for viewer in (rendering.OffScreenViewer, rendering.WindowViewer) if rendering else ():
        if not hasattr(viewer.render, "_switches_context"):
            viewer.render = _in_own_context(viewer.render)


def _in_own_context(render: Any) -> Any:
    @functools.wraps(render)
    def switch_and_render(viewer: Any, *args: Any, **kwargs: Any) -> Any:
        viewer.make_context_current()
        return render(viewer, *args, **kwargs)

    switch_and_render._switches_context = True  # type: ignore[attr-defined]
    return switch_and_render
