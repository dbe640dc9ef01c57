"""Starting a new run's envs, and finding out what they are. It needs no torch."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from vecenv._core.errors import SeveralAgents
from vecenv.train._runs.folder import RunFolder
from vecenv.train._setup.blueprint import Envs, doom_in
from vecenv.train._setup.envs import EnvPlan
from vecenv.train._setup.request import EnvSource, RunRequest
from vecenv.train._setup.settings import TrainSettings, check_preset_suits, choose_settings
from vecenv.train._setup.wrappers import SHAPING_VARIABLES, Statistics


@dataclass(frozen=True)
class Order:
    """A call of `train`, with the objects that its request only names."""

    folder: RunFolder
    request: RunRequest
    sources: list[EnvSource]
    """The training tasks, and then the tests."""
    network: Any
    extensions: list[Any]

    @property
    def trained(self) -> list[EnvSource]:
        return self.sources[: len(self.request.tasks)]

    @property
    def tests(self) -> list[EnvSource]:
        return self.sources[len(self.request.tasks) :]

    def game_variables(self, settings: TrainSettings) -> tuple[str, ...]:
        """The game variables that any of the run's extensions reads."""
        names = [*SHAPING_VARIABLES] * settings.auto_shaping
        for factory in self.extensions:
            own = getattr(getattr(factory, "func", factory), "game_variables", ())
            names += [own] if isinstance(own, str) else own
        return tuple(dict.fromkeys(names))


class StartedEnvs(NamedTuple):
    plan: EnvPlan
    envs: Envs


def new_envs(
    order: Order,
    stack: contextlib.ExitStack,
    inherited: Mapping[str, Any] = {},
    statistics: Statistics = {},  # noqa: B006
    frames: dict[str, Any] | None = None,
) -> StartedEnvs:
    """The last three arguments are from the run that this one starts from."""
    overrides = {**inherited, **order.request.overrides}
    request = replace(order.request, overrides=overrides, inherited_frames=frames)
    started = _first_envs(order, request, statistics, stack)
    if not request.is_doom and (doom := doom_in(started.envs)):  # Its presets shape the envs.
        stack.close()
        request = replace(request, built_doom=doom)
        started = _first_envs(order, request, statistics, stack)
    check_preset_suits(request)
    return started


def _first_envs(
    order: Order, request: RunRequest, statistics: Statistics, stack: contextlib.ExitStack
) -> StartedEnvs:
    """Start the envs as single-agent ones, and again if they turn out to have several agents."""

    def start(kinds: list[str]) -> StartedEnvs:
        settings = choose_settings(request, kinds)
        variables = order.game_variables(settings)
        plan = EnvPlan(request, order.trained, settings, bool(kinds), [], statistics, variables)
        return start_envs(order, plan, stack)

    if not request.is_match:
        with contextlib.suppress(SeveralAgents):
            return start([])
    return start(["several_agents"])


def start_envs(order: Order, plan: EnvPlan, stack: contextlib.ExitStack) -> StartedEnvs:
    """Start the envs of a run that has no logs worth keeping yet, and delete any logs."""
    order.folder.forget_logs()
    return StartedEnvs(plan, stack.enter_context(plan.for_training(order.folder.path / "logs")))
