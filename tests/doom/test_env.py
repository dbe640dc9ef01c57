import threading

import gymnasium
import numpy as np
import pytest
import vizdoom
from gymnasium.utils.env_checker import check_env

from tests.doom.support import (
    ATTACK,
    IDLE,
    LEFT,
    UNLIKE_SCENARIOS,
    engines,
    episode,
    kill_engine,
    raw_game,
    write_config,
)
from tests.matrix import sampled
from tests.support import assert_same, run_script
from vecenv._core.names import bundled_scenarios

COMMERCIAL = ("doom", "doom2")
DUELS = ("multi", "multi_duel")
CUES = {"basic_audio": ["audio"], "basic_notifications": ["notifications"]}
ALL_VARIABLES = list(vizdoom.GameVariable.__members__)


@sampled("name", [n for n in bundled_scenarios() if n not in COMMERCIAL + DUELS], UNLIKE_SCENARIOS)
def test_every_scenario_passes_check_env_and_forgets_earlier_episodes(doom, name):
    env = doom(name, buffers=["gamevariables", *CUES.get(name, [])], variables=ALL_VARIABLES)
    first = episode(env, seed=0, steps=30)
    assert first[-1][0]["screen"].std() > 3
    check_env(env, skip_render_check=True)
    episode(env, seed=1, steps=60)
    assert_same(episode(env, seed=0, steps=30), first)


@pytest.mark.filterwarnings("ignore:.*not having a spec")
def test_the_default_passes_check_env(doom):
    env = doom()
    check_env(env)
    assert env.observation_space == gymnasium.spaces.Box(0, 255, (1, 84, 84), np.uint8)
    assert env.action_space == gymnasium.spaces.Discrete(8)


def test_the_sway_of_the_weapon_does_not_reach_the_next_episode(doom):
    env = doom(size=None)
    first = episode(env, seed=0, steps=10, action=LEFT)
    episode(env, seed=1, steps=12, action=LEFT)
    assert_same(episode(env, seed=0, steps=10, action=LEFT), first)


def test_counts_start_at_zero_in_every_episode(doom):
    counts = ["DEATHCOUNT", "HITS_TAKEN", "DAMAGE_TAKEN", "HITCOUNT", "DAMAGECOUNT"]
    env = doom("deadly_corridor", variables=counts, shaping={"DAMAGE_TAKEN": -0.01})
    first = episode(env, seed=0, action=IDLE)
    at_death = env.get_game_variables()
    assert at_death["DEATHCOUNT"] == 1
    assert at_death["DAMAGE_TAKEN"] == 100 - at_death["HEALTH"]
    # A hit in the tic that the engine spends on leaving a map is booked to the next episode.
    for steps in range(len(first) - 6, len(first)):
        episode(env, seed=0, steps=steps, action=IDLE)
        env.reset(seed=0)
        assert env.get_game_variables() == {"HEALTH": 100, **dict.fromkeys(counts, 0)}
    assert_same(episode(env, seed=0, action=IDLE), first)


def test_frames_and_rewards_are_those_of_a_hand_driven_game(doom):
    game = raw_game()
    game.add_game_args("+movebob 0")
    game.init()
    env = doom(size=None)
    for seed in range(3):
        game.set_seed(int(np.random.default_rng(seed).integers(2**32)))
        game.new_episode()
        observation, _ = env.reset(seed=seed)
        for action in np.random.default_rng(seed).integers(8, size=300):
            assert_same(observation[0], game.get_state().screen_buffer)
            observation, reward, terminated, truncated, _ = env.step(action)
            assert reward == game.make_action([action >> 2, action >> 1 & 1, action & 1])
            assert truncated == game.is_episode_timeout_reached()
            assert (terminated or truncated) == game.is_episode_finished()
            if terminated:
                break
    game.close()


def test_a_timeout_is_truncated_and_shows_a_new_frame(doom, tmp_path):
    env = doom(write_config(tmp_path / "short.cfg", "episode_timeout = 5"))
    _, *steps = episode(env, seed=0, action=LEFT)
    assert [step[1:4] for step in steps] == [(-1, False, False)] * 4 + [(-1, False, True)]
    assert_same(steps[-1][0], episode(doom(), seed=0, steps=5, action=LEFT)[-1][0])
    assert (steps[-1][0] != steps[-2][0]).any()
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(IDLE)


def test_death_is_terminated_and_keeps_the_last_frame(doom):
    *_, before, last = episode(doom("take_cover"), seed=0, action=IDLE)
    assert last[2:4] == (True, False)
    assert_same(last[0], before[0])


def test_rewards_are_scaled_and_then_shaped(doom):
    plain = episode(doom(), seed=0, steps=40, action=ATTACK)[1:]
    env = doom(reward_scale=0.5, shaping={"ammo2": 2}, buffers=["gamevariables"])
    results = episode(env, seed=0, steps=40, action=ATTACK)
    shots = -np.diff([result[0]["gamevariables"][0] for result in results])
    assert shots.sum() >= 1
    expected = [step[1] / 2 - 2 * fired for step, fired in zip(plain, shots, strict=True)]
    assert [step[1] for step in results[1:]] == expected


def test_gains_and_losses_have_their_own_weights(doom):
    env = doom("health_gathering", shaping={"HEALTH": (1, 100)}, reward_scale=0, frame_skip=4)
    env.reset(seed=1)
    health, signs = env.get_game_variables()["HEALTH"], set()
    for action in np.random.default_rng(0).choice([1, 1, 3], size=500):
        _, reward, terminated, _, _ = env.step(action)
        change = env.get_game_variables()["HEALTH"] - health
        assert reward == change * (1 if change > 0 else 100)
        health += change
        signs.add(np.sign(change))
        if terminated:
            break
    assert signs == {-1, 0, 1}


def test_the_gymnasium_id_needs_no_import():
    script = """
        import gymnasium

        with gymnasium.make("vecenv:vecenv/Doom-v0", scenario="basic", frame_skip=5) as env:
            env.reset(seed=0)
            print(type(env).__name__, env.step(0)[1], env.metadata["render_fps"])
    """
    assert run_script(script).split() == ["DoomEnv", "-5.0", "7.0"]


def test_game_is_the_running_game(doom):
    env = doom(frame_skip=3)
    for _ in range(2):
        episode(env, seed=0, steps=2, action=IDLE)
        assert env.game.get_total_reward() == -6
        kill_engine()


def test_reset_comes_first(doom):
    env = doom()
    for call in (lambda: env.step(IDLE), env.render, env.get_game_variables):
        with pytest.raises(gymnasium.error.ResetNeeded):
            call()


@pytest.mark.parametrize("given", [False, True], ids=["own game", "given game"])
def test_reset_replaces_a_dead_engine(doom, given):
    env = doom(raw_game() if given else "basic", buffers=["gamevariables"])
    first = episode(env, seed=0, steps=30)
    kill_engine()
    assert_same(episode(env, seed=0, steps=30), first)
    env.reset()
    kill_engine()
    with pytest.raises(vizdoom.ViZDoomErrorException):
        env.step(LEFT)
    assert_same(episode(env, seed=0, steps=30), first)


def kill_engine_in_its_next_command():
    engine = engines()[0]
    engine.suspend()
    threading.Timer(0.2, engine.kill).start()


def test_an_engine_that_dies_during_a_reset_is_replaced(doom):
    env = doom()
    first = episode(env, seed=0, steps=30)
    kill_engine_in_its_next_command()
    for _ in range(2):
        assert_same(episode(env, seed=0, steps=30), first)


def test_a_given_game_that_died_during_a_reset_is_never_played_again(doom):
    env = doom(raw_game())
    kill_engine_in_its_next_command()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="Build the env again"):
            env.reset()


def test_a_game_outlives_the_thread_that_made_it(doom):
    made = []
    thread = threading.Thread(target=lambda: made.append(doom()))
    thread.start()
    thread.join()
    assert len(episode(made[0], seed=0, steps=200, action=IDLE)) == 201
