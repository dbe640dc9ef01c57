"""Doom's recipe: its shaping on real games, and runs from before it."""

import dataclasses
import functools
import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import vecenv
from tests.doom.support import SCENARIOS
from tests.matrix import cases
from tests.train.test_from_python import weights_of
from vecenv._cli._runs import read_identity, seed_groups
from vecenv.doom._frames import FrameOptions
from vecenv.sampling import Sampler
from vecenv.train import Extension, train
from vecenv.train._learning.extensions import Extensions
from vecenv.train._learning.shaping import AutoShaping
from vecenv.train._setup.request import RunRequest, Task
from vecenv.train._setup.settings import DOOM_SPACE_OPTIONS, TrainSettings, choose_settings
from vecenv.train._setup.wrappers import SHAPING_VARIABLES, WithGameVariables

pytestmark = pytest.mark.usefixtures("torch_workers")
STORED = Path(__file__).with_name("doom-format-2")
BRIEF = {"num_envs": 2, "workers": 1, "rollout_steps": 8, "steps": 64, "compile": False}


def variant(scenario, extra, name="own.cfg"):
    shutil.copy(SCENARIOS / f"{scenario}.wad", ".")
    Path(name).write_text(f"{(SCENARIOS / f'{scenario}.cfg').read_text()}\n{extra}\n")
    return name


def random_play(*scenarios, rollouts=6, steps=1_000_000):
    """Each step's game variables, its `own` reward, and what the shaping has `added`."""
    wrapper = functools.partial(WithGameVariables, names=SHAPING_VARIABLES)
    options = {"size": (12, 12), "frame_skip": 4}
    games = [vecenv.make_factory(s, env_kwargs=options, wrappers=[wrapper]) for s in scenarios]
    shaping = functools.partial(
        AutoShaping,
        settings=TrainSettings(steps=steps, gamma=0.98),
        tasks=[*map(Task.parse, scenarios)],
    )
    extensions, parts = Extensions([shaping], game_variables=SHAPING_VARIABLES), []
    with vecenv.VecEnv(games * 2, num_workers=0, autoreset_mode="SameStep") as envs:
        envs.action_space.seed(0)
        sampler = Sampler(envs, lambda _: envs.action_space.sample(), seed=0)
        for _ in range(rollouts):
            rollout = extensions.with_game_variables(sampler.steps(256))
            added = extensions.rewards(rollout)[0] - rollout.rewards
            parts.append(rollout.extras | {"own": rollout.rewards, "added": added})
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def rose(play, variable):
    return play[f"next_{variable}"] > play[variable]


def test_fighting_is_paid_only_in_the_task_that_does_not_punish_it(capfd):
    play = random_play("doom/defend_the_center", variant("defend_the_center", "kill_reward = -2"))
    kills, rewards = rose(play, "KILLCOUNT"), play["own"] + play["added"]
    assert kills[:, 0::2].sum() > 20 and kills[:, 1::2].sum() > 20
    assert np.median(play["added"][:, 0::2][kills[:, 0::2]]) > 0.1
    assert rewards[:, 1::2][kills[:, 1::2]].max() < 0
    assert capfd.readouterr().err.count("punishes fighting") == 1


def test_kills_earn_a_bonus_only_where_the_scenario_pays_none():
    # The map's script pays 1 for a kill. The penalty gives both tasks' returns the same spread.
    paying = variant("defend_the_center", "death_penalty = 50", "paying.cfg")
    play = random_play(paying, variant("defend_the_center", "death_penalty = 50\nkill_reward = -1"))
    kills, added = rose(play, "KILLCOUNT")[-768:], play["added"][-768:]
    paid, free = (np.median(added[:, at::2][kills[:, at::2]]) for at in (0, 1))
    assert free > 2 * paid > 0


@cases(
    "extra",
    ["kill_reward = -1.05"],
    ["damage_made_reward = -0.5", "hit_reward = -3\nliving_reward = 1"],
)
def test_other_punishments_of_fighting_stand(extra):
    play = random_play(variant("defend_the_center", extra))
    kills = rose(play, "KILLCOUNT") & ~rose(play, "HEALTH")
    assert (play["own"] + play["added"])[kills].mean() < np.median(play["own"])


def test_health_is_worth_the_life_that_it_buys_and_never_its_punishment():
    punishing = variant("health_gathering", "health_reward = -8")
    play = random_play("doom/health_gathering", punishing, rollouts=8)
    gained = (play["next_HEALTH"] - play["HEALTH"])[-512:]
    took = gained > 0
    # The floor takes a point of health in four tics, each of which pays 1.
    assert (
        2
        < np.median(play["added"][-512:, 0::2][took[:, 0::2]] / gained[:, 0::2][took[:, 0::2]])
        < 5
    )
    took = rose(play, "HEALTH")[:, 1::2]
    assert took.sum() > 10 and (play["own"] + play["added"])[:, 1::2][took].max() < 0


def test_a_bullet_never_costs_more_than_its_share_of_all_that_can_be_won():
    # Timeouts cut basic's episodes short while the ammunition falls, which misleads the fit.
    play = random_play("doom/basic", rollouts=6)
    shot = play["next_AMMO2"] < play["AMMO2"]
    assert shot.sum() > 100 and play["added"][shot].min() > -500 / 40


def test_travel_is_paid_where_rewards_are_rare_until_the_bonuses_end():
    play = random_play("doom/my_way_home", rollouts=4, steps=2048)
    distance = np.hypot(*(play[f"next_POSITION_{a}"] - play[f"POSITION_{a}"] for a in "XY"))
    assert np.corrcoef(distance[:256].ravel(), np.abs(play["added"][:256]).ravel())[0, 1] > 0.5
    assert np.abs(play["added"][:256]).max() > 0 == np.abs(play["added"][768:]).max()


@pytest.mark.parametrize(
    ("task", "overrides", "is_on"),
    [
        ("/my.cfg", {}, True),
        ("/my.cfg", {"auto_shaping": False}, False),
        ("/my.cfg", {"preset_env_kwargs": False}, False),
        ("/my.cfg,shaping={HEALTH: 1}", {}, False),
        ("/my.cfg,shaping={HEALTH: 1}", {"auto_shaping": True}, True),
        ("doom/cig,players=2", {}, False),
        ("CartPole-v1", {}, False),
    ],
)
def test_when_the_shaping_is_on(task, overrides, is_on):
    request = RunRequest([Task.parse(task)], overrides=overrides)
    assert choose_settings(request).auto_shaping == is_on


@pytest.mark.parametrize("name", ["defend_the_center", "my_way_home", "take_cover"])
def test_a_name_changes_nothing(name):
    bundled, renamed = (RunRequest([Task.parse(env)]) for env in (f"doom/{name}", "/my.cfg"))
    assert choose_settings(bundled) == choose_settings(renamed)


class Bullets(Extension):
    game_variables = ("AMMO2", "damagecount")
    seen = []  # noqa: RUF012

    def rewards(self, rollout):
        self.seen.append(rollout)
        return rollout.rewards

    def losses(self, batch, features):
        return {"bullets": batch.extras["next_AMMO2"].mean()}


def mirrored(env):
    space = env.observation_space
    return gymnasium.wrappers.TransformObservation(env, lambda seen: seen[..., ::-1], space)


@pytest.mark.usefixtures("unscored")
def test_a_shaped_run_resumes_and_users_code_sees_only_its_own():
    run = functools.partial(
        train, "doom/defend_the_line", wrappers=[mirrored], extensions=[Bullets], **BRIEF
    )
    Bullets.seen.clear()
    run("whole", max_episode_steps=12)
    first = Bullets.seen[0]
    assert first.observations.shape == (8, 2, 6, 24, 128)
    assert set(np.concatenate([each.rewards for each in Bullets.seen]).flat) <= {0, 1}
    assert np.array_equal(first.extras["AMMO2"][1:], first.extras["next_AMMO2"][:-1])
    assert all(not x.extras["damagecount"][x.episode_starts].any() for x in Bullets.seen)
    run("parts", max_episode_steps=12, on_update=lambda figures: figures["steps"] == 32)
    run("parts", max_episode_steps=12)
    torch.testing.assert_close(weights_of("whole"), weights_of("parts"), rtol=0, atol=0)


@pytest.mark.parametrize("keywords", [{"auto_shaping": True}, {"extensions": [Bullets]}])
def test_game_variables_need_doom(keywords):
    with pytest.raises(TypeError, match="need a Doom game of one agent"):
        train("CartPole-v1", "run", **BRIEF, **keywords)


def test_game_variables_that_only_the_built_extension_shows_are_refused():
    with pytest.raises(TypeError, match="Set game_variables on its class"):
        Extensions([lambda: Bullets()])


def test_a_stored_run_keeps_its_settings_and_lends_its_frames(command):
    shutil.copytree(STORED, "old")
    stored = json.loads(Path("old/run.json").read_text())
    given = " ".join(f"{name}={value}" for name, value in stored["request"]["overrides"].items())
    printed = command(f"train doom/defend_the_center --out old --set {given} steps=96")
    assert "Resuming at step" in printed and "new episodes" not in printed
    resumed = json.loads(Path("old/run.json").read_text())["settings"]
    assert resumed.items() >= (stored["settings"] | {"steps": 96, "auto_shaping": False}).items()

    scored_briefly = {"score_episodes": 1, "video_seconds": 0, "max_restarts": 0}
    train("doom/defend_the_line", "new", init="old", **BRIEF | {"steps": 16} | scored_briefly)
    new = json.loads(Path("new/run.json").read_text())
    assert (new["inputs"], new["outputs"]) == (stored["inputs"], stored["outputs"])
    frames = {"resize": "fast", "size": [16, 128], "actions": "groups", "crop": [44, 44, 0, 0]}
    assert new["settings"]["env_kwargs"] == frames and new["settings"]["auto_shaping"]


@pytest.mark.usefixtures("unscored")
@cases("options", [{"size": (20, 30), "frame_skip": 2}], [{"buffers": ["depth"], "color": False}])
def test_init_takes_the_frames_that_the_user_had_chosen(options):
    train("doom/basic", "old", env_kwargs=options, **BRIEF | {"steps": 16})
    train("doom/simpler_basic", "new", init="old", **BRIEF | {"steps": 16})
    old, new = (json.loads(Path(run, "run.json").read_text()) for run in ("old", "new"))
    assert new["inputs"] == old["inputs"]
    assert new["settings"]["frame_skip"] == options.get("frame_skip", 4)
    assert new["settings"]["env_kwargs"].get("dense_horizon", False) == ("size" not in options)


def test_a_run_that_starts_from_another_knows_of_every_option_of_frames():
    assert {field.name for field in dataclasses.fields(FrameOptions)} <= {*DOOM_SPACE_OPTIONS}


def test_an_edited_scenario_is_another_run_and_a_resaved_one_is_not(unscored, command):
    config, wad = (Path(shutil.copy(SCENARIOS / f"basic.{kind}", ".")) for kind in ("cfg", "wad"))
    text = config.read_text()
    learn = functools.partial(train, "basic.cfg", **BRIEF)
    learn("runs/first")
    config.write_text(f"# Mine.\n{text.replace(' = ', '=')}", "utf-8-sig", newline="\r\n")
    learn("runs/first")
    config.write_text(text.replace("living_reward = -1", "living_reward = -2"))
    with pytest.raises(FileExistsError, match=r"its scenario basic\.cfg had other"):
        learn("runs/first")
    learn("runs/second", seed=1)
    assert seed_groups([*map(read_identity, Path("runs").iterdir())]) == [[0], [1]]
    assert "basic.cfg has been edited since runs/first" in command("eval runs/first --episodes 1")
    config.write_text(text)
    shutil.copy(SCENARIOS / "simpler_basic.wad", wad)
    with pytest.raises(FileExistsError, match=r"its scenario basic\.cfg had other"):
        learn("runs/first")
