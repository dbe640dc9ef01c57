import subprocess
import zlib

import numpy as np
import pytest

from tests.doom.support import SCENARIOS

needs_namespaces = pytest.mark.skipif(
    subprocess.run(["unshare", "-Urn", "true"], capture_output=True).returncode != 0,
    reason="Linux refuses user namespaces here",
)


def write_arena(path, settings, scenario="multi_duel"):
    text = (SCENARIOS / f"{scenario}.cfg").read_text()
    path.write_text(f"{text}\ndoom_scenario_path = {SCENARIOS}/{scenario}.wad\n{settings}\n")
    return path


def random_match(env, seed, steps=10_000, **reset_options):
    """What the reset returned, then each step's result under seeded random actions."""
    for number, agent in enumerate(env.possible_agents):
        env.action_space(agent).seed(10 * seed + number)
    results = [env.reset(seed=seed, **reset_options)]
    while env.agents and len(results) <= steps:
        results.append(env.step({agent: env.action_space(agent).sample() for agent in env.agents}))
    return results


def checksums(results):
    return [[zlib.crc32(frame) for frame in result[0].values()] for result in results]


def play_batches(envs, steps, first=0):
    """Observations, rewards and flags. The actions depend only on the number of the step."""
    results = []
    for step in range(first, first + steps):
        generator = np.random.default_rng(step)
        actions = {
            agent: generator.integers(envs.single_action_space(agent).n, size=envs.num_envs)
            for agent in envs.possible_agents
        }
        results.append(envs.step(actions)[:4])
    return results
