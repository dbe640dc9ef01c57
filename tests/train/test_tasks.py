"""Several tasks, held-out tests and borrowed presets."""

import functools
import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation

from tests.doom.support import write_config
from tests.matrix import cases
from tests.media.support import read_video
from tests.train.test_from_python import weights_of
from vecenv.doom import DoomEnv, common_options
from vecenv.sampling import evaluate
from vecenv.train import load_envs, load_policy, train
from vecenv.train._learning.loop import _is_as_good
from vecenv.train._self_play.league import League
from vecenv.train._setup.request import RunRequest, Task
from vecenv.train._setup.settings import TrainSettings, choose_settings

pytestmark = pytest.mark.usefixtures("torch_workers")
HERE = "tests.train.test_tasks"
QUICK = {"workers": 1, "rollout_steps": 8, "score_episodes": 4, "video_seconds": 0}
BRIEF = QUICK | {"num_envs": 4, "steps": 96, "compile": False, "epochs": 1}


class Pays(gymnasium.Env):
    """Shows its `room` and one of two signs, and pays for the action that they call for."""

    action_space = spaces.Discrete(2)

    def __init__(self, room=0, pay=1.0, width=3):
        self.room, self.pay = room, pay
        parts = {"room": spaces.Discrete(width), "sign": spaces.Discrete(2)}
        self.observation_space = spaces.Dict(parts)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = int(self.np_random.integers(2))
        return {"room": self.room, "sign": self.sign}, {}

    def step(self, action):
        is_right = action == (self.sign + self.room) % 2
        return {"room": self.room, "sign": 0}, self.pay * is_right, True, False, {}


def pays(options):
    return f"{HERE}:Pays,{options}"


@pytest.mark.parametrize(
    ("text", "env", "options"),
    [
        ("doom/basic", "doom/basic", {}),
        ("doom/basic, skill = 2,size=[6, 8],", "doom/basic", {"skill": "2", "size": "[6, 8]"}),
        ("m:make,title='a,b=c',frame-skip=2", "m:make", {"title": "'a,b=c'", "frame_skip": "2"}),
        ("m:make,config=a.cfg", "m:make", {"config": "a.cfg"}),
        ("/lr=1,seed=2/a,b.CFG,map=E1M2", "/lr=1,seed=2/a,b.CFG", {"map": "E1M2"}),
    ],
)
def test_a_task_is_an_env_with_options(text, env, options):
    task = Task.parse(text)
    assert (task.env, task.options) == (env, options)
    assert Task.parse(str(task), task.name) == task


def test_tasks_whose_rewards_differ_a_millionfold_are_all_learnt():
    tasks = {"small": pays("room=0,pay=1e-3"), "large": pays("room=1,pay=1e3")}
    seen = []
    settings = QUICK | {"steps": 4000, "score_episodes": 40, "learning_rate": 5e-3}
    score = train(tasks, "run", test=pays("room=2,pay=7"), on_update=seen.append, **settings).score
    small, large, test = score.tasks.values()
    assert small.mean_return > 0.9e-3 and large.mean_return > 0.9e3
    assert score.mean_return == pytest.approx((small.mean_return + large.mean_return) / 2)
    assert [each.held_out for each in (small, large, test)] == [False, False, True]
    assert (small.env, set(test.returns) - {0, 7}) == (pays("room=0,pay=0.001"), set())
    last = seen[-1]
    assert last["episode/return/small"] <= 1e-3 and last["episode/return/large"] > 800
    saved = json.loads(Path("run/score.json").read_text())
    assert saved["tasks"]["large"]["mean_return"] == large.mean_return
    assert 200 < saved["tasks"]["large"]["random_mean_return"] < 800
    assert train(tasks, "run", test=pays("room=2,pay=7"), **settings).score == score
    for env_id, name in enumerate(["small", "large", "small"]):
        top, _, *rows = Path(f"run/logs/{env_id}.monitor.csv").read_text().splitlines()
        assert json.loads(top[1:])["task"] == name
        assert {float(row.split(",")[0]) for row in rows} == {0, 1e3 if env_id % 2 else 1e-3}
    with load_envs("run", 3) as envs:
        assert envs.get_attr("room") == (0, 1, 0)
        played = evaluate(envs, load_policy("run", greedy=True), 9)
        assert played.returns.tolist() == [1e3 if i == 1 else 1e-3 for i in played.env_ids]
    with load_envs("run", 2, env="large") as envs:
        assert envs.get_attr("room") == (1, 1)


@cases("sampling", ["workers"], ["central", "overlap"])
def test_tests_change_nothing_in_the_training_and_a_resume_keeps_their_curve(unscored, sampling):
    tasks = [pays("room=0"), pays("room=1,pay=5")]
    train(tasks, "plain", sampling=sampling, **BRIEF)
    seen, settings = [], BRIEF | {"sampling": sampling, "eval_steps": 60}
    learn = functools.partial(train, tasks, "tested", test={"new": pays("room=2")}, **settings)
    learn(on_update=lambda figures: seen.append(figures) or figures["steps"] == 64)
    learn(on_update=seen.append)
    torch.testing.assert_close(weights_of("tested"), weights_of("plain"), rtol=0, atol=0)
    assert [each["steps"] for each in seen if "test/return/new" in each] == [64]
    curve = json.loads(Path("tested/curve.json").read_text())
    assert [[*point.get("tests", ())] for point in curve] == [[], ["new"], []]
    with pytest.raises(FileExistsError, match=r"--test is .*room=2 there and not given here"):
        train(tasks, "tested", **settings)


def normalised(offset):
    space = spaces.Box(-np.inf, np.inf, (4,))
    env = gymnasium.make("CartPole-v1")
    return NormalizeObservation(gymnasium.wrappers.TransformObservation(env, offset.__add__, space))


def test_each_task_gets_its_own_wrappers_statistics_back(unscored):
    tasks = {str(x): functools.partial(normalised, np.full(4, x, "f4")) for x in (0, 100)}
    train(tasks, "run", **BRIEF)
    with load_envs("run", 2, env=tasks) as envs:
        means = [each.mean[0] for each in envs.get_attr("obs_rms")]
    assert means == pytest.approx([0, 100], abs=1)


@pytest.mark.parametrize(
    ("env", "keywords", "message"),
    [
        (
            [pays("room=0"), pays("width=4")],
            {},
            r"room=0 and .*width=4 cannot share.*observation.room is Discrete\(3\).*Discrete\(4\)",
        ),
        (["CartPole-v1", "Acrobot-v1"], {}, r"action is Discrete\(2\) in the first"),
        (pays("room=0"), {"test": pays("width=4")}, "width=4 cannot be a test.*observation.room"),
        (["CartPole-v1", "CartPole-v1"], {}, "2 tasks are called CartPole-v1"),
        ({"a": pays("room=1")}, {"test": pays("room = 1")}, "is trained on"),
        ("CartPole-v1,Acrobot-v1", {}, "give each task as an argument of its own"),
        ([], {}, "no task to train on"),
        ([pays(f"pay={pay}") for pay in range(5)], {}, "5 tasks needs an env, and num_envs is 4"),
        ("CartPole-v1", {"preset": "basik"}, "no preset 'basik'.*doom/basic"),
        ("CartPole-v1", {"preset": "basic"}, "is Doom's, and CartPole-v1 is no Doom game"),
    ],
)
def test_bad_tasks_are_refused_before_any_training(env, keywords, message):
    with pytest.raises(ValueError, match=message):
        train(env, "run", **BRIEF, **keywords)
    assert not Path("run").exists()


def test_which_preset_tasks_get():
    def settings(*texts, **overrides):
        request = RunRequest([*map(Task.parse, texts)], overrides=overrides)
        return choose_settings(request, ["pixels"])

    general, basic = settings("/my.cfg"), settings("doom/basic")
    assert general.steps != basic.steps
    assert settings("doom/basic,skill=1", "doom/basic,skill=2").steps == basic.steps
    assert settings("doom/basic", "doom/take_cover").steps == general.steps
    assert settings("doom/basic", preset="doom").steps == general.steps
    assert settings("/my.cfg", preset="basic").steps == basic.steps
    assert settings("doom/basic", preset="doom/take_cover").steps == general.steps
    assert settings("Own-v0", preset="mujoco").initial_std == 1
    assert settings("/a.cfg", "/b.cfg", "/c.cfg").num_envs == 18
    mixed = settings("/a.cfg,frame_skip=2", "/b.cfg")
    assert (mixed.frame_skip, mixed.env_kwargs["frame_skip"]) == (1, general.frame_skip)


def test_the_best_weights_weigh_each_task_by_its_own_scale():
    assert _is_as_good([0.9, 990], [0.5, 1000]) and not _is_as_good([0.5, 1000], [0.9, 990])
    assert _is_as_good([-1], [-2]) and not _is_as_good([-1], [0]) and _is_as_good([0], [0])


def test_every_task_has_games_against_earlier_versions():
    league = League(TrainSettings(num_envs=8), np.eye(2, dtype=bool), num_tasks=2)
    assert (~league.seats.all(1)).reshape(4, 2).sum(0).tolist() == [2, 2]


def test_unlike_scenarios_get_the_same_buttons_and_variables():
    options = common_options(["doom/basic", ("health_gathering", {"variables": ["ARMOR"]})])
    assert options["buttons"] == [
        *("MOVE_LEFT", "MOVE_RIGHT", "ATTACK", "TURN_LEFT", "TURN_RIGHT", "MOVE_FORWARD")
    ]
    with DoomEnv("take_cover", **options) as env:
        env.reset(seed=0)
        assert [button.name for button in env.game.get_available_buttons()] == options["buttons"]
        assert [*env.get_game_variables()] == ["AMMO2", "HEALTH", "ARMOR"]
        env.step(2**6 - 1)
        assert env.game.get_last_action() == [1, 1, 0, 0, 0, 0]  # It has only the first two.


@cases("video_seconds", [0], [0.2])
def test_doom_scenarios_and_a_config_file_share_a_network(command, video_seconds):
    own = write_config(Path("my, own.cfg"), "available_buttons += { JUMP }")
    brief = "num_envs=2 workers=1 rollout_steps=4 steps=8 score_episodes=1 max_episode_steps=3"
    printed = command(
        f"train '{own},skill=1' doom/health_gathering --out run --kwarg buffers=gamevariables "
        f"--set {brief} max_restarts=0 compile=false video_seconds={video_seconds}"
    )
    assert "doom/health_gathering,buffers=gamevariables after 8 steps: mean return 12" in printed
    assert not video_seconds or read_video("run/agent.mp4").frames.shape == (7, 960, 640, 3)
    test = "doom/take_cover,frame_skip=2"
    scores = json.loads(command(f"eval run --episodes 1 --json --test {test}"))["tasks"]
    assert [*scores] == ["my, own.cfg,skill=1", "doom/health_gathering", test]
    assert scores[test]["held_out"] and scores[test]["mean_return"] == 3 * 2


def test_the_help_lists_every_setting_and_a_command_the_scenarios(command, capfd):
    with pytest.raises(SystemExit):
        command("train --help")
    printed, manual = capfd.readouterr().out, Path(__file__).parents[2] / "docs/training.md"
    for name in vars(TrainSettings()).keys() - {"env_kwargs"}:
        assert f"\n  {name}=" in printed and f"`{name}`" in manual.read_text()
    rows = {row[0]: row[1:] for row in map(str.split, command("scenarios").splitlines())}
    assert rows["doom/health_gathering"][:3] == ["3", "60", "Stay"]
    assert all(len(row) > 2 for row in rows.values())
