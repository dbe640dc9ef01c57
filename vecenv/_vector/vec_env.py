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

from vecenv._base.errors import ignoring
from vecenv._data.infos import Cells, Infos, Part, batch_infos
from vecenv._data.records import Attribute
from vecenv._data.trees import object_column
from vecenv._engine.pool.pool import Pool
from vecenv._engine.pool.results import Results, Rows
from vecenv._engine.pool.settings import Settings
from vecenv._engine.worker import calls
from vecenv._vector.adapter import EnvIds, PoolAdapter, Snapshots
from vecenv._vector.arguments import options_by_env
from vecenv._vector.factories import adapt

Seed = int | Sequence[int | None] | None
Options = dict[str, Any] | Sequence[dict[str, Any] | None] | None
ResetResult = tuple[Any, dict[str, Any]]
StepResult = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


class VecEnv(PoolAdapter, VectorEnv[Any, Any, np.ndarray]):
    """Envs in worker processes, with the interface of Gymnasium's `AsyncVectorEnv`.

    docs/api.md explains the keywords.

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

    def _make_pool(self, env_fns: Any, settings: Settings) -> Pool:
        return Pool(env_fns, settings, adapt)

    def reset(self, *, seed: Seed = None, options: Options = None) -> ResetResult:
        """Reset all envs, or those in `options["reset_mask"]`. A list has options for each."""
        self._wrappers.note_callers()
        return self._pool.reset(seed, options_by_env(options, self.num_envs), self._reset_result)

    def reset_task(self, tasks: Options, *, seed: Seed = None) -> ResetResult:
        """Like `reset(options=tasks)`, but every later reset gets these options too."""
        options = options_by_env(tasks, self.num_envs)
        return self._pool.reset(seed, options, self._reset_result, as_task=True)

    def reset_async(self, seed: Seed = None, options: Options = None) -> None:
        self._pool.reset_async(seed, options_by_env(options, self.num_envs))

    def reset_wait(self, timeout: float | None = None) -> ResetResult:
        return self._pool.reset_wait(self._reset_result, timeout)

    def step(self, actions: Any) -> StepResult:
        """Step every env: observations, rewards, terminated, truncated, infos."""
        return self._pool.step(actions, self._step_result)

    def step_async(self, actions: Any) -> None:
        self._pool.step_async(actions)

    def step_wait(self, timeout: float | None = None) -> StepResult:
        """Wait for the step. After a `multiprocessing.TimeoutError` it can be called again."""
        return self._pool.step_wait(self._step_result, timeout)

    def send(self, actions: Any, env_ids: EnvIds = None) -> None:
        """Start a step in these envs, with one action for each, and return at once."""
        self._pool.send(actions, self._ids(env_ids))

    def recv(
        self, batch_size: int | None = None, timeout: float | None = None
    ) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any], np.ndarray]:
        """The first `batch_size` steps to finish (default: all): `step`'s values and `env_ids`."""
        return self._pool.recv(self._recv_result, batch_size, timeout)

    def _recv_result(self, results: Results, env_ids: Any) -> Any:
        return *self._step_result(results, env_ids), env_ids

    def _reset_result(self, observations: Any, infos: Infos) -> ResetResult:
        return observations, batch_infos([*infos.items()], self.num_envs)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, or read an attribute that is not callable."""
        return self.call_envs(None, name, *args, **kwargs)

    def call_envs(
        self, env_ids: EnvIds, name: str, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, ...]:
        """`call`, for some envs."""
        caller, changes = _caller(name, args, kwargs), name not in calls.ONLY_LOOKING
        return tuple(self._pool.call(self._ids(env_ids), caller, changes))

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        caller, changes = _caller(name, args, kwargs), name not in calls.ONLY_LOOKING
        self._pool.call_async(self._ids(None), caller, changes)

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        return tuple(self._pool.call_wait(timeout))

    def get_attr(self, name: str, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Read an attribute of each env. As in Gymnasium, a method is called."""
        return self.call_envs(env_ids, name)

    def set_attr(self, name: str, values: Any, env_ids: EnvIds = None) -> None:
        """Set an attribute. A list or tuple has a value for each env; anything else goes to all."""
        ids = self._ids(env_ids)
        if not isinstance(values, list | tuple):
            values = [values] * len(ids)
        if len(values) != len(ids):
            raise ValueError(
                f"A list or tuple needs one value for each of {len(ids)} envs, not {len(values)}. "
                f"To give them all the same list, pass [values] * {len(ids)}."
            )
        self._pool.set_attr(ids, [Attribute(name, value, outermost=False) for value in values])

    def get_game_variables(self, env_id: int) -> dict[str, float]:
        """One Doom env's game variables, by name."""
        return dict(self.call_envs([env_id], "get_game_variables")[0])

    def render(self) -> tuple[Any, ...]:
        """Each env's frame."""
        return tuple(self._pool.call(self._ids(None), calls.render))

    def load_state(self, path: Any) -> ResetResult:
        """Continue from a checkpoint, and return its observations and infos."""
        return self._pool.load_state(path, self._reset_result)

    def restore(
        self, snapshots: Snapshots, env_ids: EnvIds = None, *, seed: int | None = None
    ) -> ResetResult:
        """Make these envs what a snapshot's was, or each its own. Return the whole batch.

        With a `seed`, each env has other luck from there on.
        """
        return self._restore(snapshots, env_ids, seed, self._reset_result)

    def close_extras(self, timeout: float | None = 10, terminate: bool = False) -> None:
        """What `close` does: give the envs `timeout` seconds to close, then kill the workers."""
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
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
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
