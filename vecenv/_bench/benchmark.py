"""`vecenv.bench`: vecenv and Gymnasium's two vector envs, against the limit."""

import contextlib
import functools
import logging
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from vecenv._bench import records, reports
from vecenv._bench.limit import limit
from vecenv._bench.race import SLICE_SECONDS, Contender, Standings, Stepper, quartiles, race
from vecenv._bench.records import Arrangement, Figures, Measurement, name_of, plain, this_machine
from vecenv._core import frames
from vecenv._core.checks import whole_number
from vecenv._core.names import is_doom, is_standard_atari
from vecenv._vector.make import make, make_factory


@dataclass(frozen=True)
class Benchmark(Measurement):
    """What `bench` found. Printing it gives a table for each of its `layouts`."""

    def __str__(self) -> str:
        return reports.tables(self)

    def to_json(self) -> str:
        """What `vecenv bench --json` prints."""
        return records.dump(self)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the scaling curve to a .png, .svg or .pdf file."""
        reports.plot_scaling(self, path)

    def compare(self, before: "Benchmark | str | os.PathLike[str]") -> str:
        """A table of the changes since another result, or since a file that holds its JSON."""
        earlier = before if isinstance(before, Benchmark) else records.load(before)
        return reports.compare(earlier, self)


def bench(
    env: Any,
    num_envs: int | Iterable[int] = 8,
    *,
    num_workers: int | Iterable[int] | None = None,
    seconds: float = 10,
    frame_skip: int = 1,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Iterable[Callable[[Any], Any]] = (),
    threads: int = 1,
) -> Benchmark:
    """Time vecenv, SyncVectorEnv and AsyncVectorEnv on `env`, beside the same envs stepped bare.

    Args:
        env: Whatever `vecenv.make` takes.
        num_envs: One env count or several.
        num_workers: One count of vecenv's workers or several. By default, one per core.
        seconds: The time spent measuring each pair of counts, after start-up and warm-up.
        frame_skip: As for `vecenv.make`. Like the next two, it applies to every engine.
        env_kwargs: Options of each env.
        wrappers: Functions from env to env, innermost first.
        threads: As for `VecEnv`, and for each process of the limit.

    Returns:
        The figures of each engine. Print the result for tables, or use its `to_json`, `plot` and
        `compare`.
    """
    if not 0 < seconds < math.inf:
        raise ValueError(f"seconds must be a number above 0, not {seconds}.")
    env_counts = _counts("num_envs", num_envs, 1)
    worker_counts = None if num_workers is None else _counts("num_workers", num_workers, 0)
    frame_skip, wrappers = whole_number("frame_skip", frame_skip, 1), tuple(wrappers)
    options: dict[str, Any] = {
        "env_kwargs": env_kwargs,
        "wrappers": wrappers,
        "frame_skip": frame_skip,
    }
    threads = whole_number("threads", threads, 1)
    build = functools.partial(make, env, threads=threads, **options)
    factory = make_factory(env, **options)
    may_resize = not isinstance(env, str) or is_doom(env) or is_standard_atari(env)
    if may_resize and not frames.kernel():
        logging.getLogger("vecenv").warning(
            "vecenv's frame kernel is not in use, so the frames of DoomEnv and AtariEnv come from "
            "OpenCV, with the same pixels but more slowly. It needs an x86-64 machine, and a C "
            "compiler when vecenv is installed."
        )
    layouts: list[Arrangement] = []
    for count in env_counts:
        # A worker needs an env, so larger counts would time the same layout again.
        workers = sorted({min(each, count) for each in worker_counts or ()})
        raced, blocked_share = _race(
            build, factory, count, workers or [None], seconds, frame_skip, threads
        )
        layouts += raced
    return Benchmark(
        name_of(env),
        frame_skip,
        plain(dict(env_kwargs or {})),
        list(map(name_of, wrappers)),
        float(seconds),
        this_machine(),
        tuple(layouts),
        threads,
        blocked_share,
    )


def _counts(name: str, given: Any, least: int) -> list[int]:
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not values:
        raise ValueError(f"{name} is empty. Give one count or several.")
    return sorted({whole_number(name, value, least) for value in values})


def _race(
    build: Callable[..., Any],
    factory: Callable[[], Any],
    num_envs: int,
    worker_counts: Iterable[int | None],
    seconds: float,
    frame_skip: int,
    threads: int,
) -> tuple[list[Arrangement], float]:
    """All worker counts take turns in one race, so that drift does not bend their curve.

    The second result is the `blocked_share` with the last of them.
    """
    with contextlib.ExitStack() as stack:
        # vecenv starts first because its errors say best what is wrong with an env.
        ours = {}
        for workers in worker_counts:
            envs = stack.enter_context(build(num_envs, num_workers=workers))
            ours[str(len(envs.worker_pids))] = Stepper.after_reset(envs).lock_step()
        bare = stack.enter_context(limit(factory, num_envs, threads))
        peers = _peers(stack, factory, num_envs)
        contenders = {"limit": bare, **ours, **peers}
        turns = seconds * len(ours) / len(contenders)
        rounds = max(1, round(turns / SLICE_SECONDS))
        envs.profile()
        standings = race(contenders, rounds, turns / rounds)
        profile = envs.profile()
    figures = {name: _figures(standings, name, frame_skip) for name in contenders}
    others = {name: figures[name] for name in peers}
    layouts = [
        Arrangement(
            num_envs,
            int(name),
            rounds,
            {"limit": figures["limit"], "vecenv": figures[name], **others},
        )
        for name in ours
    ]
    return layouts, profile.blocked_share


def _peers(
    stack: contextlib.ExitStack, factory: Callable[[], Any], num_envs: int
) -> dict[str, Contender]:
    peers = {}
    for peer in (AsyncVectorEnv, SyncVectorEnv):
        try:
            envs = stack.enter_context(contextlib.closing(peer([factory] * num_envs)))
            peers[peer.__name__] = Stepper.after_reset(envs).lock_step()
        except Exception as error:
            logging.getLogger("vecenv").warning(
                "%s cannot run this env, and is left out: %r", peer.__name__, error
            )
    return peers


def _figures(standings: Standings, name: str, frame_skip: int) -> Figures:
    low, high = quartiles([turn.rate for turn in standings.slices[name]])
    return Figures(
        **standings.figures(name, "limit", frame_skip),
        share_quartiles=quartiles(standings.ratios(name, "limit")),
        steps_per_second_quartiles=(low, high),
        frames_per_second_quartiles=(low * frame_skip, high * frame_skip),
    )
