"""Doom against env-vizdoom-turbo: 32 games, 4 tics a step, 4 stacked gray frames of 84x84."""

import contextlib
import functools
from typing import Any

import vecenv
from benchmarks.engines import lock_step
from benchmarks.section import Job, Options, Rows, number, table
from benchmarks.turbo import PEER, turbo
from vecenv._base.system import usable_cores
from vecenv._bench.race import race
from vecenv.doom._scenarios import find_scenario

_OURS: dict[str, dict[str, Any]] = {"vecenv": {}, "vecenv, fast frames": {"resize": "fast"}}
_GAMES, _FRAME_SKIP, _FRAME_STACK = 32, 4, 4
_SCENARIO = "defend_the_center"
_RESOLUTIONS = ("160x120", "320x240")


def jobs(options: Options) -> list[Job]:
    return [functools.partial(_measure, resolution) for resolution in _RESOLUTIONS]


def _measure(resolution: str, options: Options) -> Rows:
    """One row for the whole race, so that merging never pairs rates from different runs."""
    with contextlib.ExitStack() as stack:
        ours = {
            name: stack.enter_context(lock_step(_make(resolution, keywords)))
            for name, keywords in _OURS.items()
        }
        peers, version = {}, None
        if options.turbo_python:
            for name, workload in _peer_workloads(resolution).items():
                peers[name], version = stack.enter_context(turbo(options.turbo_python, workload))
        standings = race(ours | peers, options.rounds)
    row: dict[str, Any] = {"steps_per_second": {name: standings.rate(name) for name in ours}}
    if peers:
        best = max(peers, key=standings.rate)
        row["steps_per_second"][PEER] = standings.rate(best)
        row["ratios"] = {name: standings.ratio(name, best) for name in ours}
        row["peer"] = {"version": version, "setting": best}
    return {f"`{_SCENARIO}`, {resolution}": row}


def _make(resolution: str, keywords: dict[str, Any]) -> Any:
    settings = {"resolution": resolution, "frame_stack": _FRAME_STACK, **keywords}
    return vecenv.make(f"doom/{_SCENARIO}", _GAMES, frame_skip=_FRAME_SKIP, env_kwargs=settings)


def _peer_workloads(resolution: str) -> dict[str, dict[str, Any]]:
    """Its best thread count depends on the machine."""
    counts = [_GAMES, min(usable_cores(), _GAMES)]
    workload = {
        # Its own defend_the_center.cfg draws screen flashes.
        "config": str(find_scenario(_SCENARIO)),
        "resolution": resolution,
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
