"""Searching for the fastest env count, worker count, threads and `recv` size."""

import contextlib
import functools
import logging
import math
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vecenv._bench.race import SLICE_SECONDS, Contender, Standings, Stepper, race
from vecenv._bench.records import MOSTLY_BLOCKED
from vecenv._core.errors import reraise_interrupt
from vecenv._core.system import usable_cores
from vecenv._vector.make import make

# Which setting wins a race of `tune`, and why one that shows more steps a second may lose.

# A challenger costs memory or simplicity, so it has to win by more than the noise.
_MARGIN = 1.05


class Trial(NamedTuple):
    """One setting that was timed. A `recv_size` of `num_envs` stands for plain `step`."""

    num_envs: int
    num_workers: int
    recv_size: int
    steps_per_second: float
    threads: int = 1


class Defeat(NamedTuple):
    """A setting's last race: who won it, and the setting's speed as a multiple of the winner's."""

    winner: Trial
    ratio: float


def winner_of(standings: Standings, challengers: Sequence[str], champion: str | None) -> str:
    """The first challenger is plain `step`, which the others have to beat by the margin too."""
    lock_step = challengers[0]
    ahead = list(challengers)
    if champion is not None:
        ahead = [name for name in ahead if standings.ratio(name, champion) >= _MARGIN]
        if not ahead:
            return champion
    fastest = max(ahead, key=lambda name: standings.ratio(name, lock_step))
    is_close = lock_step in ahead and not standings.ratio(fastest, lock_step) >= _MARGIN
    return lock_step if is_close else fastest


def why_not_best(trial: Trial, defeat: Defeat, best: Trial) -> str:
    winner, ratio = defeat
    way = "step()" if winner.recv_size == winner.num_envs else f"recv size {winner.recv_size}"
    setting = f"{winner.num_envs} envs, {winner.num_workers} workers and {way}"
    rival = "the best" if winner == best else setting
    if ratio >= _MARGIN:
        note = (
            f"Led {rival} by {ratio - 1:.1%}, but not every setting of that race: try more seconds."
        )
    elif ratio >= 1:
        note = (
            f"Led {rival} by {ratio - 1:.1%} round by round, short of the {_MARGIN - 1:.0%} needed."
        )
    elif ratio >= 0:
        note = f"Trailed {rival} by {1 - ratio:.1%} round by round."
    else:
        note = f"Could not be compared with {rival}, which made no steps: try more seconds."
    if winner != best:
        note += " That setting was beaten later."
    if trial[:2] != best[:2]:
        return f"{note} Its steps/s and the best's are from different races, and machines drift."
    return f"{note} The machine's speed changed between rounds." if ratio < 1 else note


# The search.

_ROUNDS = 3
_SLICES_PER_BUDGET = 150
_SECONDS_TO_SEE_WAITS = 0.2
_NO_LOSS = 0.8


@dataclass(frozen=True)
class Tuning:
    """What `tune` found. Printing it gives a table.

    Attributes:
        keywords: For `vecenv.make(env, **keywords)`: `num_envs`, `num_workers`, `threads` if
            the envs wait, and those that were passed to `tune`.
        recv_size: The best `batch_size` for `recv`. When it equals `num_envs`, use `step`.
        steps_per_second: Real transitions a second with these settings and random actions.
        trials: Every setting that was timed, in order.
        notes: For each trial with more steps a second than the best, why it did not win.
    """

    keywords: dict[str, Any]
    recv_size: int
    steps_per_second: float
    trials: tuple[Trial, ...]
    notes: dict[Trial, str] = field(default_factory=dict)

    def __str__(self) -> str:
        best = (self.keywords["num_envs"], self.keywords["num_workers"], self.recv_size)
        threads = self.keywords.get("threads", 1)
        shows_threads = any(trial.threads > 1 for trial in self.trials)
        column = f"{'threads':>9}" * shows_threads
        lines = [f"{'envs':>6}{'workers':>9}{column}{'recv size':>11}{'steps/s':>12}"]
        marks = {trial: f"({number})" for number, trial in enumerate(self.notes, 1)}
        for trial in self.trials:
            size = "step()" if trial.recv_size == trial.num_envs else trial.recv_size
            mark = (
                "<- best" if (trial[:3], trial.threads) == (best, threads) else marks.get(trial, "")
            )
            column = f"{trial.threads:>9}" * shows_threads
            lines.append(
                f"{trial.num_envs:>6}{trial.num_workers:>9}{column}{size:>11}"
                f"{trial.steps_per_second:>12,.0f}  {mark}".rstrip()
            )
        notes = [
            textwrap.fill(f"{marks[trial]} {note}", 80, subsequent_indent="    ")
            for trial, note in self.notes.items()
        ]
        return "\n".join([*lines, "", *notes]).rstrip()


def tune(
    env: Any,
    num_envs: int | None = None,
    *,
    seconds: float = 30,
    max_envs: int = 1024,
    **keywords: Any,
) -> Tuning:
    """Find the settings with which `env` makes the most steps a second on this machine.

    Each candidate takes turns with the best so far, so two sets of envs exist at a time. Actions
    are random and no policy runs.

    Args:
        env: Whatever `vecenv.make` takes.
        num_envs: Keeps the env count fixed. By default it is searched too.
        seconds: The time budget, start-up included. The first setting is always timed; later
            ones only if they are expected to fit.
        max_envs: The largest env count to try.
        keywords: Passed to `vecenv.make`. A `num_workers` or `threads` among them stays fixed.

    Returns:
        Every setting that was timed. Its `keywords` are the best ones, for `vecenv.make`.
    """
    if not 0 < seconds < math.inf:
        raise ValueError(f"seconds must be a number above 0, not {seconds}.")
    if max_envs < 1:
        raise ValueError(f"max_envs must be at least 1, not {max_envs}.")
    fixed_workers = keywords.pop("num_workers", None)
    cores = usable_cores()
    workers = cores if fixed_workers is None else fixed_workers
    count = min(4 * max(workers, 1), max_envs) if num_envs is None else num_envs
    search = _Search(functools.partial(make, env, **keywords), seconds, keywords.get("threads"))
    with contextlib.closing(search):
        search.begin(count, fixed_workers)
        while num_envs is None and count < max_envs:
            count = min(4 * count, max_envs)
            if not search.challenge(count, fixed_workers):
                break
        if fixed_workers is None and search.best.threads == 1:
            for workers in _other_worker_counts(search.best, cores, keywords):
                search.challenge(search.best.num_envs, workers)
    best = search.best
    chosen = {"num_envs": best.num_envs, "num_workers": best.num_workers, **keywords}
    if best.threads > 1:
        chosen["threads"] = best.threads
    notes = {
        trial: why_not_best(trial, search.defeats[trial], best)
        for trial in search.trials
        if trial in search.defeats and trial.steps_per_second > best.steps_per_second
    }
    return Tuning(chosen, best.recv_size, best.steps_per_second, tuple(search.trials), notes)


def _other_worker_counts(best: Trial, cores: int, keywords: dict[str, Any]) -> Iterator[int]:
    """More workers suit envs that wait, fewer suit hyper-threads, none suits very cheap envs."""
    needs_workers = keywords.get("worker_timeout") is not None or keywords.get("max_restarts")
    counts = [min(2 * cores, best.num_envs), cores // 2, 0]
    for count in dict.fromkeys(counts):
        if count != best.num_workers and count <= best.num_envs and (count or not needs_workers):
            yield count


class _EnvsWait(Exception):
    def __init__(self, trial: Trial) -> None:
        self.trial = trial


class _Search:
    """Keeps the best setting so far running, to race each challenger against it."""

    best: Trial

    def __init__(self, build: Callable[..., Any], seconds: float, threads: int | None) -> None:
        self._fixed_threads, self._uses_threads = threads, False
        self.trials: list[Trial] = []
        self.defeats: dict[Trial, Defeat] = {}
        self._build = build
        self._deadline = time.monotonic() + seconds
        self._slice_seconds = min(SLICE_SECONDS, seconds / _SLICES_PER_BUDGET)
        self._champion: dict[str, Contender] = {}
        self._running = contextlib.ExitStack()
        self._start_seconds = self._race_seconds = self._to_beat = 0.0

    def close(self) -> None:
        self._running.close()

    def begin(self, num_envs: int, num_workers: int | None) -> None:
        """Envs that wait get threads, unless they fail on those or gain nothing."""
        try:
            self.challenge(num_envs, num_workers, may_wait=self._fixed_threads is None)
            return
        except _EnvsWait as found:
            in_order = found.trial
        self._uses_threads = True
        try:
            self.challenge(num_envs, num_workers)
        except Exception as error:
            reraise_interrupt(error)
            logging.getLogger("vecenv").warning("These envs wait, but fail on threads: %r", error)
        self.trials.insert(0, in_order)
        # With one env in a worker, threads pay only once there are more envs.
        if not self._champion or self.best.steps_per_second < _NO_LOSS * in_order.steps_per_second:
            self._uses_threads, self._champion, self.best = False, {}, in_order
            self._to_beat = in_order.steps_per_second  # It is too slow to be raced again.

    def challenge(self, num_envs: int, num_workers: int | None, may_wait: bool = False) -> bool:
        """Time this layout with several `recv` sizes, and say whether it is the new best."""
        if self.trials and not self._fits(num_envs, num_workers):
            return False
        with contextlib.ExitStack() as stack:
            began = time.monotonic()
            own = {"threads": max(num_envs, 2)} if self._uses_threads else {}
            envs = stack.enter_context(
                self._build(num_envs=num_envs, num_workers=num_workers, **own)
            )
            workers, stepper = len(envs.worker_pids), Stepper.after_reset(envs)
            threads = (
                max(math.ceil(num_envs / max(workers, 1)), 2) if own else self._fixed_threads or 1
            )
            ways = _ways_to_step(stepper, num_envs, max(workers, threads))
            started = time.monotonic()
            if may_wait:  # Then a whole race could take minutes.
                envs.profile()
                rate = ways[num_envs](_SECONDS_TO_SEE_WAITS).rate
                if envs.profile().blocked_share > MOSTLY_BLOCKED:
                    raise _EnvsWait(Trial(num_envs, workers, num_envs, rate))
            contenders = {str(size): way for size, way in ways.items()} | self._champion
            standings = race(contenders, _ROUNDS, self._slice_seconds)
            trials = {
                str(size): Trial(num_envs, workers, size, standings.rate(str(size)), threads)
                for size in ways
            }
            self.trials.extend(trials.values())
            winner = winner_of(standings, list(trials), "champion" if self._champion else None)
            if self._champion:
                trials["champion"] = self.best
            for name in trials.keys() - {winner}:
                self.defeats[trials[name]] = Defeat(trials[winner], standings.ratio(name, winner))
            if winner == "champion" or trials[winner].steps_per_second < self._to_beat:
                return False
            self.best, self._champion = trials[winner], {"champion": contenders[winner]}
            self._start_seconds, self._race_seconds = started - began, time.monotonic() - started
            self._running.close()
            self._running = stack.pop_all()
            return True

    def _fits(self, num_envs: int, num_workers: int | None) -> bool:
        more_workers = (num_workers or 0) / max(self.best.num_workers, 1)
        growth = max(num_envs / self.best.num_envs, more_workers, 1)
        # A slice lasts at least one batch, however slow the env.
        at_once = num_envs / self.best.num_envs if self._uses_threads else 1
        batch_seconds = num_envs / at_once / max(self.best.steps_per_second, 1e-9)
        racing = max(1.5 * self._race_seconds, 6 * (_ROUNDS + 1) * batch_seconds)
        return time.monotonic() + growth * self._start_seconds + racing < self._deadline


def _ways_to_step(stepper: Stepper, num_envs: int, at_once: int) -> dict[int, Contender]:
    # Only if several envs run at once can one be ready before another.
    sizes = (num_envs // 2, num_envs // 4) if at_once > 1 else ()
    ways = {num_envs: stepper.lock_step()}
    return ways | {size: stepper.first_ready(size) for size in sizes if size}
