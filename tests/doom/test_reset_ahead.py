"""An idle worker starts a finished game's next episode. No call may be able to tell."""

import functools

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.doom.support import ATTACK, LEFT, kill_engine, raw_game, write_config
from tests.support import assert_same, eventually
from vecenv.doom import DoomEnv

pytestmark = pytest.mark.usefixtures("preloaded_workers")


class Reporter(gymnasium.Wrapper):
    """Reads the old episode during a reset, and takes a seed from the options."""

    def reset(self, *, seed=None, options=None):
        env = self.unwrapped
        info = {"last": env.get_game_variables()} if env._state is not None else {}
        return self.env.reset(seed=(options or {}).get("seed", seed))[0], info


def finish_episode(envs):
    while not any(envs.step([ATTACK | LEFT])[2:4]):
        pass


CALLS = {
    "autoreset": lambda envs: None,
    "render": lambda envs: envs.render(),
    "variables": lambda envs: envs.get_game_variables(0),
    "generator": lambda envs: envs.np_random[0].bit_generator.state,
    "new generator": lambda envs: envs.set_attr("np_random", np.random.default_rng(3)),
    "reset": lambda envs: envs.reset(),
    "seeded reset": lambda envs: envs.reset(seed=11),
    "options": lambda envs: envs.reset(options={"seed": 12}),
    "task": lambda envs: envs.reset_task([{"seed": 13}]),
    "autoreset with a task": lambda envs: envs.log().extras,
}


@pytest.mark.parametrize("seeding", ["gymnasium", "episode"])
def test_no_call_can_tell(tmp_path, seeding):
    make = functools.partial(
        vecenv.make,
        write_config(tmp_path / "short.cfg", "episode_timeout = 30"),
        1,
        env_kwargs={"variables": ["POSITION_Y", "HITCOUNT"], "frame_stack": 2},
        wrappers=[Reporter],
        frame_skip=4,
        seeding=seeding,
    )
    # Without workers, nothing is ever done ahead.
    with make(num_workers=1) as ahead, make(num_workers=0) as plain:
        assert_same(ahead.reset(seed=0), plain.reset(seed=0))
        for name, call in CALLS.items():
            finish_episode(ahead)
            finish_episode(plain)
            assert eventually(lambda: ahead.get_attr("_prepared") != (None,))
            assert_same(call(ahead), call(plain), name)
            for _ in range(3):
                assert_same(ahead.step([LEFT]), plain.step([LEFT]), f"step after {name}")
                assert_same(ahead.get_game_variables(0), plain.get_game_variables(0), name)


def test_an_engine_that_dies_while_it_waits_is_replaced(tmp_path):
    config = write_config(tmp_path / "short.cfg", "episode_timeout = 3")
    with vecenv.make(config, 1) as envs:
        runs = []
        for kill in (False, True):
            envs.reset(seed=0)
            finish_episode(envs)
            assert eventually(lambda: envs.get_attr("_prepared") != (None,))
            if kill:
                kill_engine(envs.worker_pids[0])
            runs.append([envs.get_game_variables(0), envs.step([LEFT]), envs.step([LEFT])])
        assert_same(*runs)


def test_a_game_that_the_user_holds_is_left_alone():
    game = raw_game()
    game.set_episode_timeout(1)
    with DoomEnv(game) as env:
        env.reset(seed=0)
        assert env.step(LEFT)[3]
        tic = game.get_episode_time()
        env._prepare_reset(None)
        assert game.get_episode_time() == tic
