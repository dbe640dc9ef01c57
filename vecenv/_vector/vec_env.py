"""`vecenv.VecEnv`: Gymnasium's VectorEnv on the pool."""

import functools
import os
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from vecenv._core.errors import ignoring
from vecenv._core.infos import Cells, Infos, Part, batch_infos
from vecenv._core.records import Attribute
from vecenv._core.trees import object_column
from vecenv._engine.pool.settings import Settings
from vecenv._engine.pool.step import Results, Rows
from vecenv._engine.worker import calls
from vecenv._recovery.pool import RecoveringPool
from vecenv._vector.adapter import EnvIds, PoolAdapter, Snapshots, options_by_env
from vecenv._vector.factories import adapt

Seed = int | Sequence[int | None] | None
Options = dict[str, Any] | Sequence[dict[str, Any] | None] | None
ResetResult = tuple[Any, dict[str, Any]]
StepResult = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


class VecEnv(PoolAdapter, VectorEnv[Any, Any, np.ndarray]):
    """Envs in worker processes, with the interface of Gymnasium's `AsyncVectorEnv`.

    For the same seeds and actions, the results equal those of `SyncVectorEnv`. What a call has
    returned never changes afterwards. Use it in a `with` block, or call `close`.

    Args:
        env_fns: One function for each env, which builds it. They run in the workers.
        shared_memory: False sends observations through pipes.
        copy: False returns observations that the next call overwrites.
        context: "fork", "spawn" or "forkserver". By default each worker is a new interpreter.
        daemon: It has no effect.
        worker: It must be None.
        observation_mode: "same", "different" if the envs' bounds differ, or a pair of the batched
            and the single observation space.
        autoreset_mode: "NextStep", "SameStep" or "Disabled". A loop that stores every step as a
            transition needs "SameStep".
        max_concurrency: The most envs that step or reset at once.
        num_workers: By default one for each core. 0 runs the envs in your own process.
        frame_skip: Repeat each action so many times, and sum the rewards.
        max_pool: Observe the maximum of the last two skipped frames.
        seeding: "gymnasium" seeds only the first episode. "episode" seeds every one.
        env_index_offset: Added to each env's number in seeds and log names, for several ranks.
        log_dir: A folder for one monitor file for each env.
        pin_workers: Pin each worker to a core. By default, if there is one worker for each core.
        worker_timeout: Seconds that one env's step, reset or call may take.
        max_restarts: How many crashes, hangs and exceptions to heal. Above 0 it implies `journal`.
        journal: Keep what checkpoints and snapshots need.
        info_keywords: Entries of each episode's last info to log.
        threads: How many of a worker's envs run at once, for envs that wait.
        replay: Whether recovery may play actions again. "auto" allows that only for envs that stay
            inside their process.

    Raises:
        ValueError: An argument is out of range, or the envs' spaces differ.
        TypeError: A factory cannot be pickled, or does not return a Gymnasium env.

    >>> import gymnasium
    >>> with VecEnv([lambda: gymnasium.make("CartPole-v1")] * 3) as envs:
    ...     observations, infos = envs.reset(seed=0)
    ...     observations, rewards, terminated, truncated, infos = envs.step([0, 1, 0])
    >>> rewards
    array([1., 1., 1.])
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: str | tuple[Space[Any], Space[Any]] = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        *,
        num_workers: int | None = None,
        frame_skip: int = 1,
        max_pool: bool = False,
        seeding: str = "gymnasium",
        env_index_offset: int = 0,
        log_dir: str | os.PathLike[str] | None = None,
        pin_workers: bool | None = None,
        worker_timeout: float | None = None,
        max_restarts: int = 0,
        journal: bool = False,
        info_keywords: Sequence[str] = (),
        threads: int = 1,
        replay: bool | str = True,
    ) -> None:
        if worker is not None:
            raise ValueError(
                "A custom `worker` is not supported, as each worker runs several envs. "
                "Move its logic into a wrapper around each env."
            )
        settings = Settings(
            shared_memory=shared_memory,
            copy=copy,
            context=context,
            observation_mode=observation_mode,
            autoreset_mode=autoreset_mode,  # type: ignore[arg-type]
            max_concurrency=max_concurrency,
            num_workers=num_workers,
            frame_skip=frame_skip,
            max_pool=max_pool,
            seeding=seeding,
            env_index_offset=env_index_offset,
            log_dir=log_dir,
            pin_workers=pin_workers,
            worker_timeout=worker_timeout,
            max_restarts=max_restarts,
            journal=journal,
            info_keywords=info_keywords,
            threads=threads,
            replay=replay,
        )
        pool = self._make_pool(env_fns, settings)
        self._own(pool)
        self.env_fns, self.shared_memory, self.copy = pool.factories, shared_memory, copy
        self.context, self.daemon, self.worker = context, daemon, worker
        self.observation_mode, self.max_concurrency = observation_mode, max_concurrency
        self.autoreset_mode = settings.autoreset_mode
        same_step = self.autoreset_mode is AutoresetMode.SAME_STEP
        self._step_result = _same_step_result if same_step else Results.take
        self.num_envs = pool.num_envs
        self.metadata = {**pool.description.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = pool.description.render_mode
        self.single_observation_space = pool.observation_space
        self.single_action_space = pool.action_space
        if pool.description.reward_space is not None:
            self.reward_space = pool.description.reward_space
        self.action_space = batch_space(pool.action_space, self.num_envs)
        if isinstance(observation_mode, tuple):
            self.observation_space = observation_mode[0]
        elif observation_mode == "different":
            self.observation_space = batch_differing_spaces(pool.description.observation_spaces)
        else:
            self.observation_space = batch_space(pool.observation_space, self.num_envs)

    def _make_pool(self, env_fns: Any, settings: Settings) -> RecoveringPool:
        return RecoveringPool(env_fns, settings, adapt)

    def reset(self, *, seed: Seed = None, options: Options = None) -> ResetResult:
        """Begin a new episode in every env. After a crash, this also replaces lost workers.

        Args:
            seed: Env i gets `seed + i`. A list has a seed for each env.
            options: One dict for all envs, or a list with one for each. If it has a "reset_mask",
                only those envs are reset.

        Returns:
            The batch of observations, and the infos as a dict of arrays.
        """
        self._wrappers.note_callers()
        return self._pool.reset(seed, options_by_env(options, self.num_envs), self._reset_result)

    def reset_task(self, tasks: Options, *, seed: Seed = None) -> ResetResult:
        """Reset the envs with options that every later reset gets too, autoresets included.

        Args:
            tasks: One dict of options for all envs, or a list with one for each. None clears them.
            seed: As for `reset`.

        Returns:
            The observations and the infos.
        """
        options = options_by_env(tasks, self.num_envs)
        return self._pool.reset(seed, options, self._reset_result, as_task=True)

    def reset_async(self, seed: Seed = None, options: Options = None) -> None:
        """Start `reset` with this `seed` and these `options`, and return at once."""
        self._pool.reset_async(seed, options_by_env(options, self.num_envs))

    def reset_wait(self, timeout: float | None = None) -> ResetResult:
        """Wait for `reset_async`, and return the observations and the infos.

        Raises:
            multiprocessing.TimeoutError: `timeout` seconds have passed. Call it again to go on
                waiting.
        """
        return self._pool.reset_wait(self._reset_result, timeout)

    def step(self, actions: Any) -> StepResult:
        """Take one step in every env.

        Args:
            actions: A batch with one action for each env, as an array, a list or a tensor.

        Returns:
            The observations, rewards, `terminated`, `truncated` and infos.

        Raises:
            ValueError: The batch does not fit the action space. No env has stepped.
            WorkerCrash: A worker died, and no restart was left. Call `reset`.
            WorkerTimeout: An env overran `worker_timeout`, and no restart was left. Call `reset`.
            Exception: Whatever an env raised, with a note that names the env. Call `reset`.
        """
        return self._pool.step(actions, self._step_result)

    def step_async(self, actions: Any) -> None:
        """Start `step` with these `actions`, and return at once."""
        self._pool.step_async(actions)

    def step_wait(self, timeout: float | None = None) -> StepResult:
        """Wait for `step_async`, and return what `step` does.

        Raises:
            multiprocessing.TimeoutError: `timeout` seconds have passed. Call it again to go on
                waiting.
        """
        return self._pool.step_wait(self._step_result, timeout)

    def send(self, actions: Any, env_ids: EnvIds = None) -> None:
        """Start a step in some envs, and return at once. `recv` collects the results.

        Args:
            actions: One action for each of `env_ids`.
            env_ids: The envs to step, by default all. None of them may be in flight already.
        """
        self._pool.send(actions, self._ids(env_ids))

    def recv(
        self, batch_size: int | None = None, timeout: float | None = None
    ) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any], np.ndarray]:
        """Collect the steps that finish first, of those that `send` has started.

        Args:
            batch_size: How many steps to wait for. By default, all that are in flight.
            timeout: The most seconds to wait.

        Returns:
            The five values of `step`, and `env_ids`. Row i belongs to the env `env_ids[i]`.

        Raises:
            multiprocessing.TimeoutError: The time has run out. Call it again to go on waiting.
        """
        return self._pool.recv(self._recv_result, batch_size, timeout)

    def _recv_result(self, results: Results, env_ids: Any) -> Any:
        return *self._step_result(results, env_ids), env_ids

    def _reset_result(self, observations: Any, infos: Infos) -> ResetResult:
        return observations, batch_infos([*infos.items()], self.num_envs)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, or read an attribute that is not callable.

        Args:
            name: It is looked up through the env's wrappers.
            *args: Passed to the method, as are `kwargs`.

        Returns:
            One result for each env.

        Raises:
            Exception: Whatever the method raised. The envs can go on.
        """
        return self.call_envs(None, name, *args, **kwargs)

    def call_envs(
        self, env_ids: EnvIds, name: str, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Like `call(name, *args, **kwargs)`, but only in the envs `env_ids`."""
        caller, changes = _caller(name, args, kwargs), name not in calls.ONLY_LOOKING
        return tuple(self._pool.call(self._ids(env_ids), caller, changes))

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Start `call(name, *args, **kwargs)`, and return at once."""
        caller, changes = _caller(name, args, kwargs), name not in calls.ONLY_LOOKING
        self._pool.call_async(self._ids(None), caller, changes)

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Wait for `call_async`, and return one result for each env.

        Raises:
            multiprocessing.TimeoutError: `timeout` seconds have passed. Call it again to go on
                waiting.
        """
        return tuple(self._pool.call_wait(timeout))

    def get_attr(self, name: str, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Read the attribute `name` of the envs `env_ids`, by default of all.

        As in Gymnasium, a method is called, and its result is returned.
        """
        return self.call_envs(env_ids, name)

    def set_attr(self, name: str, values: Any, env_ids: EnvIds = None) -> None:
        """Set an attribute of the envs. Heals and checkpoints bring it back.

        Args:
            name: It is set on the wrapper or env that has it.
            values: A list or tuple has one value for each env. Anything else goes to all.
            env_ids: By default, all envs.
        """
        ids = self._ids(env_ids)
        if not isinstance(values, list | tuple):
            values = [values] * len(ids)
        if len(values) != len(ids):
            raise ValueError(
                f"A list or tuple needs one value for each of {len(ids)} envs, not {len(values)}. "
                f"To give them all the same list, pass [values] * {len(ids)}."
            )
        self._pool.set_attr(ids, [Attribute(name, value, outermost=False) for value in values])

    def render(self) -> tuple[Any, ...]:
        """Return what each env's `render` returns."""
        return tuple(self._pool.call(self._ids(None), calls.render))

    def load_state(self, path: Any) -> ResetResult:
        """Continue from a checkpoint. The envs need `journal=True`.

        Args:
            path: A file that `save_state` has written, from envs that were made alike.

        Returns:
            The observations and infos at which the envs were saved.

        Raises:
            ValueError: The file is damaged, or is from other envs. Nothing has changed.
            VecEnvError: An env does not replay exactly. Nothing has changed.
        """
        return self._pool.load_state(path, self._reset_result)

    def restore(
        self, snapshots: Snapshots, env_ids: EnvIds = None, *, seed: int | None = None
    ) -> ResetResult:
        """Put envs into the state of a snapshot.

        Args:
            snapshots: One snapshot for all of `env_ids`, or a list with one for each.
            env_ids: The envs to restore, by default all.
            seed: Reseeds the envs' generators, so that each takes another course from there.

        Returns:
            The observations of the whole batch, and the infos.

        Raises:
            VecEnvError: The restore would not be exact. The message says why, and nothing has
                changed.
        """
        return self._restore(snapshots, env_ids, seed, self._reset_result)

    def close_extras(self, timeout: float | None = 10, terminate: bool = False) -> None:
        """Close the envs and end the workers. `close` calls this with its own keywords.

        Args:
            timeout: Seconds that the envs get to close before their workers are killed.
            terminate: Kill the workers at once.
        """
        self._release(0 if terminate else 10 if timeout is None else timeout)

    @functools.cached_property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """Env 0's, if it has one that can be pickled."""
        with ignoring(Exception):
            return pickle.loads(self._pool.description.spec)
        return None

    @property
    def observations(self) -> Any:
        """The observations of the last `step` or `reset`."""
        return self._pool.read_observations()

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each env's random generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """The seed of each env's random generator."""
        return self.get_attr("np_random_seed")


def _same_step_result(results: Results, env_ids: Rows) -> tuple[Any, ...]:
    ended, ended_ids = results.ended(env_ids)
    if not len(ended_ids):
        return results.take(env_ids)
    finals = np.empty(len(ended), object)
    finals[ended] = object_column(results.final_observations(ended_ids))
    parts: list[Part] = [
        (rows, {"final_info": x}) for rows, x in results.final_infos.parts(env_ids)
    ]
    parts.insert(0, (ended, {"final_obs": Cells(finals, object), "final_info": {}}))
    return results.take(env_ids, batch_infos(parts + results.infos.parts(env_ids), len(ended)))


def _caller(name: str, args: Any, kwargs: Any) -> Callable[[Any], Any]:
    if name in ("reset", "step", "close"):
        raise ValueError(f"`call` would hide {name!r} from the engine. Use envs.{name}() instead.")
    return functools.partial(calls.call_attribute, name, args, kwargs)
