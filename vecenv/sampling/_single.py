"""Playing a single env: one episode with `rollout`, or on across episodes with `EnvLoop`."""

import math
import os
import pickle
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple, Self

import gymnasium
import numpy as np

from vecenv._core.checks import check_seed, whole_number
from vecenv._core.pickling import dumps_with_code
from vecenv._core.trees import Tree, take, to_batch
from vecenv._media.video import VideoEncoder, check_video_path, playback_fps
from vecenv._media.window import Animation
from vecenv._rollouts.policy import Actor, Policy, PolicyOutput
from vecenv.sampling._episode import Episode, EpisodeBuilder
from vecenv.sampling._player import episode_seed

# One episode of one env.


def rollout(
    env: gymnasium.Env,
    policy: Policy,
    *,
    max_steps: int | None = None,
    seed: int | None = None,
    options: Mapping[str, Any] | None = None,
    continue_from: Any = None,
    frames: bool = False,
    video: str | os.PathLike[str] | None = None,
    animate: bool = False,
    speedup: float = 1.0,
) -> Episode:
    """Play `env` until its episode ends, and leave it open.

    Args:
        env: One Gymnasium env.
        policy: The same as for a `Sampler`; it gets batches of one.
        max_steps: Stop after this many steps, and mark the last one truncated.
        seed: For the reset.
        options: For the reset.
        continue_from: Do not reset. Either the `Episode` that `max_steps` cut short, or the
            env's current observation.
        frames: Keep a picture of each observation in `Episode.frames`.
        video: Write those pictures to this `.mp4`, `.webm` or `.gif` file.
        animate: Show them in a window. Q or Esc stops the episode as `max_steps` would.
        speedup: How many times faster than real time the window and the video play.

    Returns:
        The steps that were played, as an `Episode`.
    """
    check_single(env)
    actor = OneEnvActor(policy, env)
    seed = check_seed(seed)
    if max_steps is not None:
        whole_number("max_steps", max_steps, 1)
    if not 0 < speedup < math.inf:
        raise ValueError(f"speedup must be a positive number, not {speedup!r}.")
    if frames or animate or video is not None:
        check_renders(env)
    if continue_from is not None and (seed is not None or options is not None):
        raise ValueError("seed and options are for a reset, which continue_from skips. Drop them.")
    if continue_from is not None and actor.is_recurrent:
        raise ValueError(
            "continue_from would lose a recurrent policy's state. Use an EnvLoop, which keeps it."
        )

    with ExitStack() as stack:
        fps = playback_fps(env.metadata) * speedup
        viewers: list[Callable[[Any], None]] = []
        window = stack.enter_context(closing(Animation("rollout", fps))) if animate else None
        if window is not None:
            viewers.append(window.show)
        if video is not None:
            viewers.append(stack.enter_context(closing(VideoEncoder(video, fps))).write)

        if continue_from is None:
            observation, info = env.reset(
                seed=seed, options=None if options is None else {**options}
            )
        else:
            observation, info = _current_observation(continue_from), {}
        builder = EpisodeBuilder(
            env.observation_space, env.action_space, observation, info, seed=seed
        )
        if frames:
            viewers.append(builder.add_frame)
        _render(env, viewers)

        def step(action: Any, extras: Mapping[str, Any]) -> State:
            observation, reward, terminated, truncated, info = env.step(deepcopy(action))
            _render(env, viewers)
            stopped = len(builder) + 1 == max_steps or (window is not None and window.dismissed)
            truncated = truncated or (stopped and not terminated)
            return State(action, observation, reward, terminated, truncated, info, extras)

        return actor.finish_episode(builder, observation, continue_from is None, step)


def _current_observation(source: Any) -> Any:
    if not isinstance(source, Episode):
        return source
    if source.terminated[-1]:
        raise ValueError("That episode has terminated. Leave out continue_from to begin a new one.")
    return take(source.observations, -1)


def _render(env: gymnasium.Env, viewers: list[Callable[[Any], None]]) -> None:
    if viewers:
        frame: Any = env.render()
        for viewer in viewers:
            viewer(frame)


# Playing a policy on a single env, for `rollout` and `EnvLoop` alike.


class State(NamedTuple):
    """An observation and the step that led to it. After a reset, `action` is None."""

    action: Any
    observation: Any
    reward: Any
    terminated: bool
    truncated: bool
    info: dict[str, Any]
    extras: Mapping[str, Any]


class OneEnvActor:
    """Shows a policy each observation as a batch of one."""

    def __init__(self, policy: Policy, env: gymnasium.Env) -> None:
        self._actor = Actor(policy, env.action_space, range(1))
        self.is_recurrent = self._actor.memory is not None
        self._tree = Tree(env.observation_space)

    def act(self, observation: Any, episode_start: bool) -> PolicyOutput:
        batch = to_batch(self._tree.stack([observation]))
        decision = self._actor.decide(batch, np.zeros(1, int), np.array([episode_start]))
        return take(PolicyOutput(decision.actions, decision.extras), 0)

    def finish_episode(
        self, builder: EpisodeBuilder, observation: Any, start: bool, step: Callable[..., State]
    ) -> Episode:
        """Play on from `observation`. `step` takes an action and its extras."""
        while True:
            state = step(*self.act(observation, start))
            builder.add_step(*state)
            if state.terminated or state.truncated:
                return builder.finish()
            observation, start = state.observation, False


def check_single(env: Any) -> None:
    if not isinstance(env, gymnasium.Env):
        raise TypeError(
            f"Expected one Gymnasium env, such as gymnasium.make(...) returns, not a "
            f"{type(env).__name__}. For a vector env use vecenv.sampling.Sampler."
        )


def check_renders(env: gymnasium.Env) -> None:
    if env.render_mode != "rgb_array":
        raise ValueError(
            f"Pictures are needed, but the env's render_mode is {env.render_mode!r}. "
            "Make it with render_mode='rgb_array'."
        )


# One env, stepped across episodes.


class Transition(NamedTuple):
    state: State
    next_state: State
    done: bool


class EnvLoop:
    """Steps one env, and begins a new episode whenever the last one has ended.

    Args:
        make_env: Builds the env, when it is first needed.
        seed: Episode k's seed depends on `(seed, k)` alone, as in `evaluate`.
        fresh_env: Build an env for every episode. The loop can then be pickled between
            episodes, and the copy continues as the original does.
        device: States hold torch tensors on this device, and policies and `step` take tensors.
        on_video: Called with the path of each finished video.
    """

    _playing: tuple[Policy, OneEnvActor] | None = None

    def __init__(
        self,
        make_env: Callable[[], gymnasium.Env],
        *,
        seed: int | None = None,
        fresh_env: bool = False,
        device: Any = None,
        on_video: Callable[[Path], object] | None = None,
    ) -> None:
        if not callable(make_env):
            raise TypeError(
                f"make_env is a {type(make_env).__name__}. Pass a function that builds the env, "
                "such as lambda: gymnasium.make('CartPole-v1')."
            )
        self.episode_count = 0
        """The episodes that have ended."""
        self._make_env = make_env
        self._seed = check_seed(seed)
        if fresh_env and seed is None:
            # A pickled copy must meet the same episodes.
            self._seed = int(np.random.default_rng().integers(2**63))
        self._fresh_env = fresh_env
        self._device = device
        self._on_video = on_video
        self._queued_videos: deque[Path] = deque()
        self._video: VideoEncoder | None = None
        self._env: gymnasium.Env | None = None
        self._state: State | None = None
        self._mid_episode = False

    @property
    def env(self) -> gymnasium.Env:
        """The env that the next step will use."""
        if self._env is None:
            env = self._make_env()
            check_single(env)
            self._env = env
        return self._env

    @property
    def state(self) -> State:
        """The state that the next step starts from."""
        return self._for_caller(self._current_state())

    def step(self, action: Any) -> Transition:
        """Take one unbatched action. At an episode's end, `next_state` is its true last state.

        Returns:
            The state before the `action`, the state after it, and whether the episode has ended.
        """
        if self._device is not None:
            action = _torch().to_numpy(action)
        if isinstance(action, np.ndarray) and action.shape == ():
            action = action[()]  # Envs look up a Discrete action, and arrays cannot be keys.
        return self._for_caller(self._advance(action, {}))

    def multi_step(self, policy: Policy, steps: int) -> list[Transition]:
        """Take exactly `steps` steps with `policy`, through any number of episodes."""
        whole_number("steps", steps, 1)
        actor = self._actor(policy)
        return [self._for_caller(self._act(actor)) for _ in range(steps)]

    def episode(self, policy: Policy) -> Episode:
        """Play `policy` to the end of the current episode, and return the steps from here on."""
        actor, first = self._actor(policy), self._current_state()
        builder = EpisodeBuilder(
            self.env.observation_space,
            self.env.action_space,
            first.observation,
            None if self._mid_episode else first.info,
            seed=None if self._mid_episode else episode_seed(self._seed, self.episode_count),
        )
        return actor.finish_episode(
            builder,
            first.observation,
            not self._mid_episode,
            lambda *a: self._advance(*a).next_state,
        )

    def record_next_episode(self, path: str | os.PathLike[str]) -> None:
        """Write the next whole episode to `path`. Several requests take one episode each."""
        check_video_path(path)
        check_renders(self.env)
        self._queued_videos.append(Path(path))

    def close(self) -> None:
        """Finish any video as far as it got, and close the env."""
        self._state, self._mid_episode = None, False
        self._release(close_env=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> bytes:
        if not self._fresh_env:
            raise TypeError("An EnvLoop that keeps its env cannot be pickled. Use fresh_env=True.")
        if self._mid_episode:
            raise TypeError(
                "An EnvLoop cannot be pickled in the middle of an episode. "
                "Finish it first, with loop.episode(policy)."
            )
        return dumps_with_code({**vars(self), "_env": None, "_state": None, "_playing": None})

    def __setstate__(self, pickled: bytes) -> None:
        vars(self).update(pickle.loads(pickled))

    def _current_state(self) -> State:
        if self._state is None:
            observation, info = self.env.reset(seed=episode_seed(self._seed, self.episode_count))
            self._state = deepcopy(State(None, observation, 0.0, False, False, info, {}))
        return self._state

    def _actor(self, policy: Policy) -> OneEnvActor:
        """The same actor serves an episode's calls, since it holds a recurrent policy's state."""
        if not (self._playing and self._mid_episode and self._playing[0] == policy):
            played = policy if self._device is None else _torch().TorchPolicy(policy, self._device)
            self._playing = policy, OneEnvActor(played, self.env)
        return self._playing[1]

    def _act(self, actor: OneEnvActor) -> Transition:
        observation = self._current_state().observation
        return self._advance(*actor.act(observation, not self._mid_episode))

    def _advance(self, action: Any, extras: Mapping[str, Any]) -> Transition:
        state = self._current_state()
        if self._queued_videos and not self._mid_episode and self._video is None:
            self._video = VideoEncoder(
                self._queued_videos.popleft(), playback_fps(self.env.metadata)
            )
            self._film()
        # Envs may edit their actions and reuse their arrays.
        next_state = deepcopy(State(action, *self.env.step(deepcopy(action)), extras))
        done = bool(next_state.terminated or next_state.truncated)
        self._state, self._mid_episode = None if done else next_state, not done
        self.episode_count += done
        try:
            self._film()
        finally:
            if done:
                self._release(close_env=self._fresh_env)
        return Transition(state, next_state, done)

    def _film(self) -> None:
        video, self._video = self._video, None  # A video that fails is given up.
        if video is not None:
            frame: Any = self.env.render()
            video.write(frame)
            self._video = video

    def _release(self, close_env: bool) -> None:
        video, self._video = self._video, None
        if close_env and self._env is not None:
            env, self._env = self._env, None
            env.close()
        if video is not None:
            video.close()
            if self._on_video is not None:
                self._on_video(video.path)

    def _for_caller(self, value: Any) -> Any:
        return value if self._device is None else _torch().to_torch(value, self._device)


def _torch() -> Any:
    import vecenv.torch

    return vecenv.torch
