"""Train PPO on CartPole or on Doom from pixels, and save the weights, the curve and a video."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor, nn
from tqdm import tqdm

import vecenv
from vecenv.sampling import PolicyOutput, Rollout, Sampler, WorkerSampler, evaluate
from vecenv.torch import TorchPolicy, to_torch


@dataclass(frozen=True)
class Settings:
    steps: int
    learning_rate: float = 1e-3
    gamma: float = 0.95
    gae_lambda: float = 0.9
    rollout_steps: int = 32
    minibatch_size: int = 64
    epochs: int = 3
    clip: float = 0.2
    entropy_weight: float = 0.01
    reward_scale: float = 1.0


NUM_ENVS = 8
TEST_SEED = 10_000
TASKS = {
    # With a shorter horizon, some seeds never learn to keep the cart from drifting away.
    "cartpole": Settings(
        steps=61_440,
        gamma=0.99,
        gae_lambda=0.95,
        rollout_steps=64,
        minibatch_size=128,
        epochs=6,
        entropy_weight=0,
        reward_scale=0.02,
    ),
    "basic": Settings(steps=30_720, reward_scale=0.01),
    "defend_the_center": Settings(steps=61_440),
}
DOOM_ACTIONS = {
    "basic": [["MOVE_LEFT"], ["MOVE_RIGHT"], ["ATTACK"]],
    "defend_the_center": [["TURN_LEFT"], ["TURN_RIGHT"], ["ATTACK"]],
}


def make_envs(task: str, num_envs: int = NUM_ENVS, **keywords: Any) -> vecenv.VecEnv:
    keywords["autoreset_mode"] = "SameStep"
    if task == "cartpole":
        return vecenv.make("CartPole-v1", num_envs, render_mode="rgb_array", **keywords)
    options = {"size": (42, 56), "actions": DOOM_ACTIONS[task]}
    return vecenv.make(f"doom/{task}", num_envs, frame_skip=4, env_kwargs=options, **keywords)


@contextmanager
def without_onednn() -> Iterator[None]:
    torch.backends.mkldnn.enabled = False
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = True


class Agent(nn.Module):
    """An actor and a critic on one body: a small CNN for pictures, an MLP for vectors."""

    def __init__(self, observation_shape: tuple[int, ...], num_actions: int) -> None:
        super().__init__()
        if len(observation_shape) == 3:
            self.body = nn.Sequential(
                nn.GroupNorm(1, observation_shape[0], affine=False),  # Doom is dark: standardise.
                *(nn.Conv2d(observation_shape[0], 16, 6, stride=3), nn.ReLU()),
                *(nn.Conv2d(16, 32, 3, stride=2), nn.ReLU()),
                *(nn.Flatten(), nn.LazyLinear(128), nn.ReLU()),
            )
        else:
            self.body = nn.Sequential(nn.LazyLinear(64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())
        width = self.body(torch.zeros(1, *observation_shape)).shape[1]
        self.actor, self.critic = nn.Linear(width, num_actions), nn.Linear(width, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                gain = {self.actor: 0.01, self.critic: 1.0}.get(layer, 2**0.5)
                nn.init.orthogonal_(layer.weight, gain)
                nn.init.zeros_(layer.bias)
        self.to(memory_format=torch.channels_last)  # A CPU's convolutions are faster that way.

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of each action, and the value."""
        features = self.body(observations.float())
        return self.actor(features).log_softmax(1), self.critic(features)[:, 0]

    def explore(self, observations: Tensor) -> PolicyOutput:
        # On a few rows, the overhead of oneDNN and of torch.distributions exceeds the arithmetic.
        with torch.inference_mode(), without_onednn():
            log_probs, values = self(observations)
            actions = log_probs.exp().multinomial(1)
            chosen = log_probs.gather(1, actions)[:, 0]
        return PolicyOutput(actions[:, 0], {"log_probs": chosen, "values": values})

    def value(self, observations: Tensor) -> Tensor:
        return self(observations)[1]


def make_agent(envs: VectorEnv) -> Agent:
    return Agent(envs.single_observation_space.shape, envs.single_action_space.n)


def update(
    agent: Agent,
    optimizer: torch.optim.Optimizer,
    rollout: Rollout,
    settings: Settings,
    progress: float,
) -> None:
    """Learn from one rollout of `agent.explore`. `progress`, from 0 to 1, lowers the rate."""
    optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - progress)
    rollout = replace(rollout, rewards=rollout.rewards * settings.reward_scale)
    values = rollout.extras["values"]
    advantages = rollout.advantages(
        values, TorchPolicy(agent.value), settings.gamma, settings.gae_lambda
    )
    targets = (advantages + values).astype(np.float32)
    advantages = ((advantages - advantages.mean()) / (advantages.std() + 1e-8)).astype(np.float32)
    # Drawn from torch's generator, so that it is the only one to seed and to save.
    rng = np.random.default_rng(torch.randint(2**31, ()).item())

    for _ in range(settings.epochs):
        for batch in rollout.minibatches(
            settings.minibatch_size, rng, advantages=advantages, targets=targets
        ):
            observations, actions, old = to_torch((batch.observations, batch.actions, batch.extras))
            log_probs, new_values = agent(observations)
            ratio = (log_probs.gather(1, actions[:, None])[:, 0] - old["log_probs"]).exp()
            clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
            gain = torch.min(ratio * old["advantages"], clipped * old["advantages"])
            value_error = (new_values - old["targets"]).square()
            entropy = -(log_probs.exp() * log_probs).sum(1)
            loss = 0.5 * value_error - gain - settings.entropy_weight * entropy
            optimizer.zero_grad()
            loss.mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


def train(envs: vecenv.VecEnv, settings: Settings, seed: int) -> Agent:
    torch.manual_seed(seed)
    agent = make_agent(envs)
    optimizer = torch.optim.Adam(agent.parameters(), eps=1e-5, fused=True)
    sampler = WorkerSampler(envs, TorchPolicy(agent.explore), seed=seed)
    stride = settings.rollout_steps * envs.num_envs
    sampler.steps_async(settings.rollout_steps)
    for done in tqdm(range(0, settings.steps, stride), unit_scale=stride, disable=None):
        rollout = sampler.steps_wait()
        if done + stride < settings.steps:  # The workers play on, one update behind.
            sampler.set_weights(agent.state_dict())
            sampler.steps_async(settings.rollout_steps)
        update(agent, optimizer, rollout, settings, done / settings.steps)
    return agent


def print_score(name: str, envs: vecenv.VecEnv, policy: Callable[..., Any], episodes: int) -> None:
    result = evaluate(envs, policy, episodes, seed=TEST_SEED)
    line = "{}: mean return {:.1f} over {} fresh episodes (95% interval {:.1f} to {:.1f})"
    line = line.format(name, result.mean, episodes, *result.confidence_interval)
    extras = envs.log().extras
    print(f"{line}, {np.mean(extras['kills']):.2f} kills" if "kills" in extras else line)


def score_and_record(task: str, agent: Agent, episodes: int, video: Path) -> None:
    policy, rng = TorchPolicy(agent.explore), np.random.default_rng(TEST_SEED)
    with make_envs(task) as envs:
        choose = partial(rng.integers, envs.single_action_space.n)
        print_score("Trained", envs, policy, episodes)
        print_score("Random", envs, lambda rows: choose(size=len(rows)), episodes)
        shown, steps = ([0], 200) if task == "cartpole" else ([0, 1, 2, 3], 100)
        with vecenv.VideoRecorder(envs, video, env_ids=shown) as recorder:
            Sampler(recorder, policy, seed=TEST_SEED).steps(steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, help="steps to train for (default: the task's)")
    parser.add_argument("--episodes", type=int, default=200, help="episodes to score")
    parser.add_argument("--out", type=Path, help="a folder for the results (default: out/TASK)")
    arguments = parser.parse_args()
    task, out = arguments.task, arguments.out or Path("out", arguments.task)
    steps = TASKS[task].steps if arguments.steps is None else arguments.steps
    if steps < 1 or arguments.episodes < 2 or arguments.seed < 0:
        parser.error("--steps must be at least 1, --episodes 2 and --seed 0")
    torch.set_num_threads(1)  # The other cores are for the envs.
    torch.set_flush_denormal(True)  # Adam's moments for dead units decay to these, which are slow.

    began = time.perf_counter()
    # Forked workers need not import torch again.
    with make_envs(task, log_dir=out / "logs", context="fork") as envs:
        agent = train(envs, replace(TASKS[task], steps=steps), arguments.seed)
    print(f"Trained for {steps:,} steps in {time.perf_counter() - began:.0f} s", flush=True)
    torch.save(agent.state_dict(), out / "weights.pt")
    score_and_record(task, agent, arguments.episodes, out / "agent.mp4")
    print(f"Wrote {out / 'weights.pt'} and {out / 'agent.mp4'}", flush=True)
    plot = [sys.executable, "-m", "vecenv", "plot", out / "logs", "--out", out / "curve.png"]
    if status := subprocess.call(plot):
        sys.exit(status)


if __name__ == "__main__":
    main()
