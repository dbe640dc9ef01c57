"""DoomMatch on its own: rules, fairness and options."""

import contextlib

import numpy as np
import pytest
import vizdoom
from gymnasium.error import ResetNeeded
from pettingzoo import ParallelEnv
from pettingzoo.test import parallel_api_test, parallel_seed_test

from tests.doom.match_support import checksums, needs_namespaces, random_match, write_arena
from tests.doom.support import engines, raw_game, write_config
from tests.matrix import cases
from tests.support import run_python
from vecenv._vector.factories import doom_env
from vecenv.doom import DoomEnv, DoomMatch

pytestmark = needs_namespaces

A, B = "player_0", "player_1"
FIRE, OWN_FEET = ["ATTACK"], ["ATTACK", {"LOOK_UP_DOWN_DELTA": -10}]


@pytest.fixture
def match():
    """Makes DoomMatches that are closed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(
            contextlib.closing(DoomMatch(*arguments, **options))
        )


def hold(env, actions, steps=10_000):
    results = []
    while env.agents and len(results) < steps:
        results.append(env.step(dict(zip(env.agents, actions, strict=True))))
    return results


def returns(results, agent):
    return sum(result[1][agent] for result in results)


def test_pettingzoo_accepts_it(match):
    env = match("multi_duel", episode_timeout=40, frame_skip=4)
    assert isinstance(env, ParallelEnv) and isinstance(env.np_random, np.random.Generator)
    parallel_api_test(env, num_cycles=20)
    parallel_seed_test(lambda: match("multi_duel", episode_timeout=40), num_cycles=20)


def test_players_make_a_match_and_nothing_starts_before_a_reset():
    with contextlib.closing(doom_env("cig", players=3)) as env:
        assert env.possible_agents == [A, B, "player_2"] and not engines()
        assert env._agent_extras()[B] == dict.fromkeys(
            ["kills", "scenario_return", "frags", "deaths"], 0
        )
        with DoomEnv("cig") as alone:
            assert env.observation_space(B) == alone.observation_space
            assert env.action_space(B) == alone.action_space
        for call in (lambda: env.step({}), env.render, env.get_game_variables):
            with pytest.raises(ResetNeeded):
                call()


@cases("players", [3], [2, 8])
def test_every_seat_acts_with_the_same_delay(match, players):
    actions = [[], ["MOVE_FORWARD", {"TURN_LEFT_RIGHT_DELTA": 3}]]
    env = match("cig", players, actions=actions, variables=["ANGLE", "VELOCITY_X", "VELOCITY_Y"])
    env.reset(seed=0)
    first = env.get_game_variables()
    for action, expected_turn in [(1, 0), (0, 3), (1, 3), (1, 6), (0, 9), (0, 9)]:
        env.step(dict.fromkeys(env.agents, action))
        for agent, now in env.get_game_variables().items():
            assert round(first[agent]["ANGLE"] - now["ANGLE"]) % 360 == expected_turn
            assert bool(now["VELOCITY_X"] or now["VELOCITY_Y"]) == bool(expected_turn)


def test_seats_are_drawn_by_lot_and_every_player_starts_alive(match):
    env = match("multi_duel", variables=["PLAYER_NUMBER", "VELOCITY_X", "HEALTH"], frame_skip=4)
    seats = set()
    for seed in (1, 2):  # With these, Doom starts both players on one spot.
        env.reset(seed=seed)
        env.step({A: 4, B: 0})
        variables = env.get_game_variables()
        assert variables[A]["VELOCITY_X"] and not variables[B]["VELOCITY_X"]
        seats.add(variables[A]["PLAYER_NUMBER"])
        assert variables[A]["HEALTH"] == variables[B]["HEALTH"] == 100
    assert seats == {0, 1}


def test_frags_are_paid_the_dead_respawn_and_the_timeout_truncates(match):
    env = match("multi_duel", frame_skip=4, episode_timeout=402, shaping={"HEALTH": (1000, 0)})
    env.reward_scale = 2
    results = random_match(env, seed=1)[1:]
    assert len(results) == 101 and not env.agents
    assert results[-1][2:4] == ({A: False, B: False}, {A: True, B: True})
    assert all(set(result[0]) == {A, B} for result in results)
    figures = env._agent_extras()
    assert figures[A]["deaths"] + figures[B]["deaths"] >= 2
    for agent in (A, B):
        assert returns(results, agent) / 2 == figures[agent]["frags"]
        assert figures[agent]["scenario_return"] == figures[agent]["frags"]


@cases("seed", [1], [2, 3, 4, 6, 7, 8, 9, 10, 11])
def test_kills_and_suicides_account_for_every_death(match, seed):
    env = match("multi_duel", frame_skip=4, episode_timeout=1200)
    random_match(env, seed)
    figures = env._agent_extras()
    assert figures[A]["deaths"] + figures[B]["deaths"] > 0
    for own, other in [(figures[A], figures[B]), (figures[B], figures[A])]:
        suicides = own["kills"] - own["frags"]
        assert suicides >= 0 and own["deaths"] == other["kills"] + suicides


@cases("players,seed,steps", [(3, 2, 3)], [(3, 4, 50), (4, 2, 50), (4, 4, 50)])
def test_a_kill_counts_even_if_a_suicide_cancels_its_frag(match, tmp_path, players, seed, steps):
    """With `kill_reward`, the engine itself pays for each kill."""
    rules = "kill_reward = 1\ngame_args = +sv_spawnfarthest 0 +sv_respawnprotect 0"
    forward = ["MOVE_FORWARD"]
    actions = [[*FIRE, *forward], [*forward, "SPEED"], [*FIRE, "MOVE_RIGHT", *forward]]
    env = match(write_arena(tmp_path / "my.cfg", rules), players, actions=actions, frame_skip=30)
    random_match(env, seed, steps)
    figures = env._agent_extras().values()
    assert [own["kills"] for own in figures] == [own["scenario_return"] for own in figures]
    assert any(own["kills"] > max(own["frags"], 0) for own in figures)


@cases("players,bots", [(3, 0)], [(2, 2), (5, 0)])
def test_telefrags_before_the_first_frame_do_not_count(match, tmp_path, players, bots):
    rules = "game_args = +fraglimit 2 +sv_spawnfarthest 0"
    frags = ["FRAGCOUNT", *(f"PLAYER{number}_FRAGCOUNT" for number in range(1, 6))]
    env = match(write_arena(tmp_path / "my.cfg", rules), players, bots=bots, variables=frags)
    env.reset(seed=0)
    assert any(env._match.scoreboard.early_frags)
    hold(env, [0] * players, 1)
    assert env.agents
    for by_agent in (env.get_game_variables(), env._agent_extras()):
        assert not any(value for own in by_agent.values() for value in own.values())
    terminated = hold(env, [0] * players, 400)[-1][2][A]
    assert terminated == (max(env.get_game_variables()[A].values()) >= 2)
    assert terminated or bots  # With bots, nobody gets past one frag here.


def test_a_suicide_costs_a_frag_but_no_kill(match):
    env = match("cig", actions=[[], OWN_FEET], frame_skip=4, episode_timeout=400)
    env.reset(seed=0)
    hold(env, [0, 1])
    figures = env._agent_extras()
    assert figures[B]["frags"] == -figures[B]["deaths"] < 0 == figures[B]["kills"]
    assert not any(figures[A].values())


@cases("frame_skip", [7], [1, 2, 4])
def test_a_map_that_ends_at_a_death_terminates_and_still_pays(match, frame_skip):
    actions = [FIRE, [*FIRE, "TURN_LEFT"], [*FIRE, "TURN_RIGHT"]]
    env = match("multi", actions=actions, frame_skip=frame_skip)
    env.reset(seed=1)
    generator, results = np.random.default_rng(0), []
    while env.agents:
        results += hold(env, generator.integers(3, size=2), 28 // frame_skip)
    assert results[-1][2:4] == ({A: True, B: True}, {A: False, B: False})
    figures = env._agent_extras()
    loser, winner = sorted((A, B), key=lambda agent: figures[agent]["frags"])
    assert figures[winner]["frags"] == figures[winner]["kills"] == figures[loser]["deaths"] == 1
    assert (returns(results, winner), returns(results, loser)) == (1, 0)


@pytest.mark.matrix
def test_limits_in_game_args_end_the_match(match, tmp_path):
    env = match(write_arena(tmp_path / "time.cfg", "game_args = +timelimit 0.02"))
    results = random_match(env, seed=0)[1:]
    assert len(results) == 42 and results[-1][3] == {A: True, B: True}
    env = match(write_arena(tmp_path / "frags.cfg", "game_args = +fraglimit 1"), frame_skip=4)
    results = random_match(env, seed=1)[1:]
    assert results[-1][2] == {A: True, B: True} and max(results[-1][1].values()) == 1


@pytest.mark.matrix
def test_a_scenario_without_a_limit_lasts_two_minutes(match):
    assert len(random_match(match("multi_duel", frame_skip=20), seed=0)) == 1 + 210


@pytest.mark.matrix
def test_a_crash_for_lack_of_starts_names_the_fix(match, tmp_path):
    env = match(write_arena(tmp_path / "my.cfg", ""), 4)
    with pytest.raises(vizdoom.ViZDoomErrorException, match="sv_spawnfarthest 0"):
        env.reset(seed=0)


@pytest.mark.matrix
def test_a_duel_map_takes_more_players_than_it_has_starts(match):
    env = match("multi_duel", 4, frame_skip=10)
    env.reset(seed=0)
    assert len(hold(env, [0] * 4, 40)) == 40


def test_maps_bots_and_buffers(match):
    options = {"buffers": ["depth", "gamevariables"], "variables": ["PLAYER_COUNT"]}
    env = match("cig", bots=2, color=True, frame_stack=2, **options)
    first = env.reset(seed=0)[0][B]
    assert first in env.observation_space(B) and first["gamevariables"] == [4]
    other = env.reset(seed=0, options={"map": "MAP02", "skill": 1})[0][B]
    assert (other["depth"] != first["depth"]).any() and env.map == "MAP01"
    with pytest.raises(ValueError, match="Did you mean 'map'"):
        env.reset(options={"doom_map": "MAP02"})
    for name, value, message in [
        ("map", "MAP03", "no map 'MAP03'"),
        ("skill", 6, "no skill 6"),
        ("render_resolution", "1x1", "resolution"),
        ("bots", 1, "bots is fixed"),
    ]:
        with pytest.raises(ValueError, match=message):
            setattr(env, name, value)


def test_a_film_is_in_colour_and_leaves_the_observations_alone(match):
    env = match("multi_duel", frame_skip=4)
    expected = checksums(random_match(env, seed=1, steps=40))
    gray = env.render()
    assert gray.shape == (120, 320, 3)
    env.render_resolution = "320x240"
    assert checksums(random_match(env, seed=1, steps=40)) == expected
    film = env.render()
    assert film.shape == (240, 640, 3) and (film[..., 0] != film[..., 2]).any()
    assert np.corrcoef(film[::2, ::2, 1].ravel(), gray[..., 1].ravel())[0, 1] > 0.7


@pytest.mark.matrix
def test_many_views_take_two_rows(match):
    env = match("cig", 5)
    env.reset(seed=0)
    picture = env.render()
    assert picture.shape == (240, 480, 3) and not picture[120:, 320:].any()


@pytest.mark.matrix
def test_a_file_whose_path_has_spaces_reaches_the_engines(match, tmp_path):
    (tmp_path / "my patch.deh").write_text(
        "Patch File for DeHackEd v3.0\nDoom version = 21\nPatch format = 6\n\n"
        "Misc 0\nInitial Health = 77\n"
    )
    config = write_arena(tmp_path / "my.cfg", 'game_args = -deh "my patch.deh" +sv_cheats 0')
    env = match(config, variables=["HEALTH"])
    env.reset(seed=0)
    assert env.get_game_variables()[B] == {"HEALTH": 77}


def test_a_bad_action_is_refused_and_the_match_goes_on(match):
    env = match("multi_duel")
    env.reset(seed=0)
    with pytest.raises(ValueError, match="player_1 has no action"):
        env.step({A: 0})
    with pytest.raises(ValueError, match="from 0 to 7, not 8"):
        env.step({A: 0, B: 8})
    env.step({A: 0, B: 0})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"players": 1}, ValueError, "players must be .* at least 2"),
        ({"players": 9}, ValueError, "at most 8 players"),
        ({"bots": 15}, ValueError, "room for 14 bots"),
        ({"network": "lan"}, ValueError, "'private' or 'host'"),
        ({"demo_dir": "demos"}, ValueError, "Leave out demo_dir"),
        ({"episode_timeout": -1}, ValueError, "episode_timeout must be"),
        ({"colour": True}, TypeError, "Did you mean 'color'"),
        ({"render_mode": "human"}, ValueError, "render_mode is"),
        ({"map": "E1M1"}, ValueError, "no map 'E1M1'"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        DoomMatch("cig", **options)


def test_bad_scenarios(match, tmp_path):
    with pytest.raises(TypeError, match=r"Put its settings in a \.cfg file"):
        DoomMatch(raw_game())
    with pytest.raises(ValueError, match="Remove -host from the game_args"):
        DoomMatch(write_arena(tmp_path / "my.cfg", "game_args = -host 1"))
    with pytest.raises(ValueError, match="not a deathmatch map"):
        match(write_config(tmp_path / "basic.cfg")).reset()
    assert not engines()


def test_only_matches_need_pettingzoo():
    result = run_python(
        "-c",
        "import sys; sys.modules['pettingzoo'] = None\n"
        "from vecenv.doom import DoomEnv\nprint('imported')\nfrom vecenv.doom import DoomMatch",
    )
    assert result.stdout == "imported\n" and "vecenv[pettingzoo]" in result.stderr
