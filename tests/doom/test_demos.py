import contextlib
import os
import shutil
import signal
from pathlib import Path

import gymnasium
import pytest

import vecenv
from tests.doom.support import IDLE, ends, episode, play, raw_game, write_config
from tests.media.support import environment
from tests.support import run_script
from vecenv.doom import DoomEnv

pytestmark = pytest.mark.usefixtures("preloaded_workers")


def returns_in_plain_vizdoom(scenario, demos):
    returns = []
    with contextlib.closing(raw_game(scenario, started=True)) as game:
        for demo in demos:
            game.replay_episode(shutil.copy(demo, "played.lmp"))
            while not game.is_episode_finished():
                game.advance_action()
            returns.append(game.get_total_reward())
    return returns


@pytest.mark.parametrize("scenario", ["basic", "deadly_corridor"])
def test_demos_play_back_to_the_same_returns(tmp_path, scenario):
    folder = tmp_path / ('my "demos"; quit ' + "x" * 200)
    returns = {}
    with DoomEnv(scenario, demo_dir=folder, frame_skip=4) as env:
        for seed in range(4):
            env.skill = 5 - seed
            _, *steps = episode(env, seed)
            returns[Path(steps[-1][4]["demo"])] = sum(step[1] for step in steps)
        env.reset()
    assert set(folder.iterdir()) == set(returns) and len(set(returns.values())) > 2
    assert returns_in_plain_vizdoom(scenario, returns) == pytest.approx(list(returns.values()))


def test_envs_share_a_folder_and_a_kill_costs_no_demo(tmp_path):
    config = write_config(tmp_path / "short.cfg", "episode_timeout = 20")
    keywords = {"frame_skip": 4, "num_workers": 1, "max_restarts": 2}
    with vecenv.make(config, 2, env_kwargs={"demo_dir": "demos"}, **keywords) as envs:
        envs.reset(seed=0)
        results = []
        for steps in (5, 3, 9):  # Killed after an episode, and then within one.
            if results:
                os.kill(envs.worker_pids[0], signal.SIGKILL)
            results += [envs.step([IDLE, IDLE]) for _ in range(steps)]
    named = {Path(demo) for *_, info in results for demo in info.get("demo", ())}
    assert set((tmp_path / "demos").iterdir()) == named and len(named) == ends(results) == 6


@pytest.mark.parametrize("noticed_by", ["step", "reset"])
def test_an_engine_that_dies_while_it_records_is_replaced(noticed_by):
    script = f"""
        import os, pytest, vizdoom
        from tests.doom.support import kill_engine
        from vecenv.doom import DoomEnv

        with DoomEnv(demo_dir="demos") as env:
            env.reset(seed=0)
            env.step(0)
            kill_engine()
            if {noticed_by == "step"}:
                pytest.raises(vizdoom.ViZDoomErrorException, env.step, 0)
            with pytest.warns(UserWarning, match="was not written"):
                env.reset(seed=0)
            env.step(0)
        print(len(os.listdir("demos")))
    """
    assert run_script(script, env=environment()).strip() == "1"


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"Cannot write demos in .*file/demos"):
        DoomEnv(demo_dir="file/demos")


class Recording(gymnasium.Wrapper):
    def step(self, action):
        self.unwrapped.game.new_episode(recording_file_path="id.lmp")
        return self.env.step(action)


def test_relative_paths_mean_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "my runs" / "demos").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "my runs")
    game = raw_game()
    game.add_game_args("-record first")
    with DoomEnv(game):
        game.new_episode("demos/own.lmp")
        game.make_action([0, 0, 0], 300)
        game.new_episode()
        game.save(file_path="own.zds")
    with vecenv.make("VizdoomBasic-v1", 1, wrappers=[Recording]) as envs:
        play(envs, 1, seed=0)
    assert sorted(map(str, Path().rglob("*.*"))) == [
        "demos/own.lmp",
        "first.lmp",
        "id.lmp",
        "own.zds",
    ]
    assert returns_in_plain_vizdoom("basic", ["demos/own.lmp"]) == [-300]
