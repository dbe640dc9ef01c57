import json

import pytest

import vecenv
from tests.support import run_python
from vecenv._base.system import usable_cores
from vecenv._cli import main

ENGINES = {"limit", "vecenv", "SyncVectorEnv", "AsyncVectorEnv"}
OWN_ENV = """
import gymnasium

def build():
    print("a banner")
    return gymnasium.make("Pendulum-v1")
"""


def test_bench_prints_only_json_for_a_factory_in_the_working_folder(tmp_path):
    (tmp_path / "mine.py").write_text(OWN_ENV)
    options = ["--num-envs", 3, "--workers", 1, "--frame-skip", 2, "--seconds", 0.2, "--json"]
    process = run_python("-m", "vecenv", "bench", "mine:build", *options, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    assert (result["num_envs"], result["workers"]) == (3, 1)
    assert result["engines"].keys() == ENGINES
    assert result["engines"]["limit"]["share"] == 1
    for figures in result["engines"].values():
        assert figures["frames_per_second"] == 2 * figures["steps_per_second"] > 0
        assert figures["cpu_us_per_step"] > 0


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
        (["bench", "CartPol-v1"], "CartPole"),
        (["tune", "CartPole-v1", "--seconds", "nan"], "seconds"),
        (["tune", "CartPole-v1", "--max-envs", "0"], "max_envs"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    assert main(arguments) == 1
    assert message in capsys.readouterr().err


def test_tune_finds_that_envs_which_wait_want_more_workers():
    def waiting_env():
        import time

        import gymnasium

        env = gymnasium.make("CartPole-v1")
        return gymnasium.wrappers.TransformReward(env, lambda reward: time.sleep(0.004) or reward)

    cores = usable_cores()
    tuning = vecenv.tune(waiting_env, 2 * cores, seconds=15, seeding="episode")
    assert tuning.keywords == {
        "num_envs": 2 * cores,
        "num_workers": 2 * cores,
        "seeding": "episode",
    }
    assert str(tuning).count("<- best") == 1
    with vecenv.make(waiting_env, **tuning.keywords) as envs:
        envs.reset(seed=0)
        envs.send(envs.action_space.sample())
        assert len(envs.recv(tuning.recv_size)[-1]) == tuning.recv_size


def test_tune_keeps_fixed_settings_and_its_bounds():
    tuning = vecenv.tune("CartPole-v1", seconds=2, max_envs=10, num_workers=0)
    assert {trial.num_workers for trial in tuning.trials} == {0}
    assert [trial.num_envs for trial in tuning.trials] in ([4], [4, 10])


def test_tune_with_no_time_to_spare_still_answers(capsys):
    assert main(["tune", "CartPole-v1", "--num-envs", "4", "--seconds", "0.01", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["keywords"]["num_envs"] == 4
    assert len({trial["num_workers"] for trial in result["trials"]}) == 1
    assert result["recv_size"] in {trial["recv_size"] for trial in result["trials"]}
