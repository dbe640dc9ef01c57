"""Recurrent policies, whose state the samplers hold, and the chunks that train them."""

import json

import numpy as np
import pytest
import torch

from tests.envs import Counter
from tests.sampling.support import Counting, contents, counters, every_mode, inline, short_cartpole
from tests.support import assert_same
from vecenv import VecEnv
from vecenv.sampling import EnvLoop, PolicyOutput, Sampler, WorkerSampler, evaluate, rollout
from vecenv.torch import TorchPolicy, to_torch

pytestmark = pytest.mark.usefixtures("preloaded_workers")


@every_mode
@pytest.mark.parametrize("overlap", [False, True])
def test_a_row_restarts_with_its_episode(mode, overlap):
    with inline(counters(2, 3, truncates=True), mode) as envs:
        sampler = Sampler(envs, Counting(), overlap=overlap)
        for played in (sampler.steps(5), sampler.steps(4)):
            assert_same(played.states["steps"], played.observations[..., 1].astype(int))
            assert_same(played.extras["steps"], played.states["steps"])
            ((observations, (state,)),) = contents(played)["bootstrap"]
            assert_same(state["steps"], observations[:, 1].astype(int))


def test_one_policy_serves_training_and_evaluation_and_resumes():
    policy, made = Counting(), [short_cartpole] * 3
    with inline(made) as envs:
        sampler = Sampler(envs, policy, seed=0)
        expected = [contents(sampler.steps(7)) for _ in range(3)]
    with inline(made, journal=True) as envs, inline(made[:1]) as held_out:
        sampler = Sampler(envs, policy, seed=0)
        sampler.steps(7)
        score = evaluate(held_out, policy, 4).returns
        assert_same(contents(sampler.steps(7)), expected[1])
        envs.save_state("state")
        saved = json.loads(json.dumps(sampler.state_dict()))
        assert_same(evaluate(envs, policy, 4).returns, score)
        later = Sampler(envs, policy)
        later.resume(envs.load_state("state")[0], saved)
        assert_same(contents(later.steps(7)), expected[2])
        with pytest.raises(ValueError, match="does not fit"):
            later.resume(envs.observations, saved | {"policy_state": [[0]]})


def test_episodes_and_single_envs():
    policy = Counting()
    with inline(counters(2, 3)) as envs:
        for episode in Sampler(envs, policy).episodes(5):
            assert episode.extras["steps"].tolist() == list(range(len(episode)))
    assert rollout(Counter(), policy).extras["steps"].tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="EnvLoop"):
        rollout(Counter(), policy, continue_from=np.zeros(2))
    with EnvLoop(Counter) as loop:
        steps = [*loop.multi_step(policy, 2), *loop.multi_step(policy, 3)]
        assert [step.next_state.extras["steps"] for step in steps] == [0, 1, 2, 0, 1]


@pytest.mark.parametrize(
    ("initial", "answer", "message"),
    [
        (np.zeros, lambda state: np.zeros(2, int), r"must return \(output, next_state\)"),
        (np.zeros, lambda state: ([0, 0], state[:1]), r"float64 \(1,\) for float64 \(2,\)"),
        (np.arange, lambda state: ([0, 0], state + 0.5), r"float64 \(2,\) for int64"),
        (lambda rows: np.zeros((1, rows, 4)), None, r"shape \(1, 2, 4\).*first axis"),
    ],
)
def test_a_wrong_state_is_named(initial, answer, message):
    class Wrong:
        initial_state = staticmethod(initial)

        def __call__(self, observations, state):
            return answer(state)

    with inline(counters(2, 3)) as envs, pytest.raises(ValueError, match=message):
        Sampler(envs, Wrong()).steps(1)


def test_a_policy_that_takes_no_state_is_given_none():
    class Network(torch.nn.Module):
        def initial_state(self, rows):
            raise AssertionError

        def forward(self, observations, state=None):
            return torch.zeros(len(observations), dtype=int)

        def greedy(self, observations, temperature=0):
            return self(observations) + temperature

    with inline(counters(2)) as envs:
        for policy in (TorchPolicy(Network()), TorchPolicy(Network().greedy)):
            assert Sampler(envs, policy).steps(1).states is None


@pytest.mark.parametrize(("length", "size"), [(4, 3), (5, None), (1, 7), (20, 1)])
def test_sequences_hold_every_transition_once(length, size):
    with inline(counters(2, 3, 7)) as envs:
        played = Sampler(envs, Counting()).steps(10)
    numbers, seen = np.arange(30).reshape(10, 3), []
    for batch in played.sequences(length, size, rng=0, numbers=numbers):
        assert batch.observations.shape == (length, len(batch), 2) and len(batch) <= (size or 99)
        assert_same(batch.state["steps"], batch.extras["steps"][0])
        assert_same(batch.extras["numbers"], numbers[batch.steps, batch.env_ids])
        assert (batch.episode_starts == (batch.observations[..., 1] == 0))[batch.valid].all()
        assert (np.diff(batch.steps, axis=0)[batch.valid[1:]] == 1).all()
        seen += batch.extras["numbers"][batch.valid].tolist()
    assert sorted(seen) == numbers[played.valid].tolist() != seen


class Lstm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = torch.nn.LSTMCell(4, 3), torch.nn.Linear(3, 2)

    def initial_state(self, rows):
        return torch.zeros(rows, 3), torch.zeros(rows, 3)

    def explore(self, observations, state):
        state = self.cell(observations, state)
        logits = self.head(state[0])
        return PolicyOutput(logits.softmax(1).multinomial(1)[:, 0], {"logits": logits}), state


def test_a_learner_recomputes_what_an_lstm_in_the_workers_saw():
    network = Lstm()
    with VecEnv([short_cartpole] * 4) as envs:
        runs = []
        for _ in range(2):
            sampler = WorkerSampler(envs, TorchPolicy(Lstm().explore), seed=0)
            sampler.set_weights(network.state_dict())
            runs.append([sampler.steps(30) for _ in range(2)][1])
    assert_same(*map(contents, runs))
    for batch in runs[0].sequences(8, 5):
        observations, starts, state = to_torch(
            (batch.observations, batch.episode_starts, batch.state)
        )
        for t in range(8):
            state = tuple(part * ~starts[t, :, None] for part in state)
            output, state = network.explore(observations[t], state)
            logits, valid = output.extras["logits"].detach().numpy(), batch.valid[t]
            np.testing.assert_allclose(logits[valid], batch.extras["logits"][t][valid], atol=1e-6)
