"""Policies for several agents, and the rollouts and episodes that each agent gets."""

from functools import partial

import numpy as np
import pytest
from mpe2 import simple_adversary_v3

from tests.multiagent.envs import Arena, PlainLoop
from tests.sampling.support import Counting, contents
from tests.support import assert_same
from vecenv.multiagent import AgentRows, MultiAgentVecEnv, TeamPolicy, by_agent, merge_agents
from vecenv.sampling import Episode, PolicyOutput, Sampler, WorkerSampler, evaluate

pytestmark = pytest.mark.usefixtures("preloaded_workers")

AGENTS = Arena.possible_agents


def choose(observations):
    return (observations[..., 2] * 3).astype(int)


def policy(observations):
    return PolicyOutput(choose(observations), {"number": observations[:, 1]})


def plain_transitions(seed, steps, filler, **options):
    """Each agent's transitions from one env. With `filler`, a reset takes up a step."""
    loop, found = PlainLoop(Arena(**options)), {agent: [] for agent in AGENTS}
    seen, playing = loop.reset(seed)[0], []
    for _ in range(steps):
        if not loop.env.agents:
            seen, playing = loop.reset()[0], []
            if filler:
                continue
        actions = {agent: choose(seen[agent]) for agent in loop.env.agents}
        results = loop.step(actions)
        for agent, action in actions.items():
            after, *outcome = (result[agent] for result in results[:4])
            found[agent].append((*seen[agent], action, *after, *outcome, agent not in playing))
        seen, playing = results[0], actions
    return found


def transitions(rollout, column):
    r = rollout
    parts = r.observations, r.actions, r.next_observations, r.rewards, r.terminated, r.truncated
    rows = np.column_stack([part[:, column] for part in (*parts, r.episode_starts)])
    return [tuple(row) for row in rows[r.valid[:, column]]]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_rollouts_hold_exactly_the_transitions_of_a_plain_loop(mode, overlap):
    with MultiAgentVecEnv([Arena] * 2, num_workers=0, autoreset_mode=mode) as envs:
        sampler = Sampler(envs.joint, TeamPolicy(envs, policy), seed=4, overlap=overlap)
        rollouts = [sampler.steps(20), sampler.steps(20)]
    for env_id in range(2):
        expected = plain_transitions(4 + env_id, 40, mode == "NextStep")
        for i, agent in enumerate(AGENTS):
            own = [transitions(by_agent(rollout)[agent], env_id) for rollout in rollouts]
            merged = [transitions(merge_agents(rollout), env_id * 3 + i) for rollout in rollouts]
            assert own[0] + own[1] == merged[0] + merged[1] == expected[agent]
    merged = merge_agents(rollouts[0])
    assert not merged.valid.all()
    assert not merged.returns()[~merged.valid].any()
    (batch,) = merged.minibatches()
    assert_same(batch.extras["number"], np.float32(batch.env_ids % 3 + 1))


def test_a_policy_for_each_side_and_one_call_for_each_policy():
    class Good:
        def __init__(self):
            self.shapes = []

        def decide(self, observations):
            self.shapes.append(observations.shape)
            return PolicyOutput(np.full(len(observations), 2), {"x": observations[:, 0]})

    good = Good()
    policies = {"adversary_0": lambda o: [1] * len(o), "agent_0": good.decide}
    with MultiAgentVecEnv([simple_adversary_v3.parallel_env] * 2, num_workers=0) as envs:
        with pytest.raises(ValueError, match="Give one for each"):
            TeamPolicy(envs, policies)
        with pytest.raises(ValueError, match="equal spaces"):
            TeamPolicy(envs, good.decide)
        with pytest.raises(ValueError, match="equal spaces"):
            AgentRows(envs)
        team = TeamPolicy(envs, policies | {"agent_1": good.decide})
        rollout = Sampler(envs.joint, team, seed=0).steps(3)
        assert good.shapes == [(4, 10)] * 3
        assert evaluate(envs.joint, team, 2).returns.shape == (2, 3)
    adversary = by_agent(rollout)["adversary_0"]
    assert (adversary.observations.shape, adversary.extras) == ((3, 2, 8), {})
    assert (adversary.actions == 1).all()
    ours = merge_agents(rollout, ["agent_0", "agent_1"])
    assert_same(ours.actions, np.full((3, 4), 2))
    assert_same(ours.extras["x"], ours.observations[..., 0])
    with pytest.raises(ValueError, match="share a policy"):
        merge_agents(rollout)
    with pytest.raises(ValueError, match="must be a list"):
        merge_agents(rollout, "agent_0")
    with pytest.raises(TypeError, match=r"envs\.joint"):
        by_agent(adversary)


def test_a_central_policy_sees_everything():
    def central(joint):
        actions = {agent: joint["alive"].sum(axis=1) - 1 for agent in joint["agents"]}
        return PolicyOutput(actions, {"value": joint["state"][:, 0]})

    with MultiAgentVecEnv([partial(Arena, risk=0)], num_workers=0, with_state=True) as envs:
        late = by_agent(Sampler(envs.joint, central).steps(4))["late"]
    assert late.valid[:, 0].tolist() == [False, False, True, True]
    assert late.rewards[:, 0].tolist() == [0, 0, 3, 3]
    assert late.extras["value"][:, 0].tolist() == [0, 1, 2, 3]


def test_memory_starts_afresh_when_an_agent_joins():
    class Counter:
        ages = np.zeros(6, int)

        def act(self, observations, rows, starts):
            self.ages[rows] = np.where(starts, 0, self.ages[rows] + 1)
            return PolicyOutput(choose(observations), {"age": self.ages[rows]})

    with MultiAgentVecEnv([partial(Arena, length=4, risk=0)] * 2, num_workers=0) as envs:
        rollouts = by_agent(Sampler(envs.joint, TeamPolicy(envs, Counter())).steps(10))
    for agent, ages in [(7, [0, 1, 2, 3] * 2), ("late", [0, 1] * 2)]:
        assert rollouts[agent].extras["age"][rollouts[agent].valid[:, 1], 1].tolist() == ages


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_episodes_hold_only_an_agents_own_steps(mode, tmp_path):
    with MultiAgentVecEnv([Arena] * 2, num_workers=0, autoreset_mode=mode) as envs:
        sampler = Sampler(envs.joint, TeamPolicy(envs, policy), seed=0)
        episodes, (short,) = sampler.episodes(6), sampler.episodes(1, max_steps=1)
    for joint in episodes:
        expected = plain_transitions(joint.seed, len(joint), filler=False)
        own = by_agent(joint)
        assert list(own) == [agent for agent in AGENTS if expected[agent]]
        for agent, e in own.items():
            parts = e.observations[:-1], e.actions, e.observations[1:], e.rewards
            rows = np.column_stack([*parts, e.terminated, e.truncated])
            assert [tuple(row) for row in rows] == [row[:-1] for row in expected[agent]]
            assert e.infos["t"].tolist() == e.observations[1:, 0].tolist()
            assert len(e.extras["number"]) == len(e)
    assert [(e.terminated | e.truncated).tolist() for e in by_agent(short).values()] == [[True]] * 2
    own[7].save(tmp_path / "episode")
    assert_same(Episode.load(tmp_path / "episode").rewards, own[7].rewards)


def test_agent_rows_mark_absent_agents_as_gymnasium_marks_fillers():
    with MultiAgentVecEnv([Arena] * 2, num_workers=0) as envs:
        rows = AgentRows(envs)
        with pytest.warns(match="absent at reset"):
            observations, infos = rows.reset(seed=4)
        assert observations in rows.observation_space
        assert infos["alive"].tolist() == [True, True, False] * 2
        assert rows.action_masks()[:, 0].tolist() == [False, False, True] * 2
        for _ in range(30):
            acted = infos["alive"]
            observations, rewards, terminated, truncated, infos = rows.step(np.ones(6, int))
            assert_same(terminated | truncated, ~infos["alive"])
            assert_same(rewards, 2.0 * acted)
            assert infos["t"][acted].tolist() == observations[acted, 0].tolist()
        with pytest.raises(ValueError, match="must hold 6 actions"):
            rows.step([0, 0])
        with pytest.raises(ValueError, match="begin together"):
            rows.reset(options={"reset_mask": terminated})


def test_a_sampler_leaves_out_the_first_step_of_an_agent_that_is_absent_at_reset():
    with MultiAgentVecEnv([Arena], num_workers=0) as envs:
        sampler = Sampler(AgentRows(envs), policy, seed=4)
        with pytest.warns(match="absent at reset"):
            rollout = sampler.steps(40)
        envs.reset()
        with pytest.raises(RuntimeError, match=r"AgentRows.*sampler\.resume"):
            sampler.steps(1)
    assert transitions(rollout, 2) == plain_transitions(4, 40, filler=True)["late"]


def test_agent_rows_follow_the_envs_behind_them():
    with MultiAgentVecEnv([partial(Arena, risk=0)], num_workers=0, journal=True) as envs:
        rows = AgentRows(envs)

        def rewards():
            return rows.step([1, 1, 1])[1].tolist()

        envs.reset(seed=0)
        assert [rewards() for _ in range(3)] == [[2, 2, 0], [2, 2, 0], [2, 2, 2]]
        with_all_three = envs.snapshot()
        envs.reset()
        assert rewards() == [2, 2, 0]
        envs.restore(with_all_three)
        assert rewards() == [2, 2, 2]


def test_agent_rows_under_a_single_agent_sampler():
    with MultiAgentVecEnv([partial(Arena, joins_at=0)] * 2, num_workers=0) as envs:
        rollout = Sampler(AgentRows(envs), policy, seed=4).steps(40)
    for env_id in range(2):
        expected = plain_transitions(4 + env_id, 40, filler=True, joins_at=0)
        for i, agent in enumerate(AGENTS):
            assert transitions(rollout, env_id * 3 + i) == expected[agent]


def test_agent_rows_name_the_autoreset_they_need():
    with (
        MultiAgentVecEnv([Arena], num_workers=0, autoreset_mode="SameStep") as envs,
        pytest.raises(ValueError, match='autoreset_mode="NextStep"'),
    ):
        AgentRows(envs)


def test_a_recurrent_team_plays_alike_in_the_workers():
    class Patient(Counting):
        def __call__(self, observations, state):
            return super().__call__(observations.astype(np.float32), state)

    rollouts = []
    for kind in (Sampler, WorkerSampler):
        with MultiAgentVecEnv([Arena] * 3) as envs:
            sampler = kind(envs.joint, TeamPolicy(envs, Patient()), seed=4)
            rollouts.append([sampler.steps(15) for _ in range(2)][1])
    assert_same(*map(contents, rollouts))
    merged = merge_agents(rollouts[1])
    assert_same((merged.extras["steps"] == 0)[merged.valid], merged.episode_starts[merged.valid])


class Constant:
    action = 0

    def __call__(self, observations):
        return np.full(len(observations), self.action)

    def set_weights(self, weights):
        self.action = int(weights)


def test_a_team_takes_weights_for_all_or_by_agent():
    with MultiAgentVecEnv([Arena] * 2) as envs:
        sampler = WorkerSampler(envs.joint, TeamPolicy(envs, Constant()), seed=0)
        sampler.set_weights(np.array(2))
        assert (merge_agents(sampler.steps(4)).actions == 2).all()

        shared = Constant()
        team = TeamPolicy(envs, {7: shared, ("red", 1): shared, "late": Constant()})
        sampler = WorkerSampler(envs.joint, team, seed=0)
        sampler.set_weights({("red", 1): 1})
        assert [own.max() for own in sampler.steps(4).actions.values()] == [1, 1, 0]
        for weights, message in [
            ({"weight": 1}, "as keys"),
            ({7: 1, ("red", 1): 2}, "share one policy"),
            ({"late": 1}, "give theirs again"),
        ]:
            with pytest.raises(ValueError, match=message):
                sampler.set_weights(weights)
        sampler.set_weights({7: 0, "late": 2})
        assert [own.max() for own in sampler.steps(4).actions.values()] == [0, 0, 2]


def test_each_agent_gets_its_own_recurrent_state():
    class Ageing:
        def initial_state(self, rows):
            return np.zeros(rows, int)

        def __call__(self, observations, state):
            return PolicyOutput(choose(observations), {"age": state}), state + 1

    with MultiAgentVecEnv([partial(Arena, length=4, risk=0)] * 2, num_workers=0) as envs:
        team = TeamPolicy(envs, {7: policy, ("red", 1): policy, "late": Ageing()})
        own = by_agent(Sampler(envs.joint, team).steps(10))
        assert own[7].states is None
        assert own["late"].states[own["late"].valid[:, 1], 1].tolist() == [0, 1] * 2

        joint, ids = envs.joint.reset()[0], np.arange(2)
        ages = [team.act(joint, ids, np.full(2, t == 0)).extras["age['late']"] for t in range(3)]
        assert np.ravel(ages).tolist() == [0, 0, 1, 1, 2, 2]
