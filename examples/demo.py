"""Play 8 games of Doom at once, save their screens, and compare the speed with Gymnasium's."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

import vecenv

ENV, NUM_ENVS, FRAME_SKIP = "doom/defend_the_center", 8, 4


def play(steps: int, picture_path: Path) -> None:
    with vecenv.make(ENV, NUM_ENVS, frame_skip=FRAME_SKIP, env_kwargs={"color": True}) as envs:
        envs.reset(seed=0)
        envs.action_space.seed(0)
        ended = np.zeros(NUM_ENVS, bool)
        with tqdm(total=steps, desc=f"{ENV} x{NUM_ENVS}", unit=" steps") as bar:
            while bar.n < steps:
                # An env whose episode has ended spends this call on its reset, which is no step.
                bar.update(min(int((~ended).sum()), steps - bar.n))
                _, _, terminated, truncated, _ = envs.step(envs.action_space.sample())
                ended = terminated | truncated
        stats, picture = envs.log(), envs.render_tiled()

    print(f"{stats.episodes} episodes of random play")
    if stats.episodes:
        print(f"  mean return {stats.mean_return:6.2f}")
        print(f"  mean length {stats.mean_length:6.2f} steps")
        print(f"  mean kills  {np.mean(stats.extras['kills']):6.2f}")
    picture_path.parent.mkdir(parents=True, exist_ok=True)
    picture_path.write_bytes(cv2.imencode(picture_path.suffix, picture[..., ::-1])[1].tobytes())
    print(f"Saved the {NUM_ENVS} screens to {picture_path}")


def compare(seconds: float) -> None:
    """`vecenv bench` gives each engine the same env and skip, in short alternating turns."""
    print(
        f"\nTiming each engine on this scenario, in gray, for about {seconds:g} s in all...",
        flush=True,
    )
    options = f"--num-envs {NUM_ENVS} --frame-skip {FRAME_SKIP} --seconds {seconds} --json"
    command = [sys.executable, "-m", "vecenv", "bench", ENV, *options.split()]
    engines = json.loads(subprocess.check_output(command))["engines"]
    print(f"{'':16}{'steps/s':>10}{'frames/s':>10}")
    for name in ("vecenv", "AsyncVectorEnv", "SyncVectorEnv"):
        speed = engines[name]
        print(f"{name:16}{speed['steps_per_second']:10,.0f}{speed['frames_per_second']:10,.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000, help="steps to play, over all games")
    parser.add_argument("--seconds", type=float, default=8, help="time for the comparison")
    parser.add_argument("--out", type=Path, default=Path("out/demo.png"), help="the picture")
    arguments = parser.parse_args()
    if arguments.steps < 1 or not arguments.seconds > 0:
        parser.error("--steps and --seconds must be above 0")
    if arguments.out.suffix.lower() not in (".png", ".jpg"):
        parser.error("--out must end in .png or .jpg")
    play(arguments.steps, arguments.out)
    compare(arguments.seconds)


if __name__ == "__main__":
    main()
