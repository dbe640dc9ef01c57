"""Snapshots of Atari and MuJoCo, whose own states leave things out."""

from functools import partial

import ale_py
import gymnasium
import mujoco
import numpy as np
import pytest

import vecenv
from tests.engine.test_trial import branch, play
from tests.interruptions import (
    assert_resumes,
)
from tests.matrix import cases
from tests.support import assert_same
from vecenv._core.archive import read_archive, write_archive

pytestmark = pytest.mark.usefixtures("preloaded_workers")

gymnasium.register_envs(ale_py)
GAMES = [name for name in gymnasium.registry if name.startswith("ALE/") and "-ram" not in name]
SAMPLE = [("ALE/Tetris-v5", 0.25)]


@cases(
    "game,sticks",
    SAMPLE,
    [(game, sticks) for game in GAMES for sticks in (0.25, 0.0) if (game, sticks) not in SAMPLE],
)
def test_a_game_branches_at_its_reset_and_in_mid_episode(game, sticks):
    options = {"repeat_action_probability": sticks, "render_mode": "rgb_array"}
    with gymnasium.make(game, **options) as plain:
        plain.action_space.seed(0)
        actions, frames = (
            [plain.action_space.sample() for _ in range(100)],
            [plain.reset(seed=3)[0]],
        )
        for action in actions:
            frame, _, terminated, truncated, _ = plain.step(action)
            frames.append(frame)
            if terminated or truncated:
                break

    def follow(start, end, rows):
        for t in range(start, end):
            for row in envs.step([actions[t]] * 2)[0][rows]:
                assert np.array_equal(row, frames[t + 1]), f"step {t}, from {start}"

    middle, end = len(frames) // 2, len(frames) - 1
    with vecenv.make(game, 2, env_kwargs=options, journal=True, num_workers=1) as envs:
        envs.reset(seed=3)
        roots = {0: envs.snapshot([0])[0]}
        follow(0, middle, [0])
        roots[middle] = envs.snapshot([0])[0]
        follow(middle, end, [0])
        for start, stop in [(0, end), (middle, end), (0, 0), (middle, end)]:
            envs.restore(roots[start])  # The last one meets the frames that a reset has half drawn.
            assert_same(envs.render(), (frames[start],) * 2)
            follow(start, stop, [0, 1])


def test_every_way_to_read_the_screen_gives_the_restored_one():
    def screens(env):
        ale, buffer = env.unwrapped.ale, np.zeros((210, 160), np.uint8)
        ale.getScreenGrayscale(buffer)
        return ale.getScreen(), ale.getScreenGrayscale(), ale.getScreenRGB(), buffer

    with vecenv.make("ALE/Breakout-v5", 1, journal=True) as envs:
        envs.reset(seed=0)
        play(envs, 20)
        expected, roots = envs._pool.call([0], screens), envs.snapshot()
        play(envs, 20)
        envs.restore(roots)
        assert_same(envs._pool.call([0], screens), expected)
        assert_same(envs.step([2])[0][0], envs._pool.call([0], screens)[0][2])


class Forces(gymnasium.Wrapper):
    """It pays the forces that the last step has left behind."""

    def step(self, action):
        model, data, force = self.unwrapped.model, self.unwrapped.data, np.zeros(6)
        total = data.efc_force.sum()
        for contact in range(data.ncon):
            mujoco.mj_contactForce(model, data, contact, force)
            total += force[0]
        observation, _, *rest = self.env.step(action)
        return observation, total, *rest


@cases("env", ["Ant-v5"], ["HalfCheetah-v5", "Humanoid-v5", "Hopper-v5"])
def test_the_forces_of_contacts_and_limits_come_along(env):
    with vecenv.make(env, 2, wrappers=[Forces], journal=True, num_workers=1) as envs:
        envs.reset(seed=0)
        for seed in range(40):
            [root] = envs.snapshot([0])
            expected = play(envs, 2, seed)[0]
            envs.restore(root, [1])
            assert_same(play(envs, 2, seed)[1], expected)
            assert "copied" in repr(root)


def randomised(change):
    class Randomised(gymnasium.Wrapper):
        def reset(self, *, seed=None, options=None):
            result = self.env.reset(seed=seed, options=options)
            change(self.unwrapped.model, (seed or 0) % 2)
            return result

        def step(self, action):
            observation, reward, *rest = self.env.step(action)
            return observation, reward + self.unwrapped.model.tex_data[0], *rest

    return Randomised


@cases(
    "change,way",
    [
        (lambda model, odd: setattr(model.opt, "cone", odd), "copied"),
        (lambda model, odd: model.tex_data.__setitem__(0, odd), "replayed"),
    ],
    [
        (lambda model, odd: setattr(model.opt, "noslip_iterations", 5 * odd), "copied"),
        (lambda model, odd: setattr(model.opt, "integrator", odd), "copied"),
        (lambda model, odd: setattr(model.stat, "meaninertia", 1.0 + 999 * odd), "copied"),
        (lambda model, odd: model.geom_condim.fill(1 + 2 * odd), "replayed"),
    ],
)
def test_a_model_that_differs_between_envs(change, way):
    options = {"wrappers": [randomised(change)], "journal": True, "num_workers": 1}
    with vecenv.make("HalfCheetah-v5", 2, **options) as envs:
        assert branch(envs, 5, 30) == way


def test_a_simulator_that_the_first_reset_makes_is_copied_and_resumes(caplog):
    class Late(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (11,), float)
        action_space, inner = gymnasium.spaces.Box(-1, 1, (3,)), None

        def reset(self, *, seed=None, options=None):
            self.inner = self.inner or gymnasium.make("Hopper-v5")
            return self.inner.reset(seed=seed)

        def step(self, action):
            self.last_action = action
            return self.inner.step(action)

    make = partial(vecenv.make, Late, 2)
    _, way = assert_resumes(make, lambda envs: branch(envs, 60, 60), lambda envs: play(envs, 60))
    assert way == "copied"
    assert not caplog.messages


@pytest.mark.parametrize(("env", "parts"), [("ALE/Pong-v5", 2), ("Hopper-v5", 3)])
def test_version_3_had_fewer_parts_of_a_restored_simulator(env, parts):
    make = partial(vecenv.make, env, 1, journal=True, num_workers=0)
    with make() as envs:
        envs.reset(seed=0)
        play(envs, 3)
        envs.restore(envs.snapshot())
        play(envs, 2)
        envs.save_state("state")
        expected = play(envs, 9)
    content = read_archive("state", "checkpoint", 4)
    for state in (content["envs"][0]["state"], content["envs"][0]["episode"]["state"]):
        state["simulators"] = {label: each[:parts] for label, each in state["simulators"].items()}
    write_archive("state", "checkpoint", 3, content)
    with make() as envs:
        envs.load_state("state")
        assert_same(play(envs, 9), expected)
