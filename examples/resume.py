"""PPO that survives Ctrl-C. Run the same command again, and it ends as if never stopped."""

import argparse
import signal
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from ppo import TASKS, make_agent, make_envs, update

import vecenv
from vecenv.sampling import Sampler
from vecenv.torch import TorchPolicy


class Run:
    """Everything that decides what happens next."""

    def __init__(self, envs: vecenv.VecEnv, task: str, steps: int, seed: int) -> None:
        torch.manual_seed(seed)
        self.command = f"{task} --steps {steps} --seed {seed}"
        self.settings = replace(TASKS[task], steps=steps)
        self.envs = envs
        self.agent = make_agent(envs)
        self.optimizer = torch.optim.Adam(self.agent.parameters(), eps=1e-5, fused=True)
        self.sampler = Sampler(envs, TorchPolicy(self.agent.explore), seed=seed)
        self.done = 0

    def advance(self) -> None:
        rollout = self.sampler.steps(self.settings.rollout_steps)
        update(self.agent, self.optimizer, rollout, self.settings, self.done / self.settings.steps)
        self.done += rollout.valid.size

    def save(self, out: Path) -> None:
        # One rename publishes both files, so a kill cannot leave half a checkpoint.
        partial = out / "partial"
        partial.mkdir(exist_ok=True)
        self.envs.save_state(partial / "envs.checkpoint")
        state = {
            "command": self.command,
            "done": self.done,
            "agent": self.agent.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "sampler": self.sampler.state_dict(),
            "rng": torch.get_rng_state(),
        }
        torch.save(state, partial / "learner.pt")
        partial.rename(out / f"step-{self.done:012}")

    def load(self, folder: Path) -> None:
        state = torch.load(folder / "learner.pt")
        if state["command"] != self.command:
            sys.exit(f"{folder} is from `{state['command']}`. Run that, or pick another --out.")
        observations, _ = self.envs.load_state(folder / "envs.checkpoint")
        self.done = state["done"]
        self.agent.load_state_dict(state["agent"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.sampler.resume(observations, state["sampler"])
        torch.set_rng_state(state["rng"])


def defer_ctrl_c() -> threading.Event:
    """Make the first Ctrl-C set a flag, since it could land mid-update. A second one stops now."""
    pressed = threading.Event()

    def on_press(*_: Any) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, on_press)
    return pressed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=30_720)
    parser.add_argument("--out", type=Path, default=Path("out/resume"), help="for checkpoints")
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.seed < 0:
        parser.error("--steps must be at least 1 and --seed 0")
    out = arguments.out
    out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)

    with make_envs(arguments.task, journal=True) as envs:
        run = Run(envs, arguments.task, arguments.steps, arguments.seed)
        if checkpoints := sorted(out.glob("step-*")):
            run.load(checkpoints[-1])
            print(f"Resuming at step {run.done:,}")
        ctrl_c = defer_ctrl_c()
        while run.done < arguments.steps:
            run.advance()
            if ctrl_c.is_set():
                run.save(out)
                print(f"Stopped at step {run.done:,}. Run the same command to go on.")
                sys.exit(130)
            if (stats := envs.log()).episodes:
                print(f"step {run.done:,}: mean return {stats.mean_return:.1f}", flush=True)
    torch.save(run.agent.state_dict(), out / "weights.pt")
    print(f"Wrote {out / 'weights.pt'}")


if __name__ == "__main__":
    main()
