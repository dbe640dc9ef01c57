"""Record the Doom agents that ppo.py trained, side by side, as a GIF small enough for a README."""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from ppo import DOOM_ACTIONS, TEST_SEED, make_agent, make_envs

from vecenv.torch import TorchPolicy

STEPS, COLORS = 72, 48


def play(task: str, weights: Path) -> np.ndarray:
    """One picture for each step, across as many episodes as fit."""
    with make_envs(task, 1) as envs:
        agent = make_agent(envs)
        agent.load_state_dict(torch.load(weights))
        policy = TorchPolicy(agent.explore)
        observations, _ = envs.reset(seed=TEST_SEED)
        pictures = []
        for _ in range(STEPS):
            pictures.append(envs.render_tiled())
            observations, *_ = envs.step(policy(observations).actions)
    return np.stack(pictures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for task in DOOM_ACTIONS:
        parser.add_argument(task, type=Path, help=f"the weights.pt of `ppo.py {task}`")
    parser.add_argument("--out", type=Path, default=Path("out/agents.gif"))
    arguments = parser.parse_args()
    weights = {task: getattr(arguments, task) for task in DOOM_ACTIONS}
    for task, path in weights.items():
        if not path.is_file():
            parser.error(f"{path} is not a file. Pass the weights.pt that `ppo.py {task}` wrote.")
    torch.manual_seed(TEST_SEED)

    pictures = np.concatenate([play(task, path) for task, path in weights.items()], axis=2)
    # One small palette for the whole clip, with no dithering, keeps the file small.
    palette = Image.fromarray(np.vstack(pictures)).quantize(COLORS, Image.Quantize.MAXCOVERAGE)
    first, *rest = [
        Image.fromarray(picture).quantize(palette=palette, dither=Image.Dither.NONE)
        for picture in pictures
    ]
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    first.save(arguments.out, "GIF", save_all=True, append_images=rest, duration=110, loop=0)
    print(f"Wrote {arguments.out} ({arguments.out.stat().st_size / 1000:.0f} kB)")


if __name__ == "__main__":
    main()
