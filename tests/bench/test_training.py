import pytest

from benchmarks.monitors import arrival
from benchmarks.sections import training
from tests.support import ROOT, run_python
from vecenv.doom import DoomEnv
from vecenv.train._runs.folder import RunFolder
from vecenv.train._runs.run import Run
from vecenv.train._setup.blueprint import Blueprint
from vecenv.train._setup.request import RunRequest, Task
from vecenv.train._setup.settings import choose_settings
from vecenv.train._setup.spaces import inputs_of, outputs_of


def test_arrival_needs_100_episodes_on_the_clock_of_all_files(tmp_path):
    # Both envs end an episode each second. The second starts later, and plays badly at first.
    for name, start, returns in [("0", 1000, [100] * 99), ("1", 1000.5, [0] * 30 + [100] * 69)]:
        rows = "".join(f"0,3,{t},{value}\n" for t, value in enumerate(returns))
        top = f'#{{"t_start": {start}}}\nr,l,t,scenario_return\n'
        (tmp_path / f"{name}.monitor.csv").write_text(top + rows)
    assert arrival(tmp_path, 75) == (True, 1054.5, 330, 1000)
    assert arrival(tmp_path, 101) == (False, 1098.5, 594, 1000)


def test_the_report_leaves_runs_that_fell_short_out_of_the_time_ratio():
    def side(seconds, reached=True):
        rates = {"steps": 600, "steps_per_second": 600 / seconds, "seconds_to_first_episode": 1}
        return {"reached": reached, "seconds": seconds, **rates}

    peers = [side(20), side(40), side(90, reached=False)]
    rows = {str(n): {"vecenv train": side(10), "SB3 PPO": peer} for n, peer in enumerate(peers)}
    report = " ".join(training.report(rows).split())
    assert "2, SB3 PPO | not reached" in report and "(2 of 3 seeds) | 3.00 x" in report


@pytest.mark.matrix
def test_sb3_trains_the_presets_network_and_stops_at_the_target(tmp_path):
    pytest.importorskip("stable_baselines3")
    overrides = {"num_envs": 1, "max_episode_steps": 1, "rollout_steps": 64, "steps": 1000}
    request = RunRequest([Task.parse("doom/basic")], overrides=overrides)
    settings = choose_settings(request, ["pixels"])
    with DoomEnv("basic", **settings.env_kwargs) as env:
        blueprint = Blueprint(inputs_of(env.observation_space, {}), outputs_of(env.action_space))
    Run(RunFolder(tmp_path), request, settings, blueprint).write()
    process = run_python("-m", "benchmarks.sb3_ppo", tmp_path, tmp_path / "logs", -50, cwd=ROOT)
    assert process.returncode == 0, process.stderr
    assert arrival(tmp_path / "logs", -50).reached
    assert arrival(tmp_path / "logs", 1000).steps == 100
