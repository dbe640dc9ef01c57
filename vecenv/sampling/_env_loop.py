"""One env, stepped across episodes."""

import os
import pickle
from collections import deque
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple, Self

import gymnasium
import numpy as np

from vecenv._base.checks import check_count, check_seed
from vecenv._data.pickling import dumps_with_code
from vecenv._media.encoder import VideoEncoder, check_video_path, playback_fps
from vecenv._rollouts.policy import Policy
from vecenv.sampling._episode import Episode, EpisodeBuilder
from vecenv.sampling._one_env import OneEnvActor, State, check_renders, check_single
from vecenv.sampling._player import episode_seed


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
        """Take one unbatched action. At an episode's end, `next_state` is its true last state."""
        if self._device is not None:
            action = _torch().to_numpy(action)
        if isinstance(action, np.ndarray) and action.shape == ():
            action = action[()]  # Envs look up a Discrete action, and arrays cannot be keys.
        return self._for_caller(self._advance(action, {}))

    def multi_step(self, policy: Policy, steps: int) -> list[Transition]:
        """Take exactly `steps` steps with `policy`, through any number of episodes."""
        check_count("steps", steps)
        actor = self._actor(policy)
        return [self._for_caller(self._act(actor)) for _ in range(steps)]

    def episode(self, policy: Policy) -> Episode:
        """Play to the end of the current episode, and return the steps from here on."""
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
