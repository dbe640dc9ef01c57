"""Three agents learn to cover three landmarks, with one PPO policy that they all share."""

import argparse
import math

import numpy as np
import torch
from mpe2 import simple_spread_v4
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecNormalize

from vecenv.multiagent import MultiAgentVecEnv, TeamPolicy
from vecenv.multiagent.sb3 import SB3AgentRows
from vecenv.sampling import evaluate

NUM_ENVS = 16
ROLLOUT_STEPS = 50
GAMMA = 0.9
REPORTS = 10
TEST_SEED = 10_000


def make_model(envs: MultiAgentVecEnv, seed: int) -> PPO:
    rows = VecNormalize(SB3AgentRows(envs), norm_obs=False, gamma=GAMMA)
    return PPO(
        "MlpPolicy",
        rows,
        learning_rate=2e-3,
        n_steps=ROLLOUT_STEPS,
        batch_size=600,
        n_epochs=5,
        gamma=GAMMA,
        gae_lambda=0.8,
        policy_kwargs={"activation_fn": torch.nn.ReLU},
        seed=seed,
        device="cpu",
    )


def train(model: PPO, envs: MultiAgentVecEnv, steps: int) -> None:
    rollouts = np.arange(1, math.ceil(steps / (NUM_ENVS * ROLLOUT_STEPS)) + 1)
    for part in np.array_split(rollouts, min(REPORTS, len(rollouts))):
        # SB3 counts a step for each agent.
        model.learn(len(part) * ROLLOUT_STEPS * model.n_envs, reset_num_timesteps=False)
        done = part[-1] * NUM_ENVS * ROLLOUT_STEPS
        print(f"{done:>9,} steps: team return {envs.log().mean_return:.1f}", flush=True)


def print_score(name: str, envs: MultiAgentVecEnv, policy, episodes: int) -> None:
    result = evaluate(envs.joint, TeamPolicy(envs, policy), episodes, seed=TEST_SEED)
    returns = result.returns.sum(axis=1)
    error = returns.std(ddof=1) / math.sqrt(episodes)
    print(f"{name}: team return {returns.mean():.1f} (standard error {error:.1f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=120_000, help="env steps to train for")
    parser.add_argument("--episodes", type=int, default=200, help="episodes to score")
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.episodes < 2 or arguments.seed < 0:
        parser.error("--steps must be at least 1, --episodes 2 and --seed 0")
    torch.set_num_threads(1)  # The other cores are for the envs.

    factories = [simple_spread_v4.parallel_env] * NUM_ENVS
    with MultiAgentVecEnv(factories, autoreset_mode="SameStep") as envs:
        model = make_model(envs, arguments.seed)
        train(model, envs, arguments.steps)
        rng = np.random.default_rng(TEST_SEED)
        policies = {
            "Trained": lambda rows: model.predict(rows, deterministic=True)[0],
            "Standing still": lambda rows: np.zeros(len(rows), int),
            "Random": lambda rows: rng.integers(model.action_space.n, size=len(rows)),
        }
        for name, policy in policies.items():
            print_score(name, envs, policy, arguments.episodes)


if __name__ == "__main__":
    main()
