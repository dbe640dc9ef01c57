import itertools
import json
import time

import numpy as np
import pytest

import vecenv
from tests.envs import Counter
from tests.support import run_python
from vecenv._bench import benchmark
from vecenv._cli import main

pytestmark = pytest.mark.usefixtures("preloaded_workers")

ENGINES = {"limit", "vecenv", "SyncVectorEnv", "AsyncVectorEnv"}
OWN_ENV = """
import os
import gymnasium

class NotingActions(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("Pendulum-v1"))
        self.notes = open(f"{os.getpid()}-{id(self)}.actions", "w", buffering=1)

    def step(self, action):
        print(action.item(), file=self.notes)
        return super().step(action)

def build(banner):
    print(banner)
    return NotingActions()

def pushing(env):
    return gymnasium.wrappers.TransformAction(env, lambda action: action + 100, None)
"""


def test_bench_gives_every_engine_the_same_options_and_prints_only_json(tmp_path):
    (tmp_path / "mine.py").write_text(OWN_ENV)
    options = ["--num-envs", 3, "--workers", 1, "--frame-skip", 2, "--seconds", 0.2, "--json"]
    options += ["--kwarg", "banner=hello", "--wrapper", "mine:pushing"]
    process = run_python("-m", "vecenv", "bench", "mine:build", *options, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    assert (result["num_envs"], result["workers"], result["frame_skip"]) == (3, 1, 2)
    assert (result["env_kwargs"], result["wrappers"]) == ({"banner": "hello"}, ["mine:pushing"])
    assert result["cpu"] and result["versions"]["numpy"] == np.__version__
    assert result["engines"].keys() == ENGINES
    for figures in result["engines"].values():
        assert figures["steps_per_second"] > 0
        assert figures["cpu_us_per_step"] > 0
    # AsyncVectorEnv builds one more env to read its spaces, and never steps it.
    stepped = [notes for path in tmp_path.glob("*.actions") if (notes := path.read_text().split())]
    assert len(stepped) == 3 * len(ENGINES)
    for actions in stepped:
        assert {len(list(repeats)) for _, repeats in itertools.groupby(actions)} == {2}
        assert min(map(float, actions)) > 90


def test_bench_takes_lists_before_the_env_and_draws_them(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(benchmark, "SLICE_SECONDS", 0.005)
    counts = ["--workers", "0,2", "3", "--num-envs", "1", "2", "CartPole-v1", "--frame-skip", "2"]
    picture = tmp_path / "new" / "scaling.svg"
    assert main(["bench", *counts, "--seconds", "0.1", "--json", "--plot", str(picture)]) == 0
    layouts = json.loads(capsys.readouterr().out)["layouts"]
    pairs = [(layout["num_envs"], layout["workers"]) for layout in layouts]
    assert pairs == [(1, 0), (1, 1), (2, 0), (2, 2)]
    for figures in (each for layout in layouts for each in layout["engines"].values()):
        for name in ("steps_per_second", "frames_per_second", "share"):
            low, high = figures[f"{name}_quartiles"]
            assert low <= figures[name] <= high
    assert "vecenv, 2 workers" in picture.read_text()


def test_bench_from_python_prints_saves_and_compares(tmp_path):
    result = vecenv.bench("CartPole-v1", 1, num_workers=[0], seconds=0.02)
    assert {line.split()[0] for line in str(result).splitlines()[2:]} == ENGINES
    (tmp_path / "saved.json").write_text(result.to_json())
    comparison = result.compare(tmp_path / "saved.json")
    assert comparison == result.compare(result)
    assert "spread unknown" in comparison and "Warning" not in comparison
    result.plot(tmp_path / "one.png")
    assert (tmp_path / "one.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--num-envs 8", "name the ENV"),
        ("--workers 1 two CartPole-v1", "one ENV"),
        ("CartPole-v1 --num-envs 8.5", "whole numbers"),
        ("CartPole-v1 --num-envs 1,024", "as 1024"),
        ("--compare a b --json", "Leave out"),
    ],
)
def test_bench_refuses_unclear_command_lines(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments.split()])
    assert message in capsys.readouterr().err


def test_bench_on_doom_prints_a_table_and_leaves_no_files(tmp_path):
    options = ["--num-envs", 2, "--frame-skip", 4, "--seconds", 0.2]
    process = run_python("-m", "vecenv", "bench", "doom/basic", *options, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert {line.split()[0] for line in process.stdout.splitlines()[2:]} == ENGINES
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "CartPole-v1", "--seconds", "0"], "--seconds"),
        (["bench", "CartPole-v1", "--num-envs", "0"], "num_envs"),
        (["bench", "CartPole-v1", "--plot", "curve"], ".png"),
        (["bench", "--compare", "no.json", "no.json"], "no file no.json"),
        (["tune", "CartPole-v1", "--kwarg", "colour=red"], "colour"),
        (["bench", "CartPol-v1"], "CartPole"),
        (["tune", "CartPole-v1", "--seconds", "nan"], "seconds"),
        (["tune", "CartPole-v1", "--max-envs", "0"], "max_envs"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    assert main(arguments) == 1
    assert message in capsys.readouterr().err


def test_tune_names_one_timed_setting_that_make_and_recv_take():
    tuning = vecenv.tune("CartPole-v1", 4, seconds=4, seeding="episode")
    workers = tuning.keywords["num_workers"]
    assert tuning.keywords == {"num_envs": 4, "num_workers": workers, "seeding": "episode"}
    assert (4, workers, tuning.recv_size, tuning.steps_per_second, 1) in tuning.trials
    assert str(tuning).count("<- best") == 1
    ahead = [trial for trial in tuning.trials if trial[3] > tuning.steps_per_second]
    assert list(tuning.notes) == ahead
    with vecenv.make("CartPole-v1", **tuning.keywords) as envs:
        envs.reset(seed=0)
        envs.send(envs.action_space.sample())
        assert len(envs.recv(tuning.recv_size)[-1]) == tuning.recv_size


def test_tune_keeps_fixed_settings_and_its_bounds():
    tuning = vecenv.tune("CartPole-v1", seconds=2, max_envs=10, num_workers=0)
    assert {trial.num_workers for trial in tuning.trials} == {0}
    assert [trial.num_envs for trial in tuning.trials] in ([4], [4, 10])


def test_tune_with_no_time_to_spare_still_answers(capsys):
    wrapper = "gymnasium.wrappers:FlattenObservation"
    options = ["--num-envs", "4", "--seconds", "0.01", "--wrapper", wrapper, "--json"]
    assert main(["tune", "CartPole-v1", *options]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["keywords"]["wrappers"] == [wrapper] and "env_kwargs" not in result["keywords"]
    for trial in result["trials"]:
        assert bool(trial["note"]) == (trial["steps_per_second"] > result["steps_per_second"])
    assert result["keywords"]["num_envs"] == 4
    assert len({trial["num_workers"] for trial in result["trials"]}) == 1
    assert result["recv_size"] in {trial["recv_size"] for trial in result["trials"]}


class Patient(Counter):
    def step(self, action):
        time.sleep(0.02)
        return super().step(action)


def test_tune_finds_threads_for_envs_that_wait():
    tuning = vecenv.tune(Patient, 16, seconds=20, num_workers=1)
    assert tuning.keywords == {"num_envs": 16, "num_workers": 1, "threads": 16}
    assert [trial.threads for trial in tuning.trials][:2] == [1, 16]
    assert "threads" in str(tuning) and str(tuning).count("<- best") == 1


def test_bench_takes_threads(capsys):
    options = ["--num-envs", "3", "--workers", "1", "--threads", "3", "--seconds", "0.1", "--json"]
    assert main(["bench", "CartPole-v1", *options]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["threads"] == 3 and result["engines"]["limit"]["steps_per_second"] > 0


def test_bench_says_that_envs_wait_and_advises_threads():
    result = vecenv.bench(Patient, 3, num_workers=1, seconds=0.5)
    assert json.loads(result.to_json())["blocked_share"] == result.blocked_share > 0.5
    assert str(result).endswith("With --threads 3, a worker's envs would wait side by side.")
