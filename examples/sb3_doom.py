"""Train Stable-Baselines3's PPO on Doom `basic`, with SB3VecEnv in place of SubprocVecEnv."""

import argparse
import time
from functools import partial
from pathlib import Path

import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

import vecenv
from vecenv.doom import DoomEnv
from vecenv.sampling import evaluate
from vecenv.sb3 import SB3VecEnv

# The workers import only what this needs, so they load neither SB3 nor torch.
make_env = partial(
    DoomEnv, "basic", size=(42, 56), actions=[["MOVE_LEFT"], ["MOVE_RIGHT"], ["ATTACK"]]
)


class SmallCNN(BaseFeaturesExtractor):
    """With SB3's default CNN, a CPU would spend most of its time on updates."""

    def __init__(self, observation_space: spaces.Box) -> None:
        super().__init__(observation_space, features_dim=128)
        self.layers = nn.Sequential(
            nn.GroupNorm(1, 1, affine=False),
            nn.Conv2d(1, 16, 6, stride=3),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 6 * 8, self.features_dim),
            nn.ReLU(),
        )

    def forward(self, observations: Tensor) -> Tensor:
        return self.layers(observations)


def train(steps: int, seed: int, out: Path) -> PPO:
    env_fns = [partial(make_env, reward_scale=0.01)] * 8
    with SB3VecEnv(env_fns, frame_skip=4, log_dir=out / "logs") as envs:
        model = PPO(
            "CnnPolicy",
            envs,
            learning_rate=lambda remaining: 1e-3 * max(remaining, 0),
            n_steps=32,
            n_epochs=3,
            gamma=0.95,
            gae_lambda=0.9,
            ent_coef=0.01,
            policy_kwargs={"features_extractor_class": SmallCNN, "net_arch": []},
            seed=seed,
            device="cpu",
        )
        return model.learn(steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=30_720)
    parser.add_argument("--episodes", type=int, default=200, help="episodes to score")
    parser.add_argument("--out", type=Path, default=Path("out/sb3"), help="for the model and logs")
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.episodes < 2 or arguments.seed < 0:
        parser.error("--steps must be at least 1, --episodes 2 and --seed 0")
    torch.set_num_threads(1)

    began = time.perf_counter()
    model = train(arguments.steps, arguments.seed, arguments.out)
    print(f"Trained for {model.num_timesteps:,} steps in {time.perf_counter() - began:.0f} s")
    model.save(arguments.out / "model.zip")
    with vecenv.make(make_env, 8, frame_skip=4) as envs:
        print(evaluate(envs, lambda rows: model.predict(rows)[0], arguments.episodes, seed=10_000))


if __name__ == "__main__":
    main()
