"""Building envs in workers, at first and again later, and checking that their spaces agree."""

from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import gymnasium
from gymnasium import Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv

from vecenv._engine.pool.dispatch import Dispatcher, ignore
from vecenv._engine.pool.settings import Settings
from vecenv._engine.protocol.layout import Layout
from vecenv._engine.protocol.messages import Command, Description, command, result_of
from vecenv._engine.worker.registry import pack_registry


def checked_factories(factories: Any) -> list[Any]:
    if callable(factories) or isinstance(factories, str) or not hasattr(factories, "__iter__"):
        raise TypeError(
            f"env_fns must be a list of factories, not {factories!r}. "
            "Use [make_env] * num_envs, or vecenv.make(env, num_envs)."
        )
    factories = list(factories)
    if not factories:
        raise ValueError("env_fns is empty. Give one factory for each env.")
    for env_id, factory in enumerate(factories):
        if isinstance(factory, gymnasium.Env) or not callable(factory):
            raise TypeError(
                f"env_fns[{env_id}] is a {type(factory).__name__}, but envs are built in their "
                "workers. Pass a function that makes one, such as `lambda: gymnasium.make(...)`."
            )
    return factories


class Builder:
    def __init__(
        self,
        dispatcher: Dispatcher,
        factories: list[Any],
        adapt: Callable[[Any], Any],
        settings: Settings,
    ) -> None:
        self._dispatcher = dispatcher
        self._crew = crew = dispatcher.crew
        self._factories = [factories[share.start : share.stop] for share in crew.shares]
        pickled = None if crew.inherits_factories else _pickle_each(factories)
        registry = None if crew.inherits_factories else pack_registry()
        self._builds = [
            command(
                Command.GET_SPACES,
                share,
                pickled and pickled[share.start : share.stop],
                registry,
                adapt,
                settings.rules(),
            )
            for share in crew.shares
        ]

    def build_all(self) -> Description:
        """Start the workers side by side. The result has the spaces of all envs."""
        parts: dict[int, Description] = {}

        def keep(reply: bytes, worker: int) -> None:
            parts[worker] = result_of(reply)

        for worker, build in enumerate(self._builds):
            self._crew.start(worker, self._factories[worker])
            self._dispatcher.submit(worker, (build, keep, worker))
        self._dispatcher.gather(until=lambda: False)
        ordered = [parts[worker] for worker in sorted(parts)]
        return ordered[0]._replace(
            observation_spaces=[space for part in ordered for space in part.observation_spaces],
            action_spaces=[space for part in ordered for space in part.action_spaces],
        )

    def attach_all(self, layout: Layout, action_space: Space[Any]) -> None:
        self._attach = command(Command.ATTACH, layout, action_space)
        for worker in range(len(self._builds)):
            self._dispatcher.submit(worker, (self._attach, ignore, None))
        self._dispatcher.gather()

    def rebuild(self, worker: int) -> None:
        """Replace a worker that owes nothing. Commands sent next wait until it is ready."""
        self._crew.start(worker, self._factories[worker])
        self._dispatcher.submit(worker, (self._builds[worker], ignore, None))
        self._dispatcher.submit(worker, (self._attach, ignore, None))


def _pickle_each(factories: Sequence[Any]) -> list[bytes]:
    """One pickle for each env, so that no two envs share what a factory closes over."""
    pickles: dict[int, bytes] = {}
    for env_id, factory in enumerate(factories):
        if id(factory) not in pickles:
            try:
                pickles[id(factory)] = cloudpickle.dumps(factory)
            except Exception as error:
                raise TypeError(
                    f"The factory of env {env_id} cannot be pickled ({error}). Create locks, files "
                    'and games inside the factory, or pass context="fork".'
                ) from error
    return [pickles[id(factory)] for factory in factories]


def agreed_spaces(description: Description, mode: Any) -> tuple[Space[Any], Space[Any]]:
    """The single observation space and the single action space."""
    observation, action = description.observation_spaces[0], description.action_spaces[0]
    if isinstance(mode, tuple):
        if not all(isinstance(space, Space) for space in mode):
            raise TypeError(f"observation_mode must be (batched space, single space), not {mode}.")
        observation = mode[1]
    for env_id, space in _distinct(description.action_spaces):
        if space is not action and space != action:
            raise RuntimeError(
                f"Env {env_id} has the action space {space}, but env 0 has {action}. "
                "All envs need the same one: wrap them, or use a VecEnv for each kind."
            )
    for env_id, space in _distinct(description.observation_spaces):
        if space is observation or space == observation:
            continue
        if mode == "same" or not is_space_dtype_shape_equiv(space, observation):
            raise RuntimeError(
                f"Env {env_id} has the observation space {space}, but {observation} is expected. "
                "Shapes and dtypes must agree. If only bounds differ, pass "
                'observation_mode="different".'
            )
    return observation, action


def _distinct(spaces: list[Space[Any]]) -> list[tuple[int, Space[Any]]]:
    first: dict[int, tuple[int, Space[Any]]] = {}
    for env_id, space in enumerate(spaces):
        first.setdefault(id(space), (env_id, space))
    return list(first.values())
