"""The distribution against torch's, and the learner's arithmetic against sums done by hand."""

import math
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Categorical, Normal

import vecenv
from vecenv.sampling import Sampler
from vecenv.train._learning.learner import Learner, Samples, loss_of
from vecenv.train._networks.agent import ActionDistribution, Agent
from vecenv.train._setup.blueprint import blueprints_of
from vecenv.train._setup.envs import env_seeds
from vecenv.train._setup.machine import borrowed_torch, seed_generators
from vecenv.train._setup.settings import TrainSettings
from vecenv.train._setup.spaces import outputs_of

ACTION_SPACES = {
    "discrete": spaces.Discrete(4, start=-1),
    "unequal": spaces.MultiDiscrete([2, 5, 3], start=[0, 1, -2]),
    "binary": spaces.MultiBinary((2, 1)),
    "box": spaces.Box(-2, 6, (3,)),
    "tuple": spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.Discrete(3), spaces.Discrete(2)]),
    "dict": spaces.Dict(
        aim=spaces.Box(-1, 1, (2, 1), np.float64),
        keys=spaces.Tuple([spaces.MultiDiscrete([4, 2]), spaces.Box(5, 6, (1,))]),
        move=spaces.Discrete(3, start=7),
    ),
}


@pytest.fixture(autouse=True)
def seeded():
    with borrowed_torch():
        seed_generators(0)
        yield


class Drawn:
    """Draws from some outputs, and the same distributions as torch has them."""

    def __init__(self, space, rows, masked):
        leaves = outputs_of(space)
        sizes = [size for leaf in leaves for size in leaf.sizes]
        self.distribution = distribution = ActionDistribution(leaves, 0.6).requires_grad_(False)
        row, widest = torch.randn(distribution.width), max(sizes, default=0)
        self.outputs = row.repeat(rows, 1)
        logits = [row[n * widest :][:size] for n, size in enumerate(sizes)]
        if masked and sizes:
            legal = [torch.arange(size) % 3 != n % 2 for n, size in enumerate(sizes)]
            self.outputs = distribution.masked(self.outputs, torch.cat(legal).repeat(rows, 1))
            logits = [x.masked_fill(~ok, -math.inf) for x, ok in zip(logits, legal, strict=True)]
        self.references = [Categorical(logits=each) for each in logits]
        if len(means := row[len(sizes) * widest :]):
            self.references += map(Normal, means, distribution.log_std.uniform_(-1, 0.5).exp())
        self.draws = distribution.sample(self.outputs)
        self.columns = [*zip(self.references, self.draws.T, strict=True)]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", ACTION_SPACES)
class TestDistribution:
    def test_log_probs_and_entropy_are_torchs(self, name, masked):
        drawn = Drawn(ACTION_SPACES[name], 50, masked)
        log_probs, entropy = drawn.distribution.likelihood(drawn.outputs, drawn.draws)
        torch.testing.assert_close(log_probs, sum(d.log_prob(x) for d, x in drawn.columns))
        torch.testing.assert_close(entropy, sum(d.entropy() for d in drawn.references).expand(50))

    def test_draws_come_as_often_as_they_are_likely(self, name, masked):
        for reference, column in Drawn(ACTION_SPACES[name], 20_000, masked).columns:
            if isinstance(reference, Categorical):
                shares = column.long().bincount(minlength=len(reference.probs)) / len(column)
                torch.testing.assert_close(shares, reference.probs, atol=0.015, rtol=0)
                assert not shares[reference.probs == 0].any()
            else:
                units = (column - reference.mean) / reference.stddev
                assert [units.mean(), units.std()] == pytest.approx([0, 1], abs=0.03)

    def test_the_greedy_draw_is_the_mode(self, name, masked):
        drawn = Drawn(ACTION_SPACES[name], 1, masked)
        greedy = drawn.distribution.sample(drawn.outputs, greedy=True)
        assert greedy[0].tolist() == [float(each.mode) for each in drawn.references]


def test_each_leaf_of_an_action_gets_its_own_draws():
    distribution = ActionDistribution(outputs_of(ACTION_SPACES["dict"]), 0.6)
    actions = distribution.actions(torch.tensor([[3, 1, 2, 0.5, -4, -0.5]]))
    assert actions["aim"].tolist() == [[[0.5], [-1]]]
    assert actions["aim"].dtype == torch.float64
    assert [each.tolist() for each in actions["keys"]] == [[[3, 1]], [[5.25]]]
    assert actions["move"].tolist() == [9]


def test_an_illegal_choice_is_never_drawn_however_much_the_actor_wants_it():
    distribution = ActionDistribution(outputs_of(spaces.MultiDiscrete([2, 4])), 0.6)
    mask = torch.tensor([[0, 1, 1, 0, 1, 0]], dtype=torch.bool).repeat(2000, 1)
    outputs = torch.tensor([[1e4, -1e4, 1e4, 1e4, 0, 1e4, 0, 1e4]], requires_grad=True)
    masked = distribution.masked(outputs.repeat(2000, 1), mask)
    for draws in (distribution.sample(masked), distribution.sample_at_random(2000, mask)):
        assert draws.unique(dim=0).tolist() == [[1, 0], [1, 2]]
    log_probs, entropy = distribution.likelihood(masked, torch.tensor([[1.0, 0]] * 2000))
    (log_probs + entropy).mean().backward()
    assert outputs.grad[0].tolist() == pytest.approx([0, 0, 0, 0, 0.5, 0, -0.5, 0], abs=1e-4)


def test_a_category_without_a_legal_choice_stays_in_its_space():
    distribution = ActionDistribution(outputs_of(spaces.MultiDiscrete([2, 4])), 0.6)
    mask = torch.tensor([[0, 0, 0, 0, 0, 1]], dtype=torch.bool).repeat(100, 1)
    outputs = distribution.masked(torch.randn(100, 8), mask)
    draws = distribution.sample(outputs)
    assert draws.unique(dim=0).tolist() == [[0, 3]]
    assert distribution.likelihood(outputs, draws).log_probs.isfinite().all()


def four_samples():
    """The ratios are 1.5, 0.5, 1.5 and 0.9, and the chances now 0.6, 0.2, 0.3 and 0.9."""
    return Samples(
        log_probs=torch.tensor([0.6, 0.2, 0.3, 0.9]).log().requires_grad_(),
        entropy=torch.tensor([1.0, 2, 3, 4]),
        values=torch.tensor([1.0, 2, 3, 4]),
        old_log_probs=torch.tensor([0.4, 0.4, 0.2, 1]).log(),
        advantages=torch.tensor([2.0, -1, -2, 3]),
        targets=torch.tensor([1.0, 0, 4, 1]),
    )


def test_ppo_clips_the_ratio_only_where_that_is_worse():
    samples = four_samples()
    loss = loss_of(samples, TrainSettings(clip=0.2))
    assert loss.policy_loss.item() == pytest.approx(-(1.2 * 2 - 0.8 - 1.5 * 2 + 0.9 * 3) / 4)
    loss.total.backward()
    assert samples.log_probs.grad.tolist() == pytest.approx([0, 0, 1.5 * 2 / 4, -0.9 * 3 / 4])


def test_a2c_weighs_each_sample_by_its_lag_but_never_above_one():
    samples = four_samples()
    loss_of(samples, TrainSettings(algo="a2c")).total.backward()
    assert (-4 * samples.log_probs.grad).tolist() == pytest.approx([2, 0.5 * -1, -2, 0.9 * 3])


def test_the_total_adds_the_value_loss_and_subtracts_the_entropy():
    loss = loss_of(four_samples(), TrainSettings(value_weight=0.25, entropy_weight=0.1))
    assert [loss.value_loss, loss.entropy] == [(0 + 4 + 1 + 9) / 4, 2.5]
    assert loss.total.item() == pytest.approx(-0.325 + 0.25 * 3.5 - 0.1 * 2.5)


def test_kl_and_clip_fraction():
    loss = loss_of(four_samples(), TrainSettings(clip=0.2))
    assert loss.kl.item() == pytest.approx((0.4 - math.log(1.5 * 0.5 * 1.5 * 0.9)) / 4)
    assert loss.clip_fraction == 0.75


class Scripted(gymnasium.Env):
    """Pays `rewards` in turn, and then ends. It shows how many steps it has taken."""

    action_space = spaces.Discrete(3)

    def __init__(self, rewards=(1, 2, 3), truncates=False, space=None):
        self._rewards, self._truncates = rewards, truncates
        self.observation_space = space or spaces.Box(0, 100, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._observation(), {}

    def step(self, action):
        self._steps += 1
        ended, reward = self._steps == len(self._rewards), self._rewards[self._steps - 1]
        cut = ended and self._truncates
        return self._observation(), reward, ended and not cut, cut, {}

    def _observation(self):
        return np.full(self.observation_space.shape, self._steps, self.observation_space.dtype)


def played(length, env_kwargs=None, network=None, rollouts=1, **settings):
    """A learner, and what its agent has played."""
    settings = TrainSettings(**{"num_envs": 1, "hidden_size": 8, "channels": 2} | settings)
    options = {"num_workers": 0, "autoreset_mode": "SameStep", "env_kwargs": env_kwargs}
    with vecenv.make(Scripted, settings.num_envs, **options) as envs:
        agent = Agent(*blueprints_of(envs, {}, settings), settings, network)
        sampler = Sampler(envs, agent.policy(), seed=0)
        return Learner(agent, settings), *[sampler.steps(length) for _ in range(rollouts)]


def with_values(rollout, values):
    return replace(rollout, extras=rollout.extras | {"values": np.float32(values)[:, None]})


def weights_of(module):
    return torch.cat([each.flatten() for each in module.parameters()]).tolist()


@pytest.mark.parametrize(
    ("truncates", "expected"),
    [
        (False, [1 + 0.25 * 1.5, 1.5 + 0.25 * 0, 3 - 3, 1 + 0.5 * 10 - 4]),
        (True, [1 + 0.25 * 5.25, 1.5 + 0.25 * 15, 3 + 0.5 * 30 - 3, 1 + 0.5 * 10 - 4]),
    ],
)
def test_advantages_bootstrap_at_a_truncation_and_at_the_rollouts_end(truncates, expected):
    settings = {"gamma": 0.5, "gae_lambda": 0.5, "normalize_returns": False}
    learner, rollout = played(4, {"truncates": truncates}, **settings)
    learner.agent.value = lambda observations: 10 * observations[:, 0]
    assert learner.advantages(with_values(rollout, [1, 2, 3, 4]))[:, 0].tolist() == expected


def test_the_figures_of_an_update():
    learner, rollout = played(3, gamma=1, gae_lambda=1, normalize_returns=False, steps=100)
    figures = learner.update(with_values(rollout, [5, 5, 4]), 25)
    assert figures["explained_variance"] == pytest.approx(
        1 - np.var([1, 0, -1]) / np.var([6, 5, 3])
    )
    assert figures["learning_rate"] == pytest.approx(0.75e-3)
    assert figures["entropy"] == pytest.approx(math.log(3), abs=0.01)
    assert figures["clip_fraction"] == 0


def test_equal_targets_have_no_explained_variance():
    learner, rollout = played(4, {"rewards": [1]}, normalize_returns=False)
    assert math.isnan(learner.update(with_values(rollout, [0] * 4), 0)["explained_variance"])


@pytest.mark.parametrize("algo", ["ppo", "a2c"])
def test_only_ppo_standardises_its_advantages(algo):
    settings = {"gamma": 1, "gae_lambda": 1, "normalize_returns": False, "epochs": 1}
    learner, rollout = played(3, algo=algo, normalize_observations=False, **settings)
    figures = learner.update(with_values(rollout, [0, 0, 0]), 0)
    plain = -np.mean(rollout.extras["log_probs"][:, 0] * [6, 5, 3])
    assert figures["policy_loss"] == pytest.approx(0 if algo == "ppo" else plain, abs=1e-5)


@pytest.mark.parametrize("truncates", [False, True])
def test_rewards_are_scaled_by_returns_that_start_anew_with_each_episode(truncates):
    learner, first, second = played(4, {"truncates": truncates}, rollouts=2, gamma=0.5)
    returns = [1, 2.5, 4.25, 1, 2.5, 4.25, 1, 2.5]
    assert learner.scaled_rewards(first)[:, 0] == pytest.approx([1, 2, 3, 1] / np.std(returns[:4]))
    resumed = played(1, gamma=0.5)[0]
    resumed.load_state_dict(learner.state_dict())
    assert resumed.scaled_rewards(second)[:, 0] == pytest.approx([2, 3, 1, 2] / np.std(returns))


def test_a_scaled_reward_is_at_most_ten():
    learner, rollout = played(2, {"rewards": [-101, -100]}, gamma=0)
    assert learner.scaled_rewards(rollout)[:, 0].tolist() == [-10, -10]


def test_clipping_rewards_leaves_the_rollouts_own():
    learner, rollout = played(
        3, {"rewards": [-7, 0.5, 4]}, clip_rewards=True, normalize_returns=False
    )
    assert learner.scaled_rewards(rollout)[:, 0].tolist() == [-1, 0.5, 1]
    assert rollout.rewards[:, 0].tolist() == [-7, 0.5, 4]


def test_a_loss_that_is_no_number_stops_the_run():
    learner, rollout = played(3, {"rewards": [1, math.nan, 1]})
    with pytest.raises(RuntimeError, match="NaN or infinite after 1,000 steps"):
        learner.update(rollout, 1000)


def test_the_learner_replays_a_gru_as_it_played_across_episodes():
    learner, rollout = played(11, recurrent=True, num_envs=2)
    zeros = np.zeros(rollout.valid.shape, np.float32)
    (batch,) = rollout.sequences(4, None, 0, advantages=zeros, targets=rollout.extras["values"])
    assert batch.episode_starts[1:].any()
    samples, _ = learner.samples(batch)
    assert len(samples.values) == 22
    torch.testing.assert_close(samples.values, samples.targets)
    torch.testing.assert_close(samples.log_probs, samples.old_log_probs)


@pytest.mark.parametrize(
    ("algo", "recurrent", "expected"),
    [("a2c", False, 1), ("a2c", True, 1), ("ppo", False, 3 * 6), ("ppo", True, 3 * 6)],
)
def test_how_many_steps_the_optimiser_takes(algo, recurrent, expected):
    settings = {"num_envs": 4, "sequence_length": 4, "minibatch_size": 8, "epochs": 3}
    learner, rollout = played(11, algo=algo, recurrent=recurrent, **settings)
    learner.update(rollout, 0)
    moments = learner.state_dict()["optimizer"]["state"].values()
    assert {int(each["step"]) for each in moments} == {expected}


def test_runs_with_other_seeds_share_no_env():
    seeds = [each for seed in range(8) for done in (0, 512) for each in env_seeds(seed, 16, done)]
    assert len(set(seeds)) == 8 * 2 * 16
    assert env_seeds(3, 16) == env_seeds(3, 16)


class HalfFrozen(nn.Sequential):
    def __init__(self, space):
        super().__init__(nn.Linear(*space.shape, 4).requires_grad_(False), nn.Linear(4, 4))
        for parameter in self.parameters():
            nn.init.constant_(parameter, 0.25)


def test_a_users_network_keeps_its_first_weights_and_its_frozen_ones():
    learner, rollout = played(8, network=HalfFrozen)
    frozen, free = network = learner.agent.encoders[0].module
    assert set(weights_of(network)) == {0.25}
    learner.update(rollout, 0)
    assert set(weights_of(frozen)) == {0.25}
    assert 0.25 not in weights_of(free)


class EditsItsInput(nn.Flatten):
    def __init__(self, space):
        super().__init__()

    def forward(self, observations):
        return super().forward(observations.div_(4))


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize(
    ("shape", "network"), [((3,), None), ((1, 12, 12), None), ((3,), EditsItsInput)]
)
def test_nothing_changes_the_rollouts_observations(shape, network, recurrent):
    space = spaces.Box(0, 255, shape, np.float32)  # Which needs no conversion, and so no copy.
    learner, rollout = played(4, {"space": space}, network, recurrent=recurrent)
    for steps_done in (0, 4):
        learner.update(rollout, steps_done)
    assert [np.unique(each).item() for each in rollout.observations] == [0, 1, 2, 0]
    assert [np.unique(each).item() for each in rollout.next_observations] == [1, 2, 3, 1]


class AsFloats(nn.Module):
    def __init__(self, space):
        super().__init__()

    def forward(self, observations):
        return observations.float()


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, np.inf, (3,), np.int64),
        spaces.Box(np.finfo(float).min, np.finfo(float).max, (3,), float),
    ],
)
def test_a_users_network_is_built_for_the_widest_bounds(space):
    learner, _ = played(1, {"space": space}, AsFloats)
    assert learner.agent.encoders[0].width == 3


def test_bfloat16_changes_only_the_rounding_of_what_is_learned():
    values = {}
    for precision in ("float32", "bfloat16"):
        seed_generators(0)
        space = spaces.Box(0, 255, (1, 16, 16), np.uint8)
        learner, rollout = played(8, {"space": space}, precision=precision)
        learner.update(rollout, 0)
        assert {each.dtype for each in learner.agent.parameters()} == {torch.float32}
        values[precision] = rollout.extras["values"], np.array(weights_of(learner.agent))
    (played_32, learned_32), (played_16, learned_16) = values.values()
    assert np.array_equal(played_32, played_16)
    assert 0 < np.abs(learned_32 - learned_16).mean() < 1e-3
