"""What a user sees of train, eval and watch."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import vecenv
from tests.doom.support import UNLIKE_SCENARIOS, write_config
from tests.matrix import sampled
from tests.media.support import read_video
from tests.support import run_script
from vecenv._core.literals import assignments, parsed, to_text
from vecenv._core.names import bundled_scenarios
from vecenv.doom import DoomEnv
from vecenv.train._networks.agent import Agent
from vecenv.train._setup.blueprint import Blueprint
from vecenv.train._setup.request import RunRequest, Task
from vecenv.train._setup.settings import checked_settings, choose_settings
from vecenv.train._setup.spaces import inputs_of, outputs_of

pytestmark = pytest.mark.usefixtures("torch_workers")

KEPT = Path(__file__).with_name("cartpole-format-1")


def test_a_doom_run_from_training_to_its_video(command, tmp_path, monkeypatch):
    write_config(Path("my scenario.cfg"), "episode_timeout = 40")
    settings = "num_envs=2 rollout_steps=16 score_episodes=4 video_seconds=1"
    printed = command(
        f"train 'my scenario.cfg' --out run --steps 64 --kwarg reward_scale=0 --set {settings}"
    )
    assert "observation is read as an image of 24x128 with 6 channels" in printed
    assert re.search(r"Presets: +pixels, doom\nShaping: +adds .*\n.*auto_shaping=false", printed)
    assert "2 envs in" in printed
    assert re.search(r"64/64 steps +[\d,]+ steps/s +return -?\d.* kills", printed)
    assert re.search(r"Trained: mean return .* 4 episodes.*\nRandom:  mean return", printed)
    folder = Path("run").absolute()
    assert (folder / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert len(list(folder.glob("logs/*.monitor.csv"))) == 2
    saved = json.loads((folder / "run.json").read_text())
    assert saved["settings"]["frame_skip"] == 4 and "torch" in saved["versions"]
    frames = read_video(folder / "agent.mp4").frames
    assert frames.shape == (35, 480, 640, 3) and np.ptp(frames, axis=3).mean() > 10

    monkeypatch.chdir(tmp_path)
    result = json.loads(command(f"eval {folder} --json --episodes 4"))
    assert result["mean_return"] == json.loads((folder / "score.json").read_text())["mean_return"]
    assert result["mean_return"] == np.mean(result["returns"]) != 0  # The scenario's own reward.
    assert "other spaces" in command(f"eval {folder} --kwarg size=[84,84]", status=1)
    monkeypatch.setattr("vecenv._cli.eval._VIDEO_SECONDS", 1)
    command(f"eval {folder} --episodes 1 --video scored.mp4")
    assert np.array_equal(read_video("scored.mp4").frames, frames)
    command(f"watch {folder} --out clip.mp4 --seconds 1 --seed 10000")
    assert np.array_equal(read_video("clip.mp4").frames, frames)


def test_atari_gets_the_standard_frames_unless_the_user_brings_wrappers(command):
    brief = "--steps 64 --set num_envs=1 sampling=central score_episodes=1 video_seconds=0"
    printed = command(f"train ALE/Breakout-v5 --out run {brief} max_episode_steps=20")
    saved = json.loads(Path("run/run.json").read_text())
    assert "an image of 84x84 with 4 channels" in printed and "ale-py" in saved["versions"]
    assert saved["settings"]["clip_rewards"] and saved["settings"]["frame_skip"] == 4
    for request in (
        RunRequest([Task.parse("ALE/Breakout-v5")], wrappers=["mine:prepare"]),
        RunRequest([Task.parse("ALE/Breakout-v5")], {"obs_type": "'ram'"}),
    ):
        settings = choose_settings(request, ["atari"])
        assert (settings.atari_preprocessing, settings.frame_skip) == (False, 1)


def test_minigrid_trains_as_it_comes_and_is_scored_though_no_episode_ended(command):
    brief = "--set num_envs=1 rollout_steps=4 sampling=central score_episodes=2 video_seconds=0"
    printed = command(f"train MiniGrid-Empty-5x5-v0 --out run --steps 4 {brief}")
    assert "observation.mission is read as text" in printed and "over 2 episodes" in printed
    assert json.loads(Path("run/curve.json").read_text()) == []


def test_a_scenario_without_its_prefix_is_suggested(command):
    assert "write doom/basic" in command("train basic --out run", status=1)


def test_the_version(command, capfd):
    with pytest.raises(SystemExit, match="0"):
        command("--version")
    assert capfd.readouterr().out == f"vecenv {vecenv.__version__}\n"


def test_an_episode_that_never_ends_is_cut_off(command, monkeypatch):
    monkeypatch.setattr("vecenv.train._play._LONGEST_EPISODE", 6)
    printed = command(f"eval {KEPT} --episodes 2 --weights best")
    assert "mean return 6.0" in printed and "2 of the episodes were cut off at 6 steps" in printed


def test_eval_and_watch_take_env_options(command):
    result = json.loads(command(f"eval {KEPT} --episodes 1 --kwarg max_episode_steps=7 --json"))
    assert (result["mean_return"], result["confidence_interval"]) == (7, [None, None])
    command("watch doom/basic --num-envs 1 --seconds 0.1 --out a.mp4 --kwarg resolution=320x240")
    assert read_video("a.mp4").frames.shape[1:] == (240, 320, 3)


PLAYABLE = sorted(bundled_scenarios().keys() - {"doom", "doom2", "multi", "multi_duel"})


@pytest.mark.parametrize("name", PLAYABLE)
def test_every_preset_is_valid(name):
    settings = choose_settings(RunRequest([Task.parse(f"doom/{name}")]), ["pixels"])
    assert checked_settings(vars(settings)).steps >= 10_000


@sampled("name", PLAYABLE, UNLIKE_SCENARIOS)
def test_every_preset_builds_an_agent_that_plays(name):
    settings = choose_settings(RunRequest([Task.parse(f"doom/{name}")]), ["pixels"])
    with DoomEnv(name, **settings.env_kwargs) as env:
        agent = Agent(
            Blueprint(inputs_of(env.observation_space, {}), outputs_of(env.action_space)), settings
        )
        seen = env.reset(seed=0)[0]
        batch = {k: np.array([v]) for k, v in seen.items()} if type(seen) is dict else seen[None]
        state = [agent.initial_state(1)] if settings.recurrent else []
        output = agent.policy()(batch, *state)
        assert (output[0] if state else output).actions[0] in env.action_space


def test_the_users_doom_options_displace_the_presets():
    kwargs = {"frame_skip": "2", "resolution": "320x240", "size": "[60, 80]"}
    settings = choose_settings(RunRequest([Task.parse("doom/multi_duel")], kwargs))
    assert settings.frame_skip == 1 and not {"crop", "dense_horizon"} & settings.env_kwargs.keys()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3", 3),
        ("-3e-4", -3e-4),
        ("1_000", 1000),
        ("true", True),
        ("None", None),
        ("MAP01", "MAP01"),
        ("320x240", "320x240"),
        ("'3'", "3"),
        ("", ""),
        ("my demos/a=b", "my demos/a=b"),
        ("__import__('os').getpid()", "__import__('os').getpid()"),
        *((text, text) for text in ("trial#2", "3#a", "00", "2024_01", "5j", "...", "\ufb01x")),
        ("['a#b', 2024_01]", ["a#b", "2024_01"]),
        ("60,80", (60, 80)),
        ("[depth, labels]", ["depth", "labels"]),
        ('{"HEALTH": [0.1, 0], AMMO2: false}', {"HEALTH": [0.1, 0], "AMMO2": False}),
    ],
)
def test_values_are_read_as_they_are_typed(text, value):
    assert repr(parsed(assignments([f"my-name={text}"], "--kwarg"))) == repr({"my_name": value})
    assert repr(parsed({"stored": to_text(value)})["stored"]) == repr(value)


def test_a_list_that_the_shell_has_split_is_refused():
    with pytest.raises(ValueError, match="single quotes"):
        parsed({"size": "[60,"})


@pytest.mark.fresh_workers
def test_torch_is_imported_once_the_workers_are_on_their_way():
    script = """
        import sys
        import psutil
        from vecenv._cli import main

        def note(event, arguments):
            if event == "import" and arguments[0] == "torch":
                print("workers:", len(psutil.Process().children()))
                raise KeyboardInterrupt

        sys.addaudithook(note)
        main("train CartPole-v1 --out run --set workers=2".split())
    """
    assert run_script(script).strip() == "workers: 2"
    assert not Path("run").exists()
