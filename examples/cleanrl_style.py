"""DQN on CartPole as one hand-written loop, in the style of CleanRL.

A loop like this stores every step as a transition, so it needs same-step autoreset. In the
default mode it would also store a filler that leads from each episode's end to the next start.
"""

import argparse
import copy

import numpy as np
import torch
from torch import nn

import vecenv

NUM_ENVS, BATCH_SIZE, GAMMA, LEARNING_RATE = 8, 128, 0.98, 2e-3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=48_000)
arguments = parser.parse_args()
if arguments.steps < NUM_ENVS or arguments.seed < 0:
    parser.error(f"--steps must be at least {NUM_ENVS} and --seed 0")
rounds = arguments.steps // NUM_ENVS

torch.set_num_threads(1)
torch.manual_seed(arguments.seed)
rng = np.random.default_rng(arguments.seed)
q = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))
target_q = copy.deepcopy(q)
optimizer = torch.optim.Adam(q.parameters(), fused=True)
replay = {
    "observations": np.zeros((rounds, NUM_ENVS, 4), np.float32),
    "actions": np.zeros((rounds, NUM_ENVS), np.int64),
    "rewards": np.zeros((rounds, NUM_ENVS), np.float32),
    "next_observations": np.zeros((rounds, NUM_ENVS, 4), np.float32),
    "terminated": np.zeros((rounds, NUM_ENVS), bool),
}

with vecenv.make("CartPole-v1", NUM_ENVS, autoreset_mode="SameStep") as envs:
    observations, _ = envs.reset(seed=arguments.seed)
    for t in range(rounds):
        with torch.no_grad():
            greedy = q(torch.from_numpy(observations)).argmax(1).numpy()
        explores = rng.random(NUM_ENVS) < max(0.02, 1 - 4 * t / rounds)
        actions = np.where(explores, rng.integers(2, size=NUM_ENVS), greedy)
        replay["observations"][t], replay["actions"][t] = observations, actions

        observations, rewards, terminated, truncated, infos = envs.step(actions)

        replay["rewards"][t], replay["terminated"][t] = rewards, terminated
        replay["next_observations"][t] = observations
        # Where an episode ended, `observations` already shows the next one's start.
        for env_id in np.flatnonzero(terminated | truncated):
            replay["next_observations"][t, env_id] = infos["final_obs"][env_id]

        rows = rng.integers(t + 1, size=BATCH_SIZE), rng.integers(NUM_ENVS, size=BATCH_SIZE)
        batch = {name: torch.from_numpy(column[rows]) for name, column in replay.items()}
        with torch.no_grad():
            # Only termination ends the future. A time limit does not.
            future = target_q(batch["next_observations"]).amax(1) * ~batch["terminated"]
        predicted = q(batch["observations"])[torch.arange(BATCH_SIZE), batch["actions"]]
        loss = nn.functional.mse_loss(predicted, batch["rewards"] + GAMMA * future)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - t / rounds)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if t % 50 == 0:
            target_q.load_state_dict(q.state_dict())

        if (t + 1) % 1000 == 0 or t + 1 == rounds:
            print(f"step {(t + 1) * NUM_ENVS:,}: mean return {envs.log().mean_return:.1f}")
