import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support import ROOT, run_script
from vecenv._cli import main
from vecenv._cli._curves import load_curves
from vecenv._cli.plot import band_of, labelled_groups

FORMAT_1 = ROOT / "tests/train/cartpole-format-1/run.json"
TOP = '#{"t_start": %d, "autoreset_mode": "SameStep"}\n'


def write_run(folder, returns, **settings):
    folder.mkdir(parents=True)
    saved = json.loads(FORMAT_1.read_text()) | {"version": 2}
    saved["request"]["overrides"] |= settings
    saved["settings"] |= settings
    (folder / "run.json").write_text(json.dumps(saved))
    curve = [
        {"steps": steps, "episodes": steps // 10, "seconds": steps / 100}
        | {"means": {"return": value, "length": 7, "kills": -value}}
        for steps, value in returns.items()
    ]
    (folder / "curve.json").write_text(json.dumps(curve))
    return folder


def write_log(file, rows, columns="r,l,t", start=0):
    file.parent.mkdir(parents=True, exist_ok=True)
    lines = [columns, *(",".join(map(str, row)) for row in rows), ""]
    file.write_text(TOP % start + "\n".join(lines))


def means(path, figure="return", window=None):
    (curve,) = load_curves([path], figure, window)
    return curve.means.values.tolist()


def test_a_run_shows_what_training_reported_unless_the_logs_are_asked_for(tmp_path):
    run = write_run(tmp_path / "a", {100: 1, 200: 3})
    write_log(run / "logs/0.monitor.csv", [(5, 9, 1, 50)], "r,l,t,task_return")
    assert [means(run, y) for y in ("return", "kills", "l", "r")] == [[1, 3], [-1, -3], [7, 7], [5]]
    assert means(run, window=100) == means(run / "logs") == [50]
    (curve,) = load_curves([tmp_path], "return")
    assert (curve.means.episodes.tolist(), curve.means.seconds.tolist()) == ([10, 20], [1, 2])


def test_seeds_share_a_band_where_all_have_a_value(tmp_path):
    write_run(tmp_path / "a", {100: 0, 300: 4, 500: 90}, seed=1)
    write_run(tmp_path / "b", {200: 6, 300: 8}, seed=2, workers=7, threads=3)
    write_run(tmp_path / "c", {100: 1}, seed=3, gamma=0.5)
    write_run(tmp_path / "copy", {100: 0}, seed=1)
    with contextlib.chdir(tmp_path):
        curves = load_curves([Path()], "return")
    assert labelled_groups(curves) == {
        "gamma=0.99, a and 1 more (2 seeds)": ["a", "b"],
        "gamma=0.5": ["c"],
        "gamma=0.99, copy": ["copy"],
    }
    band = band_of(curves[:2], "steps")
    assert (band.positions.tolist(), band.mean.tolist()) == ([200, 300], [4, 6])
    assert band.high - band.mean == pytest.approx([2 * 12.7062] * 2)  # Student's t for two.
    assert band.mean - band.low == pytest.approx(band.high - band.mean)


def test_the_legend_names_the_band_and_torch_stays_out(tmp_path):
    for seed in range(3):
        write_run(tmp_path / str(seed), {100: seed, 200: 5}, seed=seed)
    write_run(tmp_path / "begun", {}, seed=3)
    script = f"""
        import sys
        from vecenv._cli import main
        main(["plot", "{tmp_path}", "--x", "seconds", "--out", "{tmp_path}/a.svg"])
        print("torch" in sys.modules)
    """
    first, *_, begun, _, has_torch = run_script(script).splitlines()
    assert first.endswith("0: 20 episodes, 200 steps, 2.0 s; mean return of recent episodes: 5")
    assert begun.endswith("no episodes in its curve yet") and has_torch == "False"
    drawn = (tmp_path / "a.svg").read_text()
    assert "and 2 more (3 seeds)" in drawn and "Mean over the seeds, with its 95% interval" in drawn


def test_the_return_in_monitor_files_is_the_tasks_own(tmp_path):
    write_log(
        tmp_path / "lives/0.monitor.csv", [(1, 4, 1, "nan"), (2, 6, 2, 30)], "r,l,t,task_return"
    )
    write_log(
        tmp_path / "doom/0.monitor.csv", [(1, 4, 1, 2, 3)], "r,l,t,task_return,scenario_return"
    )
    doom, lives = load_curves([tmp_path], "return")
    assert doom.means.values.tolist() == [3]
    assert (lives.means.values.tolist(), lives.means.steps.tolist()) == ([30], [10])
    assert means(tmp_path / "lives", "r") == [1, 1.5]


def test_a_resumed_run_of_format_1_is_one_curve(tmp_path):
    shutil.copy(FORMAT_1, tmp_path)
    write_log(tmp_path / "logs/0.monitor.csv", [(1, 10, 5)], start=100)
    write_log(tmp_path / "logs/0.1.monitor.csv", [(3, 20, 2)], start=9000)
    (curve,) = load_curves([tmp_path], "return", 1)
    assert (curve.means.values.tolist(), curve.means.steps.tolist()) == ([1, 3], [10, 30])
    assert curve.means.seconds.tolist() == [5, 7]


def test_a_policy_that_learns_nothing_has_a_level_curve(tmp_path):
    """Half of the episodes take 1 step and half take 100."""
    for env, lengths in enumerate(np.random.default_rng(0).choice([1, 100], (200, 12))):
        ends = lengths.cumsum() + env / 1000
        write_log(tmp_path / f"{env}.monitor.csv", np.c_[lengths, lengths, ends][ends < 300])
    assert means(tmp_path, window=2000) == pytest.approx([50.5] * len(means(tmp_path)), abs=12)


def test_the_line_follows_the_latest_episodes_of_a_short_log(tmp_path):
    for env in range(4):
        write_log(tmp_path / f"{env}.monitor.csv", [(t, 1, t) for t in range(1, 11)])
    assert means(tmp_path)[-1] == 9.5


def test_a_slow_env_does_not_hold_the_curve_back(tmp_path):
    write_log(tmp_path / "0.monitor.csv", [(0, 1, 0.5)])
    write_log(tmp_path / "1.monitor.csv", [(t, 1, t) for t in range(1, 21)])
    assert means(tmp_path) == [t / 2 for t in range(1, 21)]


def test_teams_part_only_runs_with_self_play(tmp_path):
    for name, self_play in [("plain", False), ("rivals", True)]:
        for seed, teams in enumerate(["auto", "spaces"]):
            write_run(
                tmp_path / f"{name}{seed}", {1: 1}, seed=seed, self_play=self_play, teams=teams
            )
    assert [*map(len, labelled_groups(load_curves([tmp_path], "return")).values())] == [2, 1, 1]


def test_another_programs_run_json_is_no_run(tmp_path):
    (tmp_path / "run.json").write_text('{"status": "COMPLETED"}')
    write_log(tmp_path / "0.monitor.csv", [(4, 1, 1)])
    assert means(tmp_path) == [4]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("curve.json", '[{"steps": 1', "is damaged"),
        ("curve.json", "{}", "is damaged"),
        ("curve.json", '[{"steps": 1}]', "is damaged: 'episodes' is missing"),
        ("run.json", "", "is damaged"),
        ("run.json", '{"format": "vecenv run", "version": 2}', "is damaged: 'request' is missing"),
        ("run.json", '{"format": "vecenv run", "version": 4}', "is of version 4"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, capsys, name, text, message):
    file = write_run(tmp_path / "a", {100: 1}) / name
    file.write_text(text)
    assert main(["plot", str(tmp_path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{file} {message}" in line
