"""Doom against env-vizdoom-turbo: 32 games, 4 tics a step, 4 stacked gray frames of 84x84."""

import contextlib
import functools
from typing import Any, NamedTuple

import vecenv
from benchmarks.engines import lock_step
from benchmarks.section import Job, Options, Rows, number, table
from benchmarks.turbo import PEER, turbo
from vecenv._base.system import usable_cores
from vecenv._bench.race import race
from vecenv.doom._scenarios import find_scenario

_FAST_FRAMES: dict[str, Any] = {"resize": "fast"}
_OURS = {"vecenv": {}, "vecenv, fast frames": _FAST_FRAMES}
_GAMES, _FRAME_SKIP, _FRAME_STACK = 32, 4, 4


class _Course(NamedTuple):
    scenario: str
    resolution: str
    # The one set-up for which the peer switches on further shortcuts in its engine.
    preset: bool = False


_COURSES = {
    "`defend_the_center`, 160x120": _Course("defend_the_center", "160x120"),
    "`defend_the_center`, 320x240": _Course("defend_the_center", "320x240"),
    "`basic`, 320x240, the peer's preset": _Course("basic", "320x240", preset=True),
}


def jobs(options: Options) -> list[Job]:
    return [functools.partial(_measure, title) for title in _COURSES]


def _measure(title: str, options: Options) -> Rows:
    """One row for the whole race, so that merging never pairs rates from different runs."""
    course = _COURSES[title]
    with contextlib.ExitStack() as stack:
        ours = {
            name: stack.enter_context(lock_step(_make(course, keywords)))
            for name, keywords in _OURS.items()
        }
        peers, version = {}, None
        if options.turbo_python:
            for name, workload in _peer_workloads(course).items():
                peers[name], version = stack.enter_context(turbo(options.turbo_python, workload))
        standings = race(ours | peers, options.rounds)
    row: dict[str, Any] = {"steps_per_second": {name: standings.rate(name) for name in ours}}
    if peers:
        best = max(peers, key=standings.rate)
        row["steps_per_second"][PEER] = standings.rate(best)
        row["ratios"] = {name: standings.ratio(name, best) for name in ours}
        row["peer"] = {"version": version, "setting": best}
    return {title: row}


def _make(course: _Course, keywords: dict[str, Any]) -> Any:
    settings = {"resolution": course.resolution, "frame_stack": _FRAME_STACK, **keywords}
    if course.preset:
        settings |= {"actions": "single", "variables": ["KILLCOUNT"]}
    name = f"doom/{course.scenario}"
    return vecenv.make(name, _GAMES, frame_skip=_FRAME_SKIP, env_kwargs=settings)


def _peer_workloads(course: _Course) -> dict[str, dict[str, Any]]:
    """Its best thread count depends on the machine. The preset demands one thread per game."""
    counts = [_GAMES] if course.preset else [_GAMES, min(usable_cores(), _GAMES)]
    workload = {
        # Its own defend_the_center.cfg draws screen flashes, and the preset takes no other file.
        "config": course.scenario if course.preset else str(find_scenario(course.scenario)),
        "resolution": course.resolution,
        "preset": course.preset,
        "num_envs": _GAMES,
        "frame_skip": _FRAME_SKIP,
        "frame_stack": _FRAME_STACK,
    }
    return {f"{count} threads": {**workload, "num_threads": count} for count in counts}


def report(rows: Rows) -> str:
    parts = ["Steps per second:", _table(rows, "steps_per_second", [*_OURS, PEER])]
    if raced := {title: row for title, row in rows.items() if "peer" in row}:
        versions = ", ".join(sorted({row["peer"]["version"] for row in raced.values()}))
        parts += [f"As a multiple of {PEER} {versions}:", _table(raced, "ratios", [*_OURS])]
    if len(raced) < len(rows):
        parts.append(f"{PEER} was not measured. Name its interpreter with --turbo-python.")
    return "\n\n".join(parts)


def _table(rows: Rows, key: str, names: list[str]) -> str:
    lines = [
        [title, *(number(row[key][name]) if name in row[key] else "" for name in names)]
        for title, row in rows.items()
    ]
    return table(["Workload", *names], lines)
