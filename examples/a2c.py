"""Train A2C on CartPole or on Doom from pixels, and score it on fresh episodes."""

import argparse
import time
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from tqdm import tqdm

import vecenv
from vecenv.sampling import Rollout, Sampler, evaluate
from vecenv.torch import TorchPolicy, to_torch


@dataclass(frozen=True)
class Settings:
    steps: int
    learning_rate: float = 1e-3
    gamma: float = 0.95
    rollout_steps: int = 8
    entropy_weight: float = 0.01
    reward_scale: float = 1.0


TASKS = {
    "cartpole": Settings(steps=102_400, gamma=0.98, entropy_weight=0, reward_scale=0.05),
    "basic": Settings(steps=71_680, reward_scale=0.01),
    "defend_the_center": Settings(steps=81_920),
}


def make_envs(task: str) -> vecenv.VecEnv:
    if task == "cartpole":
        return vecenv.make("CartPole-v1", 8)
    way = "MOVE" if task == "basic" else "TURN"
    options = {"size": (42, 56), "actions": [[f"{way}_LEFT"], [f"{way}_RIGHT"], ["ATTACK"]]}
    return vecenv.make(f"doom/{task}", 8, frame_skip=4, env_kwargs=options)


class Network(nn.Sequential):
    """From observations to a logit for each action, and a value in the last column."""

    def __init__(self, shape: tuple[int, ...], num_actions: int) -> None:
        if len(shape) == 3:
            standardise = nn.GroupNorm(1, shape[0], affine=False)
            first, second = nn.Conv2d(shape[0], 16, 6, stride=3), nn.Conv2d(16, 32, 3, stride=2)
            layers = [standardise, first, nn.ReLU(), second, nn.ReLU(), nn.Flatten()]
        else:
            layers = [nn.Linear(shape[0], 128), nn.Tanh()]
        super().__init__(*layers, nn.LazyLinear(128), nn.ReLU(), nn.Linear(128, num_actions + 1))

    def forward(self, observations: Tensor) -> tuple[Categorical, Tensor]:
        outputs = super().forward(observations.float())
        return Categorical(logits=outputs[:, :-1], validate_args=False), outputs[:, -1]

    def sample(self, observations: Tensor) -> Tensor:
        return self(observations)[0].sample()

    def value(self, observations: Tensor) -> Tensor:
        return self(observations)[1]


def loss_of(network: Network, rollout: Rollout, settings: Settings, remaining: float) -> Tensor:
    rollout = replace(rollout, rewards=rollout.rewards * settings.reward_scale)
    returns = rollout.returns(settings.gamma, bootstrap=TorchPolicy(network.value))
    # These envs reset on the step after an episode's end. `valid` leaves out those fillers.
    columns = (rollout.observations, rollout.actions, returns.astype(np.float32))
    observations, actions, returns = to_torch([column[rollout.valid] for column in columns])
    choices, values = network(observations)
    # Not normalised: in so small a batch that blows noise up, and the policy collapses.
    advantages = returns - values
    gain = choices.log_prob(actions) * advantages.detach()
    bonus = remaining * settings.entropy_weight * choices.entropy()
    return (0.5 * advantages.square() - gain - bonus).mean()


def train(envs: vecenv.VecEnv, settings: Settings, seed: int) -> Network:
    torch.manual_seed(seed)
    network = Network(envs.single_observation_space.shape, envs.single_action_space.n)
    optimizer = torch.optim.Adam(network.parameters(), eps=1e-5, fused=True)
    sampler = Sampler(envs, TorchPolicy(network.sample), seed=seed)
    stride = settings.rollout_steps * envs.num_envs
    for done in tqdm(range(0, settings.steps, stride), unit_scale=stride, disable=None):
        remaining = 1 - done / settings.steps
        optimizer.param_groups[0]["lr"] = remaining * settings.learning_rate
        optimizer.zero_grad()
        loss_of(network, sampler.steps(settings.rollout_steps), settings, remaining).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        optimizer.step()
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, help="steps to train for (default: the task's)")
    parser.add_argument("--episodes", type=int, default=200, help="episodes to score")
    arguments = parser.parse_args()
    settings = TASKS[arguments.task]
    if arguments.steps is not None:
        settings = replace(settings, steps=arguments.steps)
    if settings.steps < 1 or arguments.episodes < 2 or arguments.seed < 0:
        parser.error("--steps must be at least 1, --episodes 2 and --seed 0")
    torch.set_num_threads(1)  # The other cores are for the envs.

    began = time.perf_counter()
    with make_envs(arguments.task) as envs:
        network = train(envs, settings, arguments.seed)
        print(f"Trained for {settings.steps:,} steps in {time.perf_counter() - began:.0f} s")
        print(evaluate(envs, TorchPolicy(network.sample), arguments.episodes, seed=10_000))


if __name__ == "__main__":
    main()
