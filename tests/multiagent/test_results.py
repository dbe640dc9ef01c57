"""MultiAgentVecEnv gives what a plain loop over the same envs gives."""

import csv
import doctest
import gc
import inspect
from functools import partial

import numpy as np
import pytest
from mpe2 import simple_speaker_listener_v4, simple_spread_v4, simple_tag_v4
from pettingzoo.butterfly.knights_archers_zombies import knights_archers_zombies

from tests.multiagent.envs import Arena, Mixed, PlainLoop
from tests.support import assert_not_loaded, assert_same, run_script
from vecenv import VideoRecorder
from vecenv._core.infos import info_of_row
from vecenv.multiagent import AgentRows, MultiAgentVecEnv, _vec_env

pytestmark = pytest.mark.usefixtures("preloaded_workers")

MODES = ["NextStep", "SameStep", "Disabled"]


def assert_shows(observations, infos, row, expected, loop):
    for agent in loop.env.possible_agents:
        if agent in expected[0]:
            np.testing.assert_array_equal(observations[agent][row], expected[0][agent])
        else:
            assert not observations[agent][row].any()
        assert infos["alive"][agent][row] == (agent in loop.env.agents)
        np.testing.assert_equal(info_of_row(infos[agent], row), expected[4].get(agent, {}))


def compare(factory, steps, count=3, **keywords):
    """Return how many episodes ended, and how many agents left one that went on."""
    loops = [PlainLoop(factory(), keywords.get("frame_skip", 1)) for _ in range(count)]
    mode, episodes, departures = keywords.get("autoreset_mode"), 0, 0
    with MultiAgentVecEnv([factory] * count, **keywords) as envs:
        agents = envs.possible_agents
        for number, agent in enumerate(agents):
            envs.action_space(agent).seed(number)
        observations, infos = envs.reset(seed=5)
        for row, loop in enumerate(loops):
            assert_shows(observations, infos, row, loop.reset(5 + row), loop)
        for _ in range(steps):
            actions = envs.sample_actions()
            observations, *outcomes, infos = envs.step(actions)
            for row, loop in enumerate(loops):
                own = {agent: actions[agent][row] for agent in agents}
                expected = loop.step(own) if loop.env.agents else loop.reset()
                for ours, theirs in zip(outcomes, expected[1:4], strict=True):
                    assert [ours[a][row] for a in agents] == [theirs.get(a, 0) for a in agents]
                over = not loop.env.agents
                assert infos["episode_over"][row] == over
                episodes += over
                departures += not over and any(expected[2].values())
                if over and mode == "SameStep":
                    for agent, last in expected[0].items():
                        np.testing.assert_array_equal(infos["final_obs"][row][agent], last)
                        last_info = info_of_row(infos["final_info"][agent], row)
                        np.testing.assert_equal(last_info, expected[4][agent])
                    expected = loop.reset()
                assert_shows(observations, infos, row, expected, loop)
            if mode == "Disabled" and (over := infos["episode_over"]).any():
                observations, infos = envs.reset(options={"reset_mask": over})
                for row in np.flatnonzero(over):
                    assert_shows(observations, infos, row, loops[row].reset(), loops[row])
    return episodes, departures


@pytest.mark.parametrize("frame_skip", [1, 3])
@pytest.mark.parametrize("mode", MODES)
def test_agents_that_come_and_go(mode, frame_skip):
    counts = compare(Arena, 60, autoreset_mode=mode, frame_skip=frame_skip, num_workers=0)
    assert min(counts) > 10


@pytest.mark.parametrize("keywords", [{"num_workers": 2}, {"shared_memory": False}])
def test_every_transport(keywords):
    assert min(compare(Arena, 40, autoreset_mode="SameStep", frame_skip=2, **keywords)) > 5


@pytest.mark.parametrize(
    ("factory", "keywords"),
    [
        (simple_spread_v4.parallel_env, {"num_workers": 2}),
        (partial(simple_tag_v4.parallel_env, continuous_actions=True), {"num_workers": 0}),
        (simple_speaker_listener_v4.parallel_env, {"num_workers": 0, "frame_skip": 2}),
    ],
    ids=["spread", "tag", "speaker_listener"],
)
def test_particle_envs(factory, keywords):
    assert compare(factory, 55, autoreset_mode="SameStep", **keywords)[0] >= 6


def test_knights_and_archers_die():
    # PettingZoo has renamed the first argument: the steps from one zombie to the next.
    delay, *_ = inspect.signature(knights_archers_zombies.raw_env).parameters
    factory = partial(knights_archers_zombies.parallel_env, **{delay: 2}, max_zombies=20)
    episodes, departures = compare(factory, 70, count=2, frame_skip=3, num_workers=2)
    assert episodes >= 2
    assert departures >= 1


def test_spaces_of_every_kind_and_blanks():
    with MultiAgentVecEnv([Mixed] * 2, num_workers=1) as envs:
        observations, infos = envs.reset()
        assert observations["talker"]["word"] == ("hi", "hi")
        assert infos["common"]["level"].tolist() == [3, 3]
        assert envs.single_action_space("talker").n == 2
        moves = np.full((2, 2), 0.1)  # In float64, which the float32 space must not round.
        observations, _, terminated, _, infos = envs.step({"walker": moves, "talker": [0, 1]})
        assert_same(observations["walker"], moves)
        assert terminated["talker"].all()
        assert not infos["alive"]["talker"].any()
        assert observations["talker"]["mood"].tolist() == [4, 4]
        assert observations["talker"]["action_mask"].all()
        for agent in envs.possible_agents:
            assert observations[agent] in envs.observation_space(agent)


class Forgetful(Arena):
    def step(self, actions):
        results = super().step(actions)
        self.agents = list(results[2])
        return results


@pytest.mark.parametrize("frame_skip", [1, 5])
def test_an_episode_ends_if_all_are_flagged_but_stay_listed(frame_skip):
    factory = partial(Forgetful, length=2, joins_at=0, risk=0)
    with MultiAgentVecEnv([factory], num_workers=0, frame_skip=frame_skip) as envs:
        envs.reset()
        for _ in range(2):
            envs.step(envs.sample_actions())
        assert envs.log().lengths.tolist() == [2 if frame_skip == 1 else 1]


def test_max_pool_takes_each_agents_last_two_frames():
    loop = PlainLoop(Arena(joins_at=0, risk=0.3))
    loop.reset(seed=1)
    frames = [loop.step(dict.fromkeys(Arena.possible_agents, 0))[0] for _ in range(4)]
    lives = {agent: [f[agent] for f in frames if agent in f] for agent in Arena.possible_agents}
    assert len({len(life) for life in lives.values()}) > 1
    factory = partial(Arena, joins_at=0, risk=0.3)
    with MultiAgentVecEnv([factory], num_workers=0, frame_skip=4, max_pool=True) as envs:
        envs.reset(seed=1)
        observations = envs.step({agent: [0] for agent in lives})[0]
    for agent, life in lives.items():
        assert_same(observations[agent][0], np.max(life[-2:], axis=0))


def test_results_stay_as_they_were():
    with MultiAgentVecEnv([Arena] * 2, num_workers=0, with_state=True) as envs:
        envs.reset(seed=0)
        kept = envs.step(envs.sample_actions())
        before = repr(kept)
        for _ in range(9):
            envs.step(envs.sample_actions())
    assert repr(kept) == before


def test_action_masks_from_infos_and_observations():
    with MultiAgentVecEnv([Arena] * 2, num_workers=0) as envs:
        envs.reset(seed=0)
        masks = envs.action_masks()
        assert_same(masks[7], np.array([[False, True, True]] * 2))
        assert_same(masks["late"], np.ones((2, 3), bool))

    class Talkers(Mixed):
        def action_space(self, agent):
            return super().action_space("talker")

    with MultiAgentVecEnv([Talkers], num_workers=0) as envs:
        envs.reset()
        assert envs.action_masks()["talker"].tolist() == [[False, True]]


def test_state():
    factory = partial(Arena, length=3, risk=0)
    keywords = {"with_state": True, "autoreset_mode": "SameStep", "num_workers": 0}
    with MultiAgentVecEnv([factory, partial(Arena, risk=0)], **keywords) as envs:
        assert envs.reset()[1]["state"].tolist() == [[0, 2], [0, 2]]
        for _ in range(3):
            infos = envs.step(envs.sample_actions())[4]
        assert_same(envs.state(), np.float32([[0, 2], [3, 3]]))
        assert_same(infos["state"], envs.state())
        assert infos["final_info"]["state"][0].tolist() == [3, 0]
        assert infos["final_info"]["_state"].tolist() == [True, False]


def test_attributes_reach_through_pettingzoos_wrappers():
    with MultiAgentVecEnv([simple_spread_v4.parallel_env] * 2, num_workers=0) as envs:
        envs.set_attr("max_cycles", [1, 9])
        envs.reset(seed=0)
        assert envs.state().shape == (2, 54)
        assert envs.step(envs.sample_actions())[4]["episode_over"].tolist() == [True, False]
        assert envs.get_attr("max_cycles") == (1, 9)
        assert envs.call("action_space", "agent_0")[0].n == 5
        with pytest.raises(AttributeError, match="nothing"):
            envs.get_attr("nothing")


def test_tasks_subsets_and_pictures():
    with MultiAgentVecEnv([partial(Arena, length=1)] * 2, num_workers=0) as envs:
        envs.reset_task([{"goal": 1}, {"goal": 2}])
        envs.send({agent: [2] for agent in envs.possible_agents}, [1])
        _, rewards, _, _, infos, env_ids = envs.recv()
        assert (env_ids.tolist(), rewards[7].tolist()) == ([1], [3])
        assert infos["episode_over"].tolist() == [True]
        picture = envs.render_tiled()
        assert picture.shape == (8, 6, 3)
        assert picture[::4, 0, 0].tolist() == [0, 1]
        envs.step_async(envs.sample_actions())
        envs.step_wait()
        assert envs.get_attr("options") == ({"goal": 1}, {"goal": 2})


@pytest.mark.parametrize("mode", MODES[:2])
def test_logs_hold_the_teams_return_and_each_agents(mode, tmp_path):
    factory = partial(Arena, length=3, risk=0)
    with MultiAgentVecEnv([factory], num_workers=0, autoreset_mode=mode, log_dir=tmp_path) as envs:
        envs.reset()
        for _ in range(7):
            envs.step({7: [0], ("red", 1): [1], "late": [2]})
        stats = envs.log()
    assert (stats.returns.tolist(), stats.lengths.tolist()) == ([12.5] * 2, [3] * 2)
    assert [values.tolist() for values in stats.extras.values()] == [[3] * 2, [6] * 2, [3.5] * 2]
    rows = list(csv.DictReader((tmp_path / "0.monitor.csv").read_text().splitlines()[1:]))
    assert [(row["r"], row["return_late"]) for row in rows] == [("12.5", "3.5")] * 2


def test_the_joint_envs_outlive_their_owner_and_can_be_recorded(tmp_path):
    joint = MultiAgentVecEnv([Arena] * 2, num_workers=0).joint
    gc.collect()
    with VideoRecorder(joint, tmp_path / "arena.gif") as recorder:
        recorder.reset(seed=0)
        rewards = recorder.step({agent: [0, 2] for agent in Arena.possible_agents})[1]
    assert rewards.tolist() == [[1, 1, 0], [3, 3, 0]]
    assert (tmp_path / "arena.gif").read_bytes().startswith(b"GIF")


def test_workers_import_nothing_of_the_parents_side():
    loaded = run_script("import sys, vecenv.multiagent._joint; print(*sys.modules)").split()
    assert "vecenv.multiagent._joint" in loaded
    assert_not_loaded(loaded, "vecenv._vector", "vecenv._engine.pool", "vecenv.sampling", "torch")


def test_the_docstring_runs():
    assert doctest.testmod(_vec_env) == (0, 3)


def test_dropped_rows_leave_the_envs_open():
    with MultiAgentVecEnv([Arena], num_workers=0) as envs:
        AgentRows(envs)
        assert not envs.joint.closed
