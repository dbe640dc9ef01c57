"""The Sampler: runs a policy on a vector env, and keeps its place between calls."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from vecenv._base.checks import check_count, check_seed
from vecenv._base.errors import LogWriteError
from vecenv._data.trees import copy_columns, put, take
from vecenv._engine.pool.recovery import Snapshot
from vecenv._rollouts.buffer import Position
from vecenv._rollouts.policy import ActionNoise, Actor, Policy
from vecenv._rollouts.recurrent import loaded_policy_state, saved_policy_state
from vecenv._rollouts.rollout import Rollout
from vecenv._rollouts.turns import TurnFollower
from vecenv._vector.adapter import pool_of
from vecenv._vector.watcher import EnvWatcher
from vecenv.sampling._episode import Episode
from vecenv.sampling._episodes import EpisodeCollector, checked_starts
from vecenv.sampling._options import ResetOptions
from vecenv.sampling._player import Player, episode_seed
from vecenv.sampling._progress import progress_bar
from vecenv.sampling._steps import RolloutCollector
from vecenv.sampling._times import SamplerTimes
from vecenv.sampling._vector_envs import (
    autoreset_mode_of,
    checked_batch,
    claim,
    holds,
    steps_subsets,
)


class Sampler:
    """Collects rollouts or whole episodes from any Gymnasium vector env, in any autoreset mode.

    Args:
        envs: The vector env. If you reset or step it yourself, call `resume` afterwards. Only
            vecenv's own envs, with no vector wrapper, are followed without that.
        policy: A function from a batch of observations to actions or a `PolicyOutput`, or a
            recurrent one with `initial_state(rows)`, or an object with
            `act(observations, env_ids, episode_starts)`.
        seed: Seeds the first reset, each of `episodes`, and the action noise.
        overlap: In `steps`, run the policy on half of the envs while the other half steps.
        action_noise: The standard deviation of Gaussian noise on Box actions, or a function
            `(actions, rng)` that returns noisy ones. The noisy actions are the ones recorded.
        progress: Show a progress bar.
    """

    def __init__(
        self,
        envs: VectorEnv,
        policy: Policy,
        *,
        seed: int | None = None,
        overlap: bool = False,
        action_noise: ActionNoise | None = None,
        progress: bool = False,
    ) -> None:
        autoreset_mode_of(envs)
        if overlap and not steps_subsets(envs):
            raise ValueError(
                f"overlap=True steps through send and recv, which {type(envs).__name__} lacks or "
                "would not see. Pass a bare vecenv.VecEnv, with any wrappers around each env."
            )
        if overlap and envs.num_envs < 2:
            raise ValueError("overlap=True splits the envs in two. Use 2 or more envs.")
        self.envs = envs
        self.times = SamplerTimes()
        self._seed = check_seed(seed)
        self._overlap = overlap
        self._progress = progress
        # Spawned, since env 0's generator starts from this very seed.
        self._rng = np.random.default_rng(self._seed).spawn(1)[0]
        self._actor = Actor(
            policy, envs.single_action_space, range(envs.num_envs), action_noise, self._rng
        )
        self._position: Position | None = None
        self._turns, self._watcher = TurnFollower(envs), EnvWatcher(envs)
        self._claim = object()
        self._reset_seed = self._seed
        self._episodes_begun = 0

    def steps(self, steps: int) -> Rollout:
        """Step every env `steps` times, going on from where the last call stopped.

        The envs are reset on the first call, after an error, and after `episodes`, `evaluate` or
        another sampler has used them. A failed write to `log_dir` costs only this call's steps.
        """
        check_count("steps", steps)
        with self._working(steps * self.envs.num_envs, "step") as bar:
            position, self._position = self._current_position() or self._reset(), None
            collector = RolloutCollector(self.envs, self._actor, self.times, position, steps)
            try:
                (collector.run_overlapped if self._overlap else collector.run_in_lock_step)(bar)
            except LogWriteError:
                self._position, self._turns = collector.position(), TurnFollower(self.envs)
                raise
            finally:
                self._watcher.mark_seen()
            self._position = collector.position()
            return self._turns.follow(collector.buffer.rollout())

    def episodes(
        self,
        n: int | None = None,
        *,
        min_steps: int | None = None,
        starts: Snapshot | Sequence[Snapshot] | None = None,
        max_steps: int | None = None,
        options: ResetOptions = None,
        frames: bool = False,
        attributes: Sequence[str] = (),
        flatten: bool = False,
    ) -> list[Episode]:
        """Play whole episodes, and return them in the order in which they began.

        Every episode that begins is played to its end, so short ones are not favoured.

        Args:
            n: How many episodes.
            min_steps: In place of `n`, begin episodes until this many steps have been taken.
            starts: In place of `n`, play one episode from each of these snapshots, in this order.
            max_steps: Truncate each episode after this many steps.
            options: For each reset: one dict, or a list with one for each env.
            frames: Record what `render` returns.
            attributes: Env attributes to record before each action.
            flatten: Record observations and actions as vectors, as `gymnasium.spaces.flatten` does.
        """
        if starts is not None:
            if not (n is None and min_steps is None and options is None):
                raise ValueError(
                    "starts says how many episodes there are and how each begins. Leave out n, "
                    "min_steps and options."
                )
            n = len(starts := checked_starts(self.envs, starts))
        if (n is None) == (min_steps is None):
            raise ValueError("Give either a number of episodes or min_steps, and not both.")
        check_count(*(("min_steps", min_steps) if n is None else ("n", n)))
        player = Player(self.envs, self._actor, self.times, max_steps, options)
        collector = EpisodeCollector(self.envs, player, frames, attributes, flatten, starts)
        with self._working(n or min_steps, "episode" if n else "step") as bar:
            return collector.run(n, min_steps, self._next_episode_seed, bar)

    def state_dict(self) -> dict[str, Any]:
        """What `resume` needs besides the envs' own checkpoint, as plain JSON values."""
        position = self._current_position()
        if position is None:
            raise RuntimeError("The sampler has no place to save. Call steps() first.")
        return {
            "episode_starts": position.episode_starts.tolist(),
            "filler_next": position.filler_next.tolist(),
            "episodes_begun": self._episodes_begun,
            "rng": self._rng.bit_generator.state,
            **saved_policy_state(position.state),
            **self._turns.state_dict(),
        }

    def resume(self, observations: Any, state: Mapping[str, Any] | None = None) -> None:
        """Make `steps` go on from `observations` without a reset.

        Pass those of `envs.load_state` with the `state_dict` saved beside that checkpoint, or
        those of your own `envs.reset` or `envs.restore` with no state.
        """
        count = self.envs.num_envs
        starts = np.array(state["episode_starts"] if state else [True] * count, bool)
        filler = np.array(state["filler_next"] if state else self._fillers_next(), bool)
        if len(starts) != count:
            raise ValueError(
                f"This state was saved with {len(starts)} envs, and there are {count}. "
                "Resume with as many envs as were saved."
            )
        kept = copy_columns(checked_batch(self.envs, observations))
        policy_state = loaded_policy_state(self._actor.memory, state)
        if state:
            self._rng.bit_generator.state = state["rng"]
            self._episodes_begun = state["episodes_begun"]
        self._position = Position(kept, starts, filler, policy_state)
        self._turns = TurnFollower(self.envs, state)
        self._watcher.mark_seen()
        self._claim = claim(self.envs)
        self._reset_seed = None

    def _current_position(self) -> Position | None:
        if not (self._position and holds(self.envs, self._claim)):
            return None
        if moved := self._watcher.moved():
            self._follow(self._position, moved)
        return self._position

    def _follow(self, position: Position, env_ids: list[int]) -> None:
        """Go on from where the user has left these envs. The policy begins anew in them."""
        if not (pool := pool_of(self.envs)):
            self._position = None
            raise RuntimeError(
                "These envs were reset, stepped or restored since the sampler's last call, and it "
                f"cannot know what the vector wrapper {type(self.envs).__name__} shows of them "
                "now. Call sampler.resume(observations) after each such call of your own."
            )
        actual = pool.position()
        put(position.observations, env_ids, take(actual.observations, env_ids))
        position.episode_starts[env_ids] = actual.episode_starts[env_ids]
        position.filler_next[env_ids] = actual.filler_next[env_ids]
        if self._actor.memory:
            position.state = self._actor.memory.restarted(position.state, env_ids)
        self._actor.restored += env_ids
        self._turns.forget(env_ids)
        self._watcher.mark_seen()

    def _fillers_next(self) -> Any:
        if absent_rows := getattr(self.envs.unwrapped, "_absent_rows", None):
            return absent_rows()
        pool = self._watcher.pool
        return pool.position().filler_next if pool else [False] * self.envs.num_envs

    def _reset(self) -> Position:
        began = perf_counter()
        observations, _ = self.envs.reset(seed=self._reset_seed)
        self.times.env += perf_counter() - began
        self.resume(observations)
        assert self._position is not None
        return self._position

    def _next_episode_seed(self) -> int | None:
        self._episodes_begun += 1
        return episode_seed(self._seed, self._episodes_begun - 1)

    @contextmanager
    def _working(self, total: int | None, unit: str) -> Iterator[Any]:
        began = perf_counter()
        try:
            with progress_bar(self._progress, total, unit) as bar:
                yield bar
        finally:
            self.times.total += perf_counter() - began
