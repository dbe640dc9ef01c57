"""Turn-based envs, beside PettingZoo's own `agent_iter` loop."""

import copy
import json
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_speaker_listener_v4
from pettingzoo import AECEnv
from pettingzoo.classic import connect_four_v3, tictactoe_v3
from pettingzoo.utils import turn_based_aec_to_parallel

from tests.interruptions import kill
from tests.matrix import combinations
from tests.support import assert_same
from vecenv.multiagent import AgentRows, MultiAgentVecEnv, TeamPolicy, by_agent, merge_agents
from vecenv.multiagent.sb3 import SB3AgentRows
from vecenv.sampling import PolicyOutput, Sampler, WorkerSampler

pytestmark = pytest.mark.usefixtures("preloaded_workers")


class Relay(AECEnv):
    """Turns fall by chance, every move pays everyone, and agents drop out while they wait.

    Looking draws from the dice, into one buffer.
    """

    metadata: ClassVar = {"name": "relay"}
    possible_agents: ClassVar = ["a", "b", "c"]

    def __init__(self, length=12):
        self.length, self.buffer = length, np.zeros(2)

    def observation_space(self, agent):
        return spaces.Box(0, 100, (2,), np.float64)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "dice"):
            self.dice = np.random.default_rng(seed)
        self.agents, self.agent_selection, self.t = [*self.possible_agents], "a", 0
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        self.buffer[:] = self.t, self.dice.random()
        return self.buffer

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
            if self.agents and self.agent_selection not in self.agents:
                self.agent_selection = self.agents[0]
            return
        self.t += 1
        self._cumulative_rewards[mover] = 0
        for agent in self.agents:
            self.rewards[agent] = int(action + self.dice.integers(10))
            self.terminations[agent] |= self.dice.random() < 0.06
            self.truncations[agent] = self.t >= self.length
        self._accumulate_rewards()
        self.agent_selection = self.agents[self.dice.integers(len(self.agents))]


def wrapped_tictactoe():
    return turn_based_aec_to_parallel(tictactoe_v3.env())


def flat(observation):
    return np.ravel(
        observation["observation"] if type(observation) is dict else observation
    ).tolist()


def choose(observation):
    if not isinstance(observation, dict):
        return int(abs(observation.sum()) * 100) % 3
    legal, board = np.flatnonzero(observation["action_mask"]), observation["observation"].ravel()
    return legal[int(board @ np.arange(len(board)) ** 2) % len(legal)] if len(legal) else 0


def row_of(batch, *index):
    return (
        {key: part[index] for key, part in batch.items()} if type(batch) is dict else batch[index]
    )


def policy(observations):
    rows = len(observations["action_mask"] if type(observations) is dict else observations)
    actions = np.array([choose(row_of(observations, row)) for row in range(rows)])
    return PolicyOutput(actions, {"doubled": 2 * actions})


def plain_transitions(env, seed, episodes):
    found = {agent: [] for agent in env.possible_agents}
    for episode in range(episodes):
        env.reset(seed=None if episode else seed)
        moves = {}
        for agent in env.agent_iter():
            observation, reward, terminated, truncated, _ = copy.deepcopy(env.last())
            if agent in moves:
                outcome = flat(observation), reward, bool(terminated), bool(truncated)
                found[agent].append((*moves[agent], *outcome))
            action = None if terminated or truncated else choose(observation)
            moves[agent] = agent not in moves, flat(observation), action
            env.step(action)
    return found


def transitions(rollout, column):
    r, after = rollout, rollout.next_observations
    assert_same(r.extras["doubled"][r.valid], 2 * r.actions[r.valid])
    return [
        (
            *(r.episode_starts[at], flat(row_of(r.observations, *at)), r.actions[at]),
            *(flat(row_of(after, *at)), r.rewards[at], r.terminated[at], r.truncated[at]),
        )
        for at in ((t, column) for t in np.flatnonzero(r.valid[:, column]))
    ]


def team(envs):
    return TeamPolicy(envs, {agent: partial(policy) for agent in envs.possible_agents})


GAMES = {
    "relay": (Relay, Relay),
    "tic-tac-toe": (tictactoe_v3.env, tictactoe_v3.env),
    "connect four": (connect_four_v3.env, connect_four_v3.env),
    "wrapped": (wrapped_tictactoe, tictactoe_v3.env),
    "unequal spaces": (simple_speaker_listener_v4.env, simple_speaker_listener_v4.env),
}


@combinations(game=GAMES, mode=["NextStep", "SameStep", "Disabled"], kind=[Sampler, WorkerSampler])
def test_transitions_are_those_of_agent_iter_however_rollouts_are_cut(game, mode, kind):
    factory, plain = GAMES[game]
    with MultiAgentVecEnv([factory] * 2, autoreset_mode=mode, num_workers=1) as envs:
        sampler = kind(envs.joint, team(envs), seed=3)
        joints = [sampler.steps(steps) for steps in [1, 1, 2, 3, 1, 17, 1, 5] * 3]
    for env_id in range(2):
        for agent, expected in plain_transitions(plain(), 3 + env_id, 30).items():
            own = [row for joint in joints for row in transitions(by_agent(joint)[agent], env_id)]
            assert len(own) > 10
            assert own == expected[: len(own)]
    for joint in joints:
        for i, own in enumerate(by_agent(joint).values()):
            assert not (own.valid & ~joint.observations["alive"][..., i])[1:].any()


def test_a_step_is_one_move_and_the_loser_is_paid():
    with MultiAgentVecEnv([tictactoe_v3.env], num_workers=0) as envs:
        _, infos = envs.reset(seed=0)
        for turn, move in enumerate([0, 3, 1, 4, 2]):
            mover, other = envs.possible_agents[:: -1 if turn % 2 else 1]
            assert (infos["alive"][mover][0], infos["alive"][other][0]) == (True, False)
            masks = envs.action_masks()
            assert (masks[mover].sum(), masks[other].sum()) == (9 - turn, 9)
            _, rewards, terminated, _, infos = envs.step({mover: [move], other: [0]})
        assert_same(rewards, {"player_1": np.array([1.0]), "player_2": np.array([-1.0])})
        assert terminated["player_1"][0] and terminated["player_2"][0] and infos["episode_over"][0]
        assert envs.log().extras["return_player_2"].tolist() == [-1]


def test_returns_and_sequences_pass_over_the_waiting():
    with MultiAgentVecEnv([Relay] * 3, num_workers=0) as envs:
        merged = merge_agents(Sampler(envs.joint, TeamPolicy(envs, policy), seed=0).steps(60))
    returns = merged.returns(0.5, bootstrap=lambda observations: observations[:, 0])
    after = merged.next_observations
    for column in range(9):
        later = None
        for t in np.flatnonzero(merged.valid[:, column])[::-1]:
            if merged.terminated[t, column]:
                later = 0
            elif later is None or merged.truncated[t, column]:
                later = after[t, column, 0]
            later = merged.rewards[t, column] + 0.5 * later
            assert returns[t, column] == pytest.approx(later)
    (batch,) = merged.sequences(4)
    assert batch.valid.sum() == merged.valid.sum()
    assert not (batch.valid[1:] & ~batch.valid[:-1]).any()
    assert (np.diff(batch.steps, axis=0)[batch.valid[1:]] > 0).all()


def test_episodes_hold_an_agents_own_moves():
    with MultiAgentVecEnv([Relay] * 2, num_workers=0) as envs:
        sampler = Sampler(envs.joint, TeamPolicy(envs, policy), seed=0)
        episodes, short = sampler.episodes(8), sampler.episodes(8, max_steps=5)
    for joint in episodes:
        own = by_agent(joint)
        for agent, expected in plain_transitions(Relay(), joint.seed, 1).items():
            e = own.get(agent, ())
            rows = [
                (
                    *(t == 0, flat(e.observations[t]), e.actions[t], flat(e.observations[t + 1])),
                    *(e.rewards[t], e.terminated[t], e.truncated[t]),
                )
                for t in range(len(e))
            ]
            assert rows == expected
    for e in (e for joint in short for e in by_agent(joint).values()):
        assert (e.terminated | e.truncated).tolist() == [False] * (len(e) - 1) + [True]
        assert e.observations[:, 1].all()  # No blank.


class CountsItsMoves:
    bias = 0

    def initial_state(self, rows):
        return np.zeros(rows, int)

    def set_weights(self, bias):
        self.bias = bias

    def __call__(self, observations, state):
        actions = (np.random.randint(3, size=len(state)) + self.bias) % 3
        return PolicyOutput(actions, {"doubled": 2 * actions}), state + 1


@pytest.mark.matrix
def test_a_recurrent_team_heals_and_resumes_with_its_open_moves(tmp_path):
    def begin(envs):
        policies = {agent: CountsItsMoves() for agent in envs.possible_agents}
        return WorkerSampler(envs.joint, TeamPolicy(envs, policies), seed=1)

    def play(sampler, count):
        sampler.set_weights({"b": 1})
        merged = [merge_agents(sampler.steps(3)) for _ in range(count)]
        return [
            [(*row, s) for r in merged for row, s in zip(*with_states(r, column), strict=True)]
            for column in range(6)
        ]

    def with_states(rollout, column):
        return transitions(rollout, column), rollout.states[rollout.valid[:, column], column]

    make = partial(MultiAgentVecEnv, [Relay] * 2, max_restarts=1, autoreset_mode="SameStep")
    with make() as envs:
        sampler = begin(envs)
        first = play(sampler, 5)
        envs.save_state(tmp_path / "envs")
        saved = json.dumps(sampler.state_dict())
        second = play(sampler, 8)
    for before, after in zip(first, second, strict=True):
        moves = 0
        for is_start, *_, state in before + after:
            moves = 0 if is_start else moves + 1
            assert state == moves
    with make() as envs:
        sampler = begin(envs)
        sampler.resume(envs.joint.load_state(tmp_path / "envs")[0], json.loads(saved))
        resumed = play(sampler, 3)
        kill(envs, 0)
        assert [a + b for a, b in zip(resumed, play(sampler, 5), strict=True)] == second


def test_a_limit_truncates_those_that_wait_too():
    with MultiAgentVecEnv([connect_four_v3.env], num_workers=0, max_episode_steps=4) as envs:
        own = by_agent(Sampler(envs.joint, TeamPolicy(envs, policy), seed=0).steps(9))
        assert envs.log().lengths.tolist() == [4, 4]
    for rollout in own.values():
        assert rollout.truncated[rollout.valid].tolist() == [False, True] * 2
        assert rollout.next_observations["observation"][rollout.truncated].sum() == 2 * 4


@pytest.mark.parametrize("view", [AgentRows, SB3AgentRows])
def test_rows_of_a_wrapped_game_pay_the_loser_and_mark_who_moves(view):
    mode = "NextStep" if view is AgentRows else "SameStep"
    with MultiAgentVecEnv([wrapped_tictactoe], num_workers=0, autoreset_mode=mode) as envs:
        rows = view(envs)
        rows.reset()
        for _ in range(2):
            for turn, move in enumerate([0, 3, 1, 4, 2]):
                _, rewards, done, *_, infos = rows.step(np.array([move, move]))
                assert done.tolist() == [turn == 4] * 2
                if view is SB3AgentRows:
                    assert [info["acted"] for info in infos] == [turn % 2 == 0, turn % 2 == 1]
            assert rewards.tolist() == [1, -1]
            if view is AgentRows:
                assert rows.step(np.zeros(2, int))[-1]["alive"].tolist() == [True, False]
    with (
        MultiAgentVecEnv([tictactoe_v3.env], num_workers=0, autoreset_mode=mode) as envs,
        pytest.raises(ValueError, match="merge_agents"),
    ):
        view(envs)


def test_a_checkpoint_that_counts_the_waiting_as_alive_still_loads():
    with MultiAgentVecEnv([wrapped_tictactoe], journal=True, num_workers=0) as envs:
        envs.load_state(Path(__file__).with_name("tictactoe-format-2.checkpoint"))
        infos = envs.step({"player_1": [0], "player_2": [4]})[-1]
        assert (infos["alive"]["player_1"][0], infos["alive"]["player_2"][0]) == (True, False)
        assert envs.step({"player_1": [2], "player_2": [0]})[1]["player_2"].tolist() == [-1]


def test_rewards_that_only_last_reports_are_paid_with_a_warning():
    class Hasty(Relay):
        def step(self, action):
            super().step(action)
            self._clear_rewards()

    with MultiAgentVecEnv([Hasty], num_workers=0) as envs, pytest.warns(match="api_test"):
        own = transitions(by_agent(Sampler(envs.joint, team(envs), seed=0).steps(30))["a"], 0)
    assert own == plain_transitions(Hasty(), 0, 9)["a"][: len(own)]


def test_an_agent_that_never_leaves_is_named():
    class Stuck(Relay):
        def _was_dead_step(self, action):
            pass

    with (
        MultiAgentVecEnv([Stuck], num_workers=0) as envs,
        pytest.raises(ValueError, match="_was_dead_step"),
    ):
        Sampler(envs.joint, team(envs), seed=0).steps(30)


def test_rows_of_a_wrapped_game_can_be_sampled():
    with MultiAgentVecEnv([wrapped_tictactoe] * 2, num_workers=0) as envs:
        assert Sampler(AgentRows(envs), policy, seed=0).steps(8).actions.shape == (8, 4)


def test_rows_of_a_wrapped_game_follow_a_reset_behind_them_but_no_move():
    with MultiAgentVecEnv([wrapped_tictactoe], num_workers=0) as envs:
        rows = AgentRows(envs)
        envs.reset(seed=0)
        assert rows.step([0, 0])[2].tolist() == [False, False]
        envs.step({"player_1": [1], "player_2": [1]})
        with pytest.raises(RuntimeError, match="who waits for a turn"):
            rows.step([2, 2])


def test_an_agent_that_waits_is_told_at_its_turn_that_it_starts_anew():
    class Listening:
        def act(self, observations, env_ids, episode_starts):
            return PolicyOutput(observations["action_mask"].argmax(1), {"anew": episode_starts})

    with MultiAgentVecEnv([wrapped_tictactoe], num_workers=0, journal=True) as envs:
        sampler = Sampler(envs.joint, TeamPolicy(envs, Listening()), seed=0)
        sampler.steps(2)
        envs.step({"player_1": [8], "player_2": [8]})
        told = sampler.steps(3).extras
    assert told["anew['player_2']"][:, 0].tolist() == [True, False, False]
    assert told["anew['player_1']"][:, 0].tolist() == [False, True, False]


def test_a_policy_that_waits_at_first_is_shown_a_legal_action():
    def first_legal(observations):
        return np.array([np.flatnonzero(mask)[0] for mask in observations["action_mask"]])

    with MultiAgentVecEnv([wrapped_tictactoe], num_workers=0) as envs:
        players = TeamPolicy(envs, {agent: partial(first_legal) for agent in envs.possible_agents})
        second = by_agent(Sampler(envs.joint, players, seed=0).steps(7))["player_2"]
    assert second.actions[second.valid].tolist() == [1, 3, 5]


def test_a_bonus_on_the_joint_rewards_reaches_the_agents():
    with MultiAgentVecEnv([tictactoe_v3.env], num_workers=0) as envs:
        joint = Sampler(envs.joint, team(envs), seed=0).steps(4)
    joint.rewards[...] += 1
    first = by_agent(joint)["player_1"]
    assert first.rewards[first.valid].tolist() == [2, 2]


def test_the_act_of_a_subclass_is_called_with_recurrent_members():
    class Judged(TeamPolicy):
        def act(self, observations, env_ids, episode_starts):
            output = super().act(observations, env_ids, episode_starts)
            return PolicyOutput(output.actions, {"value": np.ones(len(env_ids))})

    with MultiAgentVecEnv([Relay], num_workers=0) as envs:
        joint = Sampler(envs.joint, Judged(envs, CountsItsMoves()), seed=0).steps(3)
    assert joint.extras["value"].tolist() == [[1]] * 3
