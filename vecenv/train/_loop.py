"""The training loop, which can be stopped and resumed without changing its result."""

import contextlib
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from vecenv import VecEnv, VecEnvError
from vecenv.sampling import Rollout, Sampler, WorkerSampler
from vecenv.train._agent import Agent
from vecenv.train._learner import Learner
from vecenv.train._report import History, Progress
from vecenv.train._run import Run, claimed
from vecenv.train._settings import Request, Settings, checked_overrides, choose_settings
from vecenv.train._spaces import inputs_of, output_of

MakeEnvs = Callable[..., VecEnv]
"""Takes the settings, the number of envs, and keywords of `vecenv.make`."""


class Outcome(NamedTuple):
    run: Run
    steps: int
    curve: list[list[float]]
    stopped_by: int | None
    """The number of the signal, if the run is not finished."""


def train(folder: Path, request: Request, make_envs: MakeEnvs) -> Outcome:
    request = replace(request, overrides=checked_overrides(request.overrides))
    run = Run.resumed(folder, request)
    saved = run.load("resume.pt") if run and (folder / "resume.pt").exists() else None
    if run and saved and saved["steps"] >= run.settings.steps:
        return Outcome(run, saved["steps"], saved["history"]["curve"], None)
    settings = run.settings if run else choose_settings(request)
    _check_device(settings.device)
    torch.set_num_threads(1)  # Until the workers have forked.
    torch.set_flush_denormal(True)  # Adam's moments for dead units decay to these, which are slow.
    with contextlib.ExitStack() as stack:
        stack.enter_context(claimed(folder))
        keywords = _vector_keywords(settings) | {"log_dir": folder / "logs"}
        envs = stack.enter_context(make_envs(settings, settings.num_envs, **keywords))
        if run:
            run.check_spaces(envs)
        else:
            run = _new_run(folder, request, envs)
            run.write()
        torch.set_num_threads(run.settings.threads)
        training = _Training(run, envs)
        if saved:
            training.resume(saved)
        return training.play_and_learn(stack.enter_context(_stop_signals()))


class _Training:
    def __init__(self, run: Run, envs: VecEnv) -> None:
        self._run, self._envs, settings = run, envs, run.settings
        torch.manual_seed(settings.seed)
        self._agent = Agent(run.inputs, run.output, settings)
        self._sampler: Sampler | WorkerSampler
        if settings.sampling == "workers":
            self._sampler = WorkerSampler(envs, self._agent.policy(), seed=settings.seed)
        else:
            self._sampler = Sampler(envs, self._agent.policy(settings.device), seed=settings.seed)
        self._learner = Learner(self._agent.to(settings.device), settings)
        self._history = History()
        self._steps = 0
        self._playing = self._best = self._copy_weights()
        """The workers play the next rollout with the weights from before the last update."""
        self._best_return = -math.inf
        self._verifies = True
        """The first checkpoint only: verifying takes a second set of envs."""

    def play_and_learn(self, stops: list[int]) -> Outcome:
        settings, saved_at, is_last = self._run.settings, -math.inf, False
        self._ask_for_rollout()
        with contextlib.closing(Progress(self._run, self._steps)) as progress:
            while not is_last:
                rollout = self._wait_for_rollout()
                steps = self._steps + rollout.valid.size
                self._history.add(self._envs.log(), steps, settings.steps)
                self._keep_if_best()
                is_last = steps >= settings.steps or bool(stops)
                is_due = is_last or time.monotonic() - saved_at >= settings.save_seconds
                place = self._place() if is_due else None  # Only now are the envs at rest.
                self._playing = self._copy_weights()
                if not is_last:
                    self._ask_for_rollout()
                losses = self._learner.update(rollout, self._steps)
                self._steps = steps
                if place is not None:
                    self._save(place)
                    saved_at = time.monotonic()
                progress.show(steps, self._history.means(), losses)
        stopped_by = stops[0] if self._steps < settings.steps else None
        return Outcome(self._run, self._steps, self._history.curve, stopped_by)

    def _ask_for_rollout(self) -> None:
        if isinstance(self._sampler, WorkerSampler):
            self._sampler.set_weights(self._playing)
            self._sampler.steps_async(self._run.settings.rollout_steps)

    def _wait_for_rollout(self) -> Rollout:
        if isinstance(self._sampler, WorkerSampler):
            return self._sampler.steps_wait()
        seeds = np.random.SeedSequence([self._run.settings.seed, self._steps])
        torch.manual_seed(int(seeds.generate_state(1)[0]))  # So that no generator needs saving.
        return self._sampler.steps(self._run.settings.rollout_steps)

    def _copy_weights(self) -> dict[str, torch.Tensor]:
        return {name: t.to("cpu", copy=True) for name, t in self._agent.state_dict().items()}

    def _keep_if_best(self) -> None:
        if not self._history.is_settled:
            self._best = self._playing
        elif (recent := self._history.means()["return"]) >= self._best_return:
            self._best, self._best_return = self._playing, recent

    def _place(self) -> dict[str, Any]:
        """Where the envs and the sampler stand, or nothing if the envs cannot be saved now."""
        with tempfile.NamedTemporaryFile() as file:
            if self._verifies:
                self._verify(file.name)
            try:
                self._envs.save_state(file.name)
            except (VecEnvError, TypeError, ValueError) as error:
                return {"why_not": str(error)}
            checkpoint = torch.from_numpy(np.fromfile(file.name, np.uint8))
        return {"envs": checkpoint, "sampler": self._sampler.state_dict()}

    def _verify(self, path: str) -> None:
        self._verifies = False
        try:
            self._envs.save_state(path, verify=True)
        except (VecEnvError, TypeError, ValueError) as error:
            cause = str(error).replace(path, "the checkpoint").removesuffix(" No file was changed.")
            print(
                "If this run is stopped, its weights will resume, but its envs may have to begin "
                f"new episodes. The cause: {cause}",
                file=sys.stderr,
            )

    def _save(self, place: dict[str, Any]) -> None:
        weights = self._copy_weights()
        self._run.save("latest.pt", weights)
        self._run.save("best.pt", self._best)
        state = {
            "steps": self._steps,
            "weights": {"latest": weights, "playing": self._playing, "best": self._best},
            "best_return": self._best_return,
            "learner": self._learner.state_dict(),
            "history": vars(self._history),
            "place": place,
        }
        self._run.save("resume.pt", state)

    def resume(self, state: dict[str, Any]) -> None:
        self._steps, self._best_return = state["steps"], state["best_return"]
        self._verifies = False
        self._agent.load_state_dict(state["weights"]["latest"])
        self._playing, self._best = state["weights"]["playing"], state["weights"]["best"]
        self._learner.load_state_dict(state["learner"])
        vars(self._history).update(state["history"])
        print(f"Resuming at step {self._steps:,}", file=sys.stderr)
        place = state["place"]
        why_not = place.get("why_not")
        if why_not is None:
            with tempfile.NamedTemporaryFile() as file:
                place["envs"].numpy().tofile(file.name)
                try:
                    self._sampler.resume(self._envs.load_state(file.name)[0], place["sampler"])
                    return
                except VecEnvError as error:
                    why_not = str(error)
        print(
            "The weights are resumed, but the envs begin new episodes, so this run will differ "
            f"from one that was never stopped. The cause: {why_not}",
            file=sys.stderr,
        )
        self._sampler.resume(self._envs.reset(seed=self._run.settings.seed + self._steps)[0])


def _vector_keywords(settings: Settings) -> dict[str, Any]:
    keywords = {
        "autoreset_mode": "SameStep",
        "max_restarts": settings.max_restarts,
        "journal": True,
    }
    workers, cores = settings.workers, len(os.sched_getaffinity(0))
    if settings.nodes:
        return keywords | {"num_nodes": settings.nodes, "num_workers": workers or None}
    if not workers and cores > 4 and settings.device == "cpu":  # The learner needs some too.
        workers = min(cores // 2, settings.num_envs)
    # Forked workers need not import torch again. CUDA does not survive a fork.
    context = "fork" if settings.device == "cpu" else None
    return keywords | {"num_workers": workers or None, "context": context}


def _new_run(folder: Path, request: Request, envs: VecEnv) -> Run:
    """The counts of workers and threads change a run's draws and rounding, so they are stored."""
    inputs = list(inputs_of(envs.single_observation_space))
    output = output_of(envs.single_action_space)
    kinds = ["continuous"] * (output.kind == "continuous")
    kinds += ["pixels"] * any(leaf.kind == "image" for leaf in inputs)
    settings = choose_settings(request, kinds)
    workers, cores = len(envs.worker_pids), len(os.sched_getaffinity(0))
    spare_cores = cores if settings.nodes else cores - workers
    threads = settings.threads or (min(max(spare_cores, 1), 8) if "pixels" in kinds else 1)
    return Run(folder, request, replace(settings, workers=workers, threads=threads), inputs, output)


def _check_device(name: str) -> None:
    try:
        torch.zeros(1, device=name).item()
    except (AssertionError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f"torch cannot use the device {name!r}: {reason}. Try --device cpu."
        ) from None


@contextlib.contextmanager
def _stop_signals() -> Iterator[list[int]]:
    """Notes Ctrl-C and SIGTERM. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    earlier = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
