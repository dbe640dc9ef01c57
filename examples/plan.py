"""The cross-entropy method plans HalfCheetah's every step from a snapshot, with no training."""

import argparse
import time

import numpy as np

import vecenv

CANDIDATES, ELITES, ROUNDS = 32, 4, 2
HORIZON = 10
SPREAD = 0.7


def plan(
    futures: vecenv.VecEnv, root: vecenv.Snapshot, mean: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Improve `mean`, a sequence of actions, by playing variations of it from `root`."""
    spread = np.full_like(mean, SPREAD)
    for _ in range(ROUNDS):
        candidates = rng.normal(mean, spread, (CANDIDATES, *mean.shape)).clip(-1, 1)
        futures.restore(root)
        returns = sum(futures.step(actions)[1] for actions in candidates.swapaxes(0, 1))
        elites = candidates[np.argsort(returns)[-ELITES:]]
        mean, spread = elites.mean(0), elites.std(0)
    return mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--steps", type=int, choices=range(1, 1001), metavar="1..1000", default=1000
    )
    arguments = parser.parse_args()
    rng, began = np.random.default_rng(arguments.seed), time.monotonic()
    with (
        vecenv.make("HalfCheetah-v5", 1, journal=True, num_workers=0) as real,
        vecenv.make("HalfCheetah-v5", CANDIDATES, journal=True) as futures,
    ):
        real.reset(seed=arguments.seed)
        [start] = real.snapshot()
        mean, planned = np.zeros((HORIZON, *real.single_action_space.shape)), 0.0
        for _ in range(arguments.steps):
            [root] = real.snapshot()
            mean = plan(futures, root, mean, rng)
            planned += real.step(mean[:1])[1][0]
            mean = np.vstack([mean[1:], np.zeros_like(mean[:1])])
        print(f"Planning: return {planned:.1f}, in {time.monotonic() - began:.0f} s")

        real.restore(start)
        real.action_space.seed(arguments.seed)
        random = sum(real.step(real.action_space.sample())[1][0] for _ in range(arguments.steps))
        print(f"Random play: return {random:.1f}")


if __name__ == "__main__":
    main()
