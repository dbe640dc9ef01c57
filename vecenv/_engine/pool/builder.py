"""Building envs in workers, at first and again later, and checking that their spaces agree."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium import Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv

from vecenv._core.columns import Layout
from vecenv._core.errors import UnequalSpaces, reraise_interrupt
from vecenv._core.imports import import_deferred
from vecenv._core.messages import Command, command
from vecenv._core.pickling import dumps_with_code
from vecenv._core.records import Description
from vecenv._engine.pool.requests import Request, Requests
from vecenv._engine.pool.settings import Settings
from vecenv._engine.transport.base import Transport
from vecenv._engine.worker.inheritance import Inheritance
from vecenv._engine.worker.server import MakeWorkerRecovery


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
    """Keeps the commands that set each worker up, so that its successors get the same envs."""

    def __init__(
        self,
        transport: Transport,
        factories: list[Any],
        adapt: Callable[[Any], Any],
        settings: Settings,
        make_recovery: MakeWorkerRecovery,
    ) -> None:
        self._factories = [factories[share.start : share.stop] for share in transport.shares]
        pickled = None if transport.inherits_factories else _pickle_each(factories)
        inheritance = None if transport.in_process else Inheritance.here(for_fork=not pickled)
        common = (inheritance, adapt, make_recovery, settings.rules())
        self._builds = [
            command(
                Command.BUILD,
                share,
                pickled and pickled[share.start : share.stop],
                *common,
                settings.envs_at_once(worker, len(transport.shares)),
            )
            for worker, share in enumerate(transport.shares)
        ]
        self._attach = b""
        self.policy_set_up: list[bytes] = []

    def build_all(self, requests: Requests) -> Description:
        """Start the workers side by side. The result has the spaces of all envs."""
        builds = [self.start(requests, worker) for worker in range(len(self._builds))]
        import_deferred()
        requests.wait(until=lambda: False)
        parts: list[Description] = [build.result for build in builds]
        return parts[0]._replace(
            observation_spaces=[space for part in parts for space in part.observation_spaces],
            action_spaces=[space for part in parts for space in part.action_spaces],
            columns=[columns for part in parts for columns in part.columns],
            extra_names=[*dict.fromkeys(name for part in parts for name in part.extra_names)],
        )

    def attach_all(self, requests: Requests, layout: Layout, action_space: Space[Any]) -> None:
        self._attach = command(Command.ATTACH, layout, action_space)
        requests.submit(Request.to(worker, self._attach) for worker in range(len(self._builds)))
        requests.wait()

    def forget_policy(self) -> None:
        """New workers go without, and the next rollout delivers it anew."""
        self.policy_set_up = []

    def start(self, requests: Requests, worker: int) -> Request:
        """Start a worker, in place of any that there was. Later commands wait until it is ready."""
        requests.transport.start(worker, self._factories[worker])
        requests.withdraw(worker)
        messages = filter(None, (self._builds[worker], self._attach, *self.policy_set_up))
        set_up = [Request.to(worker, message, internal=True) for message in messages]
        requests.submit(set_up)
        return set_up[0]


def _pickle_each(factories: Sequence[Any]) -> list[bytes]:
    """One pickle for each env, so that each factory finds its closure and its classes unused."""
    pickles: dict[int, bytes] = {}
    for env_id, factory in enumerate(factories):
        if id(factory) not in pickles:
            try:
                pickles[id(factory)] = dumps_with_code(factory, renew_classes=True)
            except Exception as error:
                reraise_interrupt(error)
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
            raise UnequalSpaces(
                f"Env {env_id} has the action space {space}, but env 0 has {action}. "
                "All envs need the same one: wrap them, or use a VecEnv for each kind.",
                *(env_id, "action", space, action),
            )
    _check_columns(description.columns)
    for env_id, space in _distinct(description.observation_spaces):
        if space is observation or space == observation:
            continue
        if mode == "same" or not is_space_dtype_shape_equiv(space, observation):
            raise UnequalSpaces(
                f"Env {env_id} has the observation space {space}, but {observation} is expected. "
                "Shapes and dtypes must agree. If only bounds differ, pass "
                'observation_mode="different".',
                *(env_id, "observation", space, observation),
            )
    return observation, action


def _check_columns(columns: list[tuple[list[str], str]]) -> None:
    """Equal spaces can still hold different things, as health and ammunition in Doom."""
    named = [(env_id, names, advice) for env_id, (names, advice) in enumerate(columns) if names]
    for (earlier_id, expected, _), (env_id, names, advice) in itertools.pairwise(named):
        if names != expected:
            raise ValueError(
                f"Env {env_id} observes {names} in the columns where env {earlier_id} observes "
                f"{expected}. {advice}"
            )


def _distinct(spaces: list[Space[Any]]) -> list[tuple[int, Space[Any]]]:
    first: dict[int, tuple[int, Space[Any]]] = {}
    for env_id, space in enumerate(spaces):
        first.setdefault(id(space), (env_id, space))
    return list(first.values())
