"""Doom against env-vizdoom-turbo: 32 games, 4 tics a step, 4 stacked gray frames of 84x84."""

import contextlib
import functools
import zlib
from typing import Any

import vecenv
from benchmarks.section import Job, Options, Rows, number, table
from benchmarks.turbo import OUR_PLAYER, PEER, turbo
from vecenv._bench.race import Stepper, race, random_batches
from vecenv._core.system import usable_cores
from vecenv.doom._scenarios import find_scenario

_OURS: dict[str, dict[str, Any]] = {"vecenv": {}, "vecenv, fast frames": {"resize": "fast"}}
_ON_ITS_ENGINE = ", on its engine"
_CHECKED_STEPS = 200
_GAMES, _FRAME_SKIP, _FRAME_STACK = 32, 4, 4
_SCENARIO = "defend_the_center"
_RESOLUTIONS = ("160x120", "320x240")


def jobs(options: Options) -> list[Job]:
    return [functools.partial(_measure, resolution) for resolution in _RESOLUTIONS]


def _measure(resolution: str, options: Options) -> Rows:
    """One row for the whole race, so that merging never pairs rates from different runs."""
    with contextlib.ExitStack() as stack:
        ours, peers, version, same_frames = {}, {}, None, []
        for name, keywords in _OURS.items():
            workload = {"games": _GAMES, "resolution": resolution, **keywords}
            envs = stack.enter_context(make_games(**workload))
            if options.turbo_python:
                player = turbo(options.turbo_python, workload, OUR_PLAYER)
                ours[name + _ON_ITS_ENGINE], checksum = stack.enter_context(player)
                same_frames.append(int(checksum) == frames_checksum(envs))
            ours[name] = Stepper.after_reset(envs).lock_step()
        if options.turbo_python:
            for name, workload in _peer_workloads(resolution).items():
                peers[name], version = stack.enter_context(turbo(options.turbo_python, workload))
        standings = race(ours | peers, options.rounds)
    row: dict[str, Any] = {"steps_per_second": {name: standings.rate(name) for name in ours}}
    if peers:
        best = max(peers, key=standings.rate)
        row["steps_per_second"][PEER] = standings.rate(best)
        row["ratios"] = {name: standings.ratio(name, best) for name in ours}
        row["peer"] = {"version": version, "setting": best, "same_frames": all(same_frames)}
    return {f"`{_SCENARIO}`, {resolution}": row}


def make_games(games: int, **keywords: Any) -> Any:
    settings = {"frame_stack": _FRAME_STACK, **keywords}
    return vecenv.make(f"doom/{_SCENARIO}", games, frame_skip=_FRAME_SKIP, env_kwargs=settings)


def frames_checksum(envs: Any) -> int:
    checksum = zlib.crc32(envs.reset(seed=0)[0])
    for actions in random_batches(envs.single_action_space, envs.num_envs)[:_CHECKED_STEPS]:
        checksum = zlib.crc32(envs.step(actions)[0], checksum)
    return checksum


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
    ours = [*_OURS, *(name + _ON_ITS_ENGINE for name in _OURS)]
    parts = ["Steps per second:", _table(rows, "steps_per_second", [*ours, PEER])]
    if raced := {title: row for title, row in rows.items() if "peer" in row}:
        versions = ", ".join(sorted({row["peer"]["version"] for row in raced.values()}))
        parts += [f"As a multiple of {PEER} {versions}:", _table(raced, "ratios", ours)]
        are_same = all(row["peer"].get("same_frames") for row in raced.values())
        parts.append(f"On its engine, vecenv's frames were {'the same' if are_same else 'others'}.")
    if len(raced) < len(rows):
        parts.append(f"{PEER} was not measured. Name its interpreter with --turbo-python.")
    return "\n\n".join(parts)


def _table(rows: Rows, key: str, names: list[str]) -> str:
    lines = [
        [name, *(number(row[key][name]) if name in row[key] else "" for row in rows.values())]
        for name in names
    ]
    return table(["Engine", *rows], lines)
