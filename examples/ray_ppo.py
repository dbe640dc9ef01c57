"""Train the PPO of ppo.py with the policy running beside the envs, on every node of a cluster.

With RAY_ADDRESS set this uses that cluster. Without it, a local Ray starts.
"""

import argparse
from dataclasses import replace
from functools import partial

import gymnasium
import ppo
import torch
from cloudpickle import register_pickle_by_value

from vecenv.cluster import RaySampler
from vecenv.torch import TorchPolicy


def main() -> None:
    settings = ppo.TASKS["cartpole"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=settings.steps)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    settings = replace(settings, steps=arguments.steps)
    register_pickle_by_value(ppo)  # Other nodes may not have that file.
    torch.set_num_threads(1)
    torch.manual_seed(arguments.seed)

    agent = ppo.Agent((4,), 2)
    optimizer = torch.optim.Adam(agent.parameters(), eps=1e-5, fused=True)
    factories = [partial(gymnasium.make, "CartPole-v1")] * ppo.NUM_ENVS
    stride = settings.rollout_steps * ppo.NUM_ENVS
    with RaySampler(factories, TorchPolicy(agent.explore), seed=arguments.seed) as sampler:
        for done in range(0, settings.steps, stride):
            version = sampler.set_weights(agent.state_dict())
            for part in sampler.steps(settings.rollout_steps):
                ppo.update(agent, optimizer, part.rollout, settings, done / settings.steps)
            if version % 10 == 0:
                print(f"version {version}: mean return {sampler.log().mean_return:.1f}", flush=True)

    with ppo.make_envs("cartpole") as envs:
        ppo.print_score("Trained", envs, TorchPolicy(agent.explore), episodes=20)


if __name__ == "__main__":
    main()
