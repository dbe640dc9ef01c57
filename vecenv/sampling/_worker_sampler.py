"""The WorkerSampler: the policy plays inside the workers, and only whole rollouts come back."""

import logging
import secrets
from collections.abc import Mapping
from typing import Any

from gymnasium.error import NoAsyncCallError
from gymnasium.vector import VectorEnv

from vecenv._core.checks import check_seed, whole_number
from vecenv._core.errors import reraise_interrupt
from vecenv._engine.pool.pool import Pool
from vecenv._engine.pool.rollouts import PickledPolicy
from vecenv._engine.pool.state import ROLLOUT
from vecenv._engine.worker.policy import pack
from vecenv._rollouts.buffer import RolloutOrder
from vecenv._rollouts.policy import (
    Actor,
    Policy,
    loaded_policy_state,
    saved_policy_state,
    weight_setter,
)
from vecenv._rollouts.rollout import Rollout, last_state
from vecenv._vector.adapter import pool_of
from vecenv.sampling._common import Cursor, SamplerTimes, autoreset_mode_of, checked_batch

logger = logging.getLogger("vecenv")


class WorkerSampler:
    """Collects rollouts with a copy of the policy in each worker, so that you can learn meanwhile.

    Args:
        envs: A `VecEnv` or `RayVecEnv`, with no vector wrapper around it.
        policy: As for `Sampler`. It is pickled now, and takes new weights through its
            `set_weights` or `load_state_dict` method.
        seed: Seeds the first reset, and the generators of each worker's policy: the global ones
            and those that it holds.
    """

    def __init__(self, envs: VectorEnv, policy: Policy, *, seed: int | None = None) -> None:
        self._pool = _pool_of_bare(envs)
        self.envs = envs
        self.times = SamplerTimes()
        self._memory = Actor(policy, envs.single_action_space, range(envs.num_envs)).memory
        self._policy, self._pickled = policy, PickledPolicy(_pickled(policy, "policy"), None, 0)
        seed = check_seed(seed)
        self._entropy = secrets.randbits(52) if seed is None else seed
        self._rollouts = 0
        self._state: Any = None
        self._cursor = Cursor(envs, seed)
        self._restored: list[int] = []
        self._changed_attributes: set[str] = set()
        """The policy's own memory, which only the workers have."""

    @property
    def version(self) -> int:
        """How often `set_weights` has been called."""
        return self._pickled.version

    def set_weights(self, weights: Any) -> int:
        """Play these weights in every rollout that is asked for from now on. Return their version.

        They are copied now, so the learner may go on changing them.
        """
        self._pool.state.check_open("set_weights")
        weight_setter(self._policy)
        if check := getattr(self._policy, "_check_weights", None):
            check(weights)
        self._pickled = PickledPolicy(
            self._pickled.policy, _pickled(weights, "weights"), self.version + 1
        )
        return self.version

    def steps(self, steps: int) -> Rollout:
        """Step every env `steps` times, going on from where the last rollout stopped.

        The envs are reset on the first call, after an error, and after `evaluate` or another
        sampler has used them.
        """
        self._start(steps, gives_way=False)
        return self.steps_wait()

    def steps_async(self, steps: int) -> None:
        """Start `steps`, and return at once. Until `steps_wait`, the workers leave you a core."""
        self._start(steps, gives_way=True)

    def steps_wait(self, timeout: float | None = None) -> Rollout:
        """Wait for `steps_async`, and return the `Rollout`.

        Raises:
            multiprocessing.TimeoutError: `timeout` seconds have passed. Call it again to go on
                waiting.
            Exception: Whatever the policy raised in a worker. The envs need no reset.
        """
        state = self._pool.state
        if state.phase is ROLLOUT and not self._cursor.is_current:
            raise NoAsyncCallError("The pending rollout is another sampler's.", ROLLOUT.value)
        was_pending = state.phase is ROLLOUT
        try:
            played = self._pool.steps_wait(timeout)
        except BaseException:
            if was_pending and state.phase is not ROLLOUT:
                self._cursor.give_up()
            raise
        self._cursor.watcher.mark_seen()
        self._state = last_state(played.rollout)
        self._changed_attributes |= played.changed_attributes
        self._rollouts += 1
        self.times.policy += played.times.policy
        self.times.env += played.times.env
        self.times.total += played.times.total
        return self._cursor.turns.follow(played.rollout)

    def state_dict(self) -> dict[str, Any]:
        """What `resume` needs besides the envs' checkpoint and the weights, as JSON values."""
        self._pool.state.check_idle("take a state_dict")
        if not self._cursor.is_current:
            raise RuntimeError("The sampler has no state to save. Call steps() first.")
        self._follow_moves()
        changed = sorted(self._changed_attributes)
        return {
            "entropy": self._entropy,
            "rollouts": self._rollouts,
            "version": self.version,
            **({"changed_attributes": changed} if changed else {}),
            **saved_policy_state(self._state),
            **self._cursor.turns.state_dict(),
        }

    def resume(self, observations: Any, state: Mapping[str, Any] | None = None) -> None:
        """Make `steps` go on without a reset. It takes the same arguments as `Sampler.resume`.

        The weights are no part of the state, so set them afterwards.
        """
        checked_batch(self.envs, observations)
        if state and not state.keys() >= {"entropy", "rollouts", "version"}:
            raise ValueError(f"A WorkerSampler's state_dict has other keys than {list(state)}.")
        self._state = loaded_policy_state(self._memory, state)
        if state:
            self._entropy, self._rollouts = state["entropy"], state["rollouts"]
            self._pickled = self._pickled._replace(version=state["version"])
            self._changed_attributes = set(state.get("changed_attributes", ()))
            self._pool.rollouts.reload_policy()
            if self._changed_attributes:
                logger.warning(
                    "This resume may not be exact: the policy has lost what it kept in %s. Keep "
                    "memory in a recurrent state, which a state_dict holds.",
                    ", ".join(sorted(self._changed_attributes)),
                )
        self._restored = [] if state else [*range(self.envs.num_envs)]
        self._cursor.place(state)

    def _follow_moves(self) -> None:
        """The workers go on from where the user has left the envs. The policy begins anew."""
        if env_ids := self._cursor.catch_up():
            self._state = self._memory and self._memory.restarted(self._state, env_ids)
            self._restored += env_ids

    def _start(self, steps: int, gives_way: bool) -> None:
        whole_number("steps", steps, 1)
        if self._pool.state.failed or not self._cursor.is_current:
            self.resume(self.envs.reset(seed=self._cursor.reset_seed)[0])
        self._pool.state.check_idle("steps_async")  # A pending rollout is no move of the user's.
        self._follow_moves()
        entropy = self._entropy, self._rollouts
        order = RolloutOrder(int(steps), entropy, self._state, (self._entropy, self.version, -1))
        order = order._replace(
            restored=tuple(self._restored), keeps_memory=bool(self._changed_attributes)
        )
        self._pool.steps_async(self._pickled, order, gives_way)
        self._restored = []


def _pool_of_bare(envs: VectorEnv) -> Pool:
    autoreset_mode_of(envs)
    if pool := pool_of(envs):
        return pool
    if pool_of(envs.unwrapped):
        raise TypeError(
            f"The workers would play past the vector wrapper {type(envs).__name__}. Pass the bare "
            "envs, with any wrappers around each env, or use Sampler."
        )
    raise TypeError(
        f"A {type(envs.unwrapped).__name__} has none of vecenv's workers. Pass a vecenv.VecEnv or "
        "a RayVecEnv, or use Sampler."
    )


def _pickled(value: Any, name: str) -> bytes:
    try:
        return pack(value)
    except Exception as error:
        reraise_interrupt(error)
        raise TypeError(
            f"The {name} cannot be pickled ({error}), so no worker can get a copy. Keep locks, "
            "files and the envs out of it, or use Sampler."
        ) from error
