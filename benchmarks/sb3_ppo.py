"""SB3's PPO on SubprocVecEnv, with the network and the settings of a run of `vecenv train`.

The arguments are that run's folder, a folder for the monitor files, and the return to stop at.
"""

import collections
import contextlib
import functools
import sys
from pathlib import Path
from typing import Any

import gymnasium
import torch
from gymnasium.wrappers import TimeLimit
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.engines import subproc_vec_env
from benchmarks.monitors import COLUMN, EPISODES, arrival
from vecenv._vector.make import make_factory
from vecenv.train._networks.agent import Agent
from vecenv.train._runs.run import Run

_STEPS_FACTOR = 2
# The run's own decay ends at 0, where the further steps would teach nothing.
_LEAST_LEARNING_RATE = 0.1


class _ReportsReturn(gymnasium.Wrapper):
    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info = {**info, COLUMN: self.unwrapped._episode_extras()[COLUMN]}
        return observation, reward, terminated, truncated, info


class _Features(BaseFeaturesExtractor):
    def __init__(self, space: gymnasium.Space, agent: Agent) -> None:
        super().__init__(space, agent.critic[0].in_features)
        self.encoders, self.body = agent.encoders, agent.body

    def forward(self, observations: Any) -> torch.Tensor:
        return self.body(torch.cat([encoder(observations) for encoder in self.encoders], 1))


class _Coach(BaseCallback):
    """Updates the statistics of the observations, and stops at the target."""

    def __init__(self, run: Run, logs: Path, target: float) -> None:
        super().__init__()
        self._run, self._logs, self._target = run, logs, target
        self._returns: collections.deque[float] = collections.deque(maxlen=EPISODES)

    def _on_step(self) -> bool:
        self._returns.extend(info[COLUMN] for info in self.locals["infos"] if "episode" in info)
        is_near = len(self._returns) == EPISODES and sum(self._returns) >= self._target * EPISODES
        # The files decide, and they may order the episodes of one step differently.
        return not (is_near and arrival(self._logs, self._target).reached)

    def _on_rollout_end(self) -> None:
        if self._run.settings.normalize_observations:
            observations = obs_as_tensor(self.model.rollout_buffer.observations, self.model.device)
            for encoder in self.model.policy.features_extractor.encoders:
                encoder.update_statistics(observations)


def train(run: Run, logs: Path, target: float) -> None:
    settings = run.settings
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.distributions.Distribution.set_default_validate_args(False)
    logs.mkdir(parents=True)
    factories = [functools.partial(_env, run, logs / str(i)) for i in range(settings.num_envs)]
    with contextlib.closing(subproc_vec_env(factories)) as envs:
        scaled = VecNormalize(
            envs, norm_obs=False, norm_reward=settings.normalize_returns, gamma=settings.gamma
        )
        _model(run, scaled).learn(_STEPS_FACTOR * settings.steps, _Coach(run, logs, target))


def _env(run: Run, log: Path) -> gymnasium.Env:
    settings = run.settings
    env = make_factory(
        run.request.tasks[0].env, env_kwargs=settings.env_kwargs, frame_skip=settings.frame_skip
    )()
    if settings.max_episode_steps:
        env = TimeLimit(env, settings.max_episode_steps)
    return Monitor(_ReportsReturn(env), str(log), info_keywords=(COLUMN,))


def _model(run: Run, envs: VecNormalize) -> PPO:
    settings = run.settings
    torch.manual_seed(settings.seed)
    agent = Agent(run.blueprint, settings)

    def learning_rate(remaining: float) -> float:
        share = 1 - _STEPS_FACTOR * (1 - remaining)
        return settings.learning_rate * max(share, _LEAST_LEARNING_RATE)

    model = PPO(
        "MultiInputPolicy" if run.blueprint.inputs[0].path else "CnnPolicy",
        envs,
        learning_rate,
        n_steps=settings.rollout_steps,
        batch_size=settings.minibatch_size,
        n_epochs=settings.epochs,
        gamma=settings.gamma,
        gae_lambda=settings.gae_lambda,
        clip_range=settings.clip,
        ent_coef=settings.entropy_weight,
        vf_coef=settings.value_weight,
        max_grad_norm=settings.max_grad_norm,
        seed=settings.seed,
        device="cpu",
        policy_kwargs={
            "features_extractor_class": _Features,
            "features_extractor_kwargs": {"agent": agent},
            "net_arch": [],
            "normalize_images": False,
            "ortho_init": False,
            "optimizer_kwargs": {"eps": 1e-5, "fused": True},
        },
    )
    policy = model.policy
    is_choice = agent.distribution.padding.ravel() == 0  # SB3 does not pad its groups of logits.
    head = {name: weights[is_choice] for name, weights in agent.actor[-1].state_dict().items()}
    ours, theirs = (sum(map(torch.numel, network.parameters())) for network in (agent, policy))
    ours -= int((~is_choice).sum()) * (settings.hidden_size + 1)
    if ours != theirs or run.blueprint.misfit(model.observation_space, model.action_space):
        raise RuntimeError(
            f"SB3's network has {theirs:,} weights and reads {model.observation_space}, unlike the "
            f"run's, which has {ours:,}. Make {__file__} build what Agent does."
        )
    policy.action_net.load_state_dict(head)
    policy.value_net.load_state_dict(agent.critic[-1].state_dict())
    return model


if __name__ == "__main__":
    train(Run.open(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]))
