"""The Sampler: runs a policy on a vector env, and keeps its place between calls."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from vecenv._core.checks import check_seed, whole_number
from vecenv._core.errors import LogWriteError, ignoring
from vecenv._core.trees import Tree, copy_columns, object_column, put, take, to_batch
from vecenv._recovery.snapshots import Snapshot
from vecenv._rollouts.buffer import ALL, Position, RolloutBuffer, Rows
from vecenv._rollouts.policy import (
    ActionNoise,
    Actor,
    Policy,
    loaded_policy_state,
    saved_policy_state,
)
from vecenv._rollouts.rollout import Rollout
from vecenv._rollouts.turns import TurnFollower
from vecenv._vector.adapter import pool_of
from vecenv.sampling._common import (
    Cursor,
    ResetOptions,
    SamplerTimes,
    autoreset_mode_of,
    checked_batch,
    progress_bar,
    steps_subsets,
    with_mask,
)
from vecenv.sampling._episode import Episode
from vecenv.sampling._player import EpisodeCollector, Player, checked_starts, episode_seed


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
        self._cursor = Cursor(envs, self._seed)
        self._episodes_begun = 0

    def steps(self, steps: int) -> Rollout:
        """Step every env `steps` times, going on from where the last call stopped.

        The envs are reset on the first call, after an error, and after `episodes`, `evaluate` or
        another sampler has used them. A failed write to `log_dir` costs only this call's steps.

        Returns:
            A `Rollout` of shape (steps, envs, ...).

        Raises:
            ValueError: The policy has returned NaN, or a wrong number of rows.
        """
        whole_number("steps", steps, 1)
        with self._working(steps * self.envs.num_envs, "step") as bar:
            position, self._position = self._current_position() or self._reset(), None
            collector = RolloutCollector(self.envs, self._actor, self.times, position, steps)
            try:
                (collector.run_overlapped if self._overlap else collector.run_in_lock_step)(bar)
            except LogWriteError:
                self._position, self._cursor.turns = collector.position(), TurnFollower(self.envs)
                raise
            finally:
                self._cursor.watcher.mark_seen()
            self._position = collector.position()
            return self._cursor.turns.follow(collector.buffer.rollout())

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
        whole_number("min_steps" if n is None else "n", min_steps if n is None else n, 1)
        player = Player(self.envs, self._actor, self.times, max_steps, options)
        collector = EpisodeCollector(self.envs, player, frames, attributes, flatten, starts)
        with self._working(n or min_steps, "episode" if n else "step") as bar:
            return collector.run(n, min_steps, self._next_episode_seed, bar)

    def state_dict(self) -> dict[str, Any]:
        """What `resume` needs besides the envs' own checkpoint, as plain JSON values."""
        position = self._current_position()
        if position is None:
            raise RuntimeError("The sampler has no state to save. Call steps() first.")
        return {
            "episode_starts": position.episode_starts.tolist(),
            "filler_next": position.filler_next.tolist(),
            "episodes_begun": self._episodes_begun,
            "rng": self._rng.bit_generator.state,
            **saved_policy_state(position.state),
            **self._cursor.turns.state_dict(),
        }

    def resume(self, observations: Any, state: Mapping[str, Any] | None = None) -> None:
        """Make `steps` go on from where the envs are, without a reset.

        Args:
            observations: Those that `envs.load_state`, `envs.reset` or `envs.restore` has returned.
            state: After `load_state`, the `state_dict` that was saved beside the checkpoint.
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
        self._cursor.place(state)

    def _current_position(self) -> Position | None:
        if not (self._position and self._cursor.is_current):
            return None
        if moved := self._cursor.catch_up():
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

    def _fillers_next(self) -> Any:
        if absent_rows := getattr(self.envs.unwrapped, "_absent_rows", None):
            return absent_rows()
        pool = self._cursor.watcher.pool
        return pool.position().filler_next if pool else [False] * self.envs.num_envs

    def _reset(self) -> Position:
        began = perf_counter()
        observations, _ = self.envs.reset(seed=self._cursor.reset_seed)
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


# Playing a rollout on a vector env, in lock step or with one half of the envs in flight.

# Workers hold contiguous ranges of envs, so each of these halves keeps every worker busy.
_HALVES = (np.s_[0::2], np.s_[1::2])


class RolloutCollector:
    """Fills one `buffer`, starting from `position`."""

    def __init__(
        self, envs: Any, actor: Actor, times: SamplerTimes, position: Position, steps: int
    ) -> None:
        self._envs = envs
        self._actor = actor
        self._times = times
        mode = autoreset_mode_of(envs)
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._manual_resets = mode is AutoresetMode.DISABLED
        self._env_ids = np.arange(envs.num_envs)
        tree = Tree(envs.single_observation_space)
        if actor.memory:
            actor.memory.columns = position.state
            position = replace(position, state=copy_columns(actor.memory.current()))
        self.buffer = RolloutBuffer(tree, position, steps, mode is AutoresetMode.NEXT_STEP)
        self._steps_taken = np.zeros(envs.num_envs, int)

    def position(self) -> Position:
        """Where the envs stand after the rollout, or after a `LogWriteError`."""
        return self.buffer.position(self._steps_taken)

    def run_in_lock_step(self, bar: Any) -> None:
        observations, t = self.buffer.observations(0, ALL), 0
        try:
            while t < self.buffer.steps:
                actions = self._decide(t, ALL, observations)
                began = perf_counter()
                observations, *outcome = self._envs.step(actions)
                self._times.env += perf_counter() - began
                if self._record(t, ALL, bar, observations, *outcome):
                    observations = self.buffer.observations(t + 1, ALL)
                t += 1
        finally:
            self._steps_taken[:] = t

    def run_overlapped(self, bar: Any) -> None:
        halves = [(t, half) for t in range(self.buffer.steps) for half in _HALVES]
        envs, refusal = self._envs, None
        try:
            # The policy decides for each half while the one before it is in flight.
            for flying, coming in zip([None, *halves], [*halves, None], strict=True):
                if coming:
                    actions = self._decide(*coming, self.buffer.observations(*coming))
                began = perf_counter()
                if flying:
                    *results, env_ids = envs.recv()
                try:
                    if coming:
                        envs.send(actions, self._env_ids[coming[1]])
                except LogWriteError as error:
                    refusal = error
                self._times.env += perf_counter() - began
                if flying:
                    self._record(flying[0], env_ids, bar, *results)
                    self._steps_taken[flying[1]] += 1
                if refusal:
                    raise refusal
        except Exception:
            # Leave nothing in flight. If the engine is what failed, its first error says more.
            with ignoring(Exception):
                envs.recv()
            raise

    def _decide(self, t: int, rows: slice, observations: Any) -> Any:
        began = perf_counter()
        decision = self._actor.decide(
            observations, self._env_ids[rows], self.buffer.boundaries.starts[t, rows]
        )
        self._times.policy += perf_counter() - began
        self.buffer.decisions.write(t, rows, decision)
        return to_batch(decision.actions)

    def _record(self, t: int, rows: Rows, bar: Any, *results: Any) -> bool:
        """Store the five values of a step. True if ended envs were then reset by hand."""
        observations, rewards, terminated, truncated, infos = results
        self.buffer.write_step(t, rows, observations, rewards)
        if bar is not None:
            bar.update(len(rewards))
        if not (np.count_nonzero(terminated) or np.count_nonzero(truncated)):
            return False
        ended = self.buffer.boundaries.write_ends(t, rows, terminated, truncated)
        if self._same_step:
            self.buffer.boundaries.finals[t][rows] = _final_observations(infos)
        if not self._manual_resets:
            return False
        env_ids = self._env_ids[rows][ended.astype(bool)]
        began = perf_counter()
        observations, _ = self._envs.reset(options=with_mask(self._envs, None, env_ids))
        self._times.env += perf_counter() - began
        self.buffer.write_reset(t, env_ids, observations)
        return True


def _final_observations(infos: Any) -> np.ndarray:
    if isinstance(infos, list):
        return object_column([info.get("final_obs") for info in infos])
    if "final_obs" not in infos:
        raise ValueError(
            "An episode ended under same-step autoreset, but the infos hold no 'final_obs'. "
            "Keep that key in your vector wrappers, or correct metadata['autoreset_mode']."
        )
    finals = infos["final_obs"]
    # A batched simulation may give one array of numbers in place of an object for each env.
    return finals if finals.dtype == object else object_column(finals.copy())
