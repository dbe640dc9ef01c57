"""Scores of Doom's recipe.

Each row is one `vecenv train` on a copy of a scenario under another name, so that no preset of its
own applies. It takes hours, and goes on with the runs that the JSON file lacks.
"""

import functools
import importlib.util
import json
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from benchmarks.section import Job, Options, Rows, number, table

_KEPT_RUNS = Path(__file__).parents[2] / "out" / "scores"


class Scenario(NamedTuple):
    name: str
    measure: str = "return"
    seeds: Sequence[int] = (2, 3)
    """The recipe was tuned on 0 and 1."""
    flags: Sequence[str] = ()
    reward: str = ""
    """LevDoom pays in wrappers, so its .cfg files need a line such as this."""
    harder_levels: Sequence[str] = ()


_MINUTES_AGAINST_BOTS = ("--kwarg", "bots=7", "--steps", "1.5e6", "--set", "max_episode_steps=525")
_BUNDLED = (
    Scenario("defend_the_center", "kills"),
    Scenario("defend_the_line"),
    Scenario("health_gathering_supreme"),
    Scenario("deadly_corridor"),
    Scenario("my_way_home", seeds=(2, 3, 4, 5, 6)),
    Scenario("predict_position"),
    Scenario("take_cover"),
    Scenario("health_gathering"),
    Scenario("cig", "frags", flags=_MINUTES_AGAINST_BOTS),
)
_LEVDOOM = (
    Scenario("seek_and_slay", "kills", (2,), (), "kill_reward = 1", ("obstacles", "blue_shadows")),
    Scenario("dodge_projectiles", "return", (2,), (), "living_reward = 1", ("barons", "city")),
)


def jobs(options: Options) -> list[Job]:
    """Seed by seed, so that an interrupted table has every scenario."""
    scenarios = [*_BUNDLED, *_LEVDOOM * bool(importlib.util.find_spec("levdoom"))]
    runs = sorted(((seed, each) for each in scenarios for seed in each.seeds), key=lambda r: r[0])
    return [
        functools.partial(measure, scenario=scenario, seed=seed, keep_in=_KEPT_RUNS)
        for seed, scenario in runs
        if _row_name(scenario, seed) not in options.measured
    ]


def measure(options: Options, scenario: Scenario, seed: int, keep_in: Path) -> Rows:
    run = keep_in / f"{scenario.name}-{seed}"
    shutil.rmtree(run, ignore_errors=True)  # The time must be a whole run's.
    own, *tests = _copies_of(scenario, keep_in / scenario.name)
    arguments = [own, "--out", run, "--seed", seed, *scenario.flags, *["--test"] * bool(tests)]
    began = time.monotonic()
    command = [sys.executable, "-m", "vecenv", "train", *arguments, *tests]
    subprocess.run([*map(str, command)], check=True)
    seconds = time.monotonic() - began
    saved = json.loads((run / "score.json").read_text())
    levels = [
        score["mean_return"] if scenario.measure == "return" else score["extras"][scenario.measure]
        for score in saved["tasks"].values()
    ]
    row = {
        "title": f"`{scenario.name}`, {scenario.measure}",
        "seed": seed,
        "seconds": seconds,
        "score": levels[0],
        "held_out": dict(zip(scenario.harder_levels, levels[1:], strict=True)),
        "random_return": saved["random_mean_return"],
    }
    return {_row_name(scenario, seed): row}


def _row_name(scenario: Scenario, seed: int) -> str:
    return f"{scenario.name}, seed {seed}"


def _copies_of(scenario: Scenario, folder: Path) -> list[Path]:
    """The .cfg files of the level to train on, and of the harder ones."""
    import vizdoom

    config = Path(vizdoom.scenarios_path, f"{scenario.name}.cfg")
    wads = [config.with_suffix(".wad")]
    if scenario.reward:
        package: Any = importlib.util.find_spec("levdoom")
        config = Path(package.origin).parent / "envs" / scenario.name / "conf.cfg"
        levels = ("default", *scenario.harder_levels)
        wads = [config.parent / "maps" / f"{level}.wad" for level in levels]
    folder.mkdir(parents=True, exist_ok=True)
    copies = [folder / f"level{at}.cfg" for at in range(len(wads))]
    for copy, wad in zip(copies, wads, strict=True):
        own_wad = shutil.copy(wad, copy.with_suffix(".wad"))
        lines = config.read_text(), f"doom_scenario_path = {own_wad.name}", scenario.reward
        copy.write_text("\n".join(lines))
    return copies


def report(rows: Rows) -> str:
    by_title = defaultdict(list)
    for row in rows.values():
        by_title[row["title"]].append(row)
    lines = []
    for title, runs in by_title.items():
        seeds = ", ".join(str(run["seed"]) for run in runs)
        scores = "; ".join(number(run["score"]) for run in runs)
        seconds = "; ".join(f"{run['seconds']:,.0f}" for run in runs)
        lines.append(
            [title, seeds, scores, number(mean(r["random_return"] for r in runs)), seconds]
        )
        for level in runs[0]["held_out"]:
            scores = "; ".join(number(run["held_out"][level]) for run in runs)
            lines.append([f"... on `{level}`, held out", seeds, scores, "", ""])
    return table(["Scenario", "Seeds", "Score", "Return of random play", "Seconds"], lines)
