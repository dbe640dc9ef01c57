"""The three kinds of sampling, behind one interface, and choosing among them."""

import contextlib
import contextvars
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from vecenv import VecEnv
from vecenv.sampling import Rollout, Sampler, WorkerSampler
from vecenv.torch import to_torch
from vecenv.train._networks.encoders import Network
from vecenv.train._networks.team import Team, Tensors, probe_for
from vecenv.train._self_play.lineup import Lineup
from vecenv.train._setup.blueprint import Blueprint, Envs
from vecenv.train._setup.machine import kept_generators, seed_from, seed_generators
from vecenv.train._setup.settings import TrainSettings

Result = TypeVar("Result")
_PRODUCTS_OF_A_SMALL_POLICY = 10_000_000
"""For one observation. A core takes about as long for them as for a step of Doom or Atari."""


class CentralCollector:
    """Plays rollouts in this process, in turns with the learner. That is `sampling=central`."""

    plays_ahead = False
    """Whether the next rollout is played while the learner learns from the last one."""

    def __init__(self, envs: VecEnv, lineup: Lineup, settings: TrainSettings) -> None:
        self._lineup, self._settings = lineup, settings
        self.sampler: Any = self._make_sampler(envs)

    def _make_sampler(self, envs: VecEnv) -> Sampler | WorkerSampler:
        return Sampler(envs, self._lineup.policy, seed=self._settings.seed)

    def start(self, weights: Tensors, entropy: tuple[int, ...]) -> None:
        self._lineup.policy.set_weights(self._lineup.weights_for_policy(weights))
        seed_generators(*entropy)

    def meanwhile(self, learn: Callable[[], Result]) -> Result:
        """Call `learn`, between `start` and `finish` if the rollout is played ahead."""
        return learn()

    def finish(self) -> Rollout:
        return self.sampler.steps(self._settings.rollout_steps)

    def close(self) -> None:
        pass


class WorkerCollector(CentralCollector):
    """Each worker plays its own envs, with a copy of the policy."""

    plays_ahead = True

    def _make_sampler(self, envs: VecEnv) -> WorkerSampler:
        return WorkerSampler(envs, self._lineup.policy, seed=self._settings.seed)

    def start(self, weights: Tensors, entropy: tuple[int, ...]) -> None:
        self.sampler.set_weights(self._lineup.weights_for_policy(weights))
        self.sampler.steps_async(self._settings.rollout_steps)

    def finish(self) -> Rollout:
        return self.sampler.steps_wait()


class OverlapCollector(CentralCollector):
    """A copy of the policy decides for half of the envs while the other half steps, and a thread
    learns meanwhile. The policy has its own generator, so timing changes no result.
    """

    plays_ahead = True

    def __init__(self, envs: VecEnv, lineup: Lineup, settings: TrainSettings) -> None:
        super().__init__(envs, lineup, settings)
        self._thread = ThreadPoolExecutor(1, "vecenv-learner")
        self._order: tuple[Any, tuple[int, ...]] | None = None
        self._played: Rollout
        # On one stream, each call of the policy would wait for a whole gradient step.
        is_cuda = torch.device(settings.device).type == "cuda" and torch.cuda.is_available()
        self._stream = torch.cuda.Stream(settings.device, priority=-1) if is_cuda else None

    def _make_sampler(self, envs: VecEnv) -> Sampler:
        return Sampler(
            envs, self._lineup.policy, seed=self._settings.seed, overlap=envs.num_envs > 1
        )

    def start(self, weights: Tensors, entropy: tuple[int, ...]) -> None:
        self._order = self._lineup.weights_for_policy(weights), entropy

    def meanwhile(self, learn: Callable[[], Result]) -> Result:
        modes = torch.overrides._get_current_function_mode_stack()
        learning = self._thread.submit(contextvars.copy_context().run, self._learn, learn, modes)
        self._play()
        return learning.result()

    def finish(self) -> Rollout:
        self._play()
        return self._played

    def close(self) -> None:
        self._thread.shutdown()

    def _learn(self, learn: Callable[[], Result], modes: list[Any]) -> Result:
        """Torch keeps these settings for each thread."""
        torch.set_num_threads(self._settings.threads)
        torch.set_flush_denormal(True)
        with contextlib.ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode)
            return learn()

    def _play(self) -> None:
        if not self._order:
            return
        (weights, entropy), self._order = self._order, None
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            self._lineup.policy.set_weights(weights)
            self._lineup.generator.manual_seed(seed_from(*entropy))
            self._played = self.sampler.steps(self._settings.rollout_steps)


COLLECTORS = {"central": CentralCollector, "workers": WorkerCollector, "overlap": OverlapCollector}


def choose_sampling(
    settings: TrainSettings, blueprints: list[Blueprint], network: Network | None, envs: Envs
) -> str:
    """Off the CPU, a policy that would hold the workers up plays on the device."""
    if settings.sampling != "overlap" and (settings.sampling != "auto" or settings.device == "cpu"):
        return settings.sampling.replace("auto", "workers")
    with kept_generators(), torch.no_grad():
        team = Team(blueprints, settings, network)
        before = _generator_states()
        products = max(_products(member, probe_for(member, envs)) for member in team.members)
        draws = _generator_states() != before
    if settings.sampling == "auto" and products <= _PRODUCTS_OF_A_SMALL_POLICY:
        return "workers"
    if draws and settings.sampling == "overlap":
        raise ValueError(
            "The network draws from a global generator while it plays, as the learner's thread "
            "may, so a run with sampling=overlap would not repeat. Choose workers or central."
        )
    return "central" if draws else "overlap"


def _products(agent: nn.Module, observations: Any) -> int:
    """Count the multiplications for one observation.

    A weight counts once for each place where its layer applies it.
    """
    uses: dict[nn.Module, int] = {}

    def count(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        uses[layer] = uses.get(layer, 0) + output.numel() // len(layer.weight)  # type: ignore[arg-type]

    for layer in agent.modules():
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
            layer.register_forward_hook(count)
    rows = len(agent(to_torch(observations)).values)
    return sum(
        weight.numel() * uses.get(layer, rows) // rows
        for layer in agent.modules()
        for weight in layer.parameters(recurse=False)
    )


def _generator_states() -> list[Any]:
    numpy_state: Any = np.random.get_state()
    return [
        torch.get_rng_state().tolist(),
        numpy_state[1].tolist(),
        numpy_state[2],
        random.getstate(),
    ]
