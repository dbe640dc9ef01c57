import json
import os
import re
import time

import pytest

from benchmarks import results
from benchmarks.isolation import run_isolated
from benchmarks.section import Options, figure
from benchmarks.sections import scores
from tests.support import ROOT, alive, eventually, run_python

pytestmark = pytest.mark.usefixtures("preloaded_workers")


def run_suite(*arguments):
    process = run_python("-m", "benchmarks", *arguments, cwd=ROOT)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_measures_saves_and_reports_the_same_from_the_file(tmp_path):
    out, chart = tmp_path / "results.json", tmp_path / "chart.png"
    engines = ["vecenv", "first-ready"]
    printed = run_suite("throughput", "-w", "uneven", "-e", *engines, "-r", 1, "-o", out)
    row = json.loads(out.read_text())["throughput"]["rows"]["uneven"]
    assert row.keys() == {*engines, "limit"}
    assert f" {row['first-ready']['share']:.2f} |" in printed
    assert run_suite("--saved", "-o", out, "--chart", chart) == printed
    assert chart.read_bytes().startswith(b"\x89PNG")


def crash_and_leave_a_fork(note):
    if not (child := os.fork()):
        time.sleep(1000)
    note.write_text(str(child))
    os._exit(3)


def test_a_job_that_crashes_is_reported_and_leaves_nothing(tmp_path):
    with pytest.raises(RuntimeError, match="exit code 3"):
        run_isolated(crash_and_leave_a_fork, tmp_path / "pid")
    assert eventually(lambda: not alive(int((tmp_path / "pid").read_text())))


def test_merging_keeps_other_rows_only_from_the_same_machine(tmp_path):
    out = tmp_path / "results.json"
    results.merge(out, "first", {"a": figure(1), "b": figure(2)})
    results.merge(out, "second", {"c": figure(3)})
    results.merge(out, "first", {"b": figure(4)})
    saved = results.load(out)
    assert saved["first"]["rows"] == {"a": figure(1), "b": figure(4)}
    saved["second"]["machine"]["cpu"] = "another"
    out.write_text(json.dumps(saved))
    results.merge(out, "second", {"d": figure(5)})
    assert results.load(out)["second"]["rows"] == {"d": figure(5)}


def test_the_scores_go_on_with_the_runs_that_are_missing():
    def runs(*measured):
        jobs = scores.jobs(Options(1, [], [], measured=measured))
        return [(job.keywords["scenario"].name, job.keywords["seed"]) for job in jobs]

    assert {*runs()} - {*runs("cig, seed 2")} == {("cig", 2)}


@pytest.mark.matrix
def test_a_score_is_of_a_renamed_copy(tmp_path):
    flags = ["--set", "steps=8", "num_envs=1", "rollout_steps=8", "video_seconds=0"]
    scenario = scores.Scenario("basic", "kills", flags=[*flags, "score_episodes=2"])
    rows = scores.measure(None, scenario, 3, tmp_path)
    assert table_rows(scores.report(rows))[1][:2] == ["`basic`, kills", "3"]
    assert json.loads((tmp_path / "basic-3/run.json").read_text())["settings"]["epochs"] == 1


def table_rows(markdown):
    lines = re.findall(r"^\|(?! ?-)(.*)\|$", markdown, re.MULTILINE)
    return [[cell.strip() for cell in line.split("|")] for line in lines]


def test_the_manual_shows_the_saved_results():
    page = (ROOT / "docs/results.md").read_text("utf-8")
    shown = table_rows(page.partition("\n## Throughput\n")[2].partition("\n## What keeps")[0])
    assert shown
    assert shown == table_rows(run_suite("--saved"))


def test_the_manual_shows_the_saved_scores():
    page = (ROOT / "docs/training.md").read_text("utf-8")
    shown = table_rows(page.partition("\n### Doom's scores\n")[2].partition("\n#")[0])
    assert shown
    assert shown == table_rows(run_suite("scores", "--saved"))
