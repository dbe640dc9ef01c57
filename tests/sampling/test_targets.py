"""Returns, advantages and minibatches."""

import numpy as np
import pytest
from gymnasium import spaces

from tests.envs import Counter, Random, factories
from tests.sampling.support import NESTED, counters, every_mode, inline, row, zeros
from tests.support import assert_same
from vecenv.sampling import PolicyOutput, Sampler


def collect(made, steps, mode="NextStep", policy=zeros):
    with inline(made, mode) as envs:
        return Sampler(envs, policy, seed=0).steps(steps)


def critic(observations):
    return 10 * observations[..., 0] + observations[..., 1]


@every_mode
def test_truncation_bootstraps_from_the_real_last_observation_and_termination_does_not(mode):
    rollout = collect([*counters(2), *counters(2, truncates=True)], 4, mode)
    values = critic(rollout.observations)
    # Values are 10, 11 and 12 along the first episode, and 20 at the start of the second.
    assert rollout.returns(0.5, critic)[:2].T.tolist() == [[1.5, 1], [4.5, 7]]
    assert rollout.returns(0.5)[:2].T.tolist() == [[1.5, 1], [1.5, 1]]
    advantages = rollout.advantages(values, critic, gamma=0.5, gae_lambda=0.5)
    assert advantages[:2].T.tolist() == [[-3.5 - 10 / 4, -10], [-3.5 - 4 / 4, -4]]


@every_mode
@pytest.mark.parametrize(("gamma", "gae_lambda"), [(0.9, 0.8), (1, 1), (0.7, 0)])
def test_advantages_equal_their_definition(mode, gamma, gae_lambda):
    rollout = collect(factories(Random, 4, observation_space=spaces.Box(-1, 1, (2,))), 25, mode)
    values, following = critic(rollout.observations), critic(rollout.next_observations)
    errors = rollout.rewards + gamma * following.astype(float) * ~rollout.terminated - values
    expected = np.zeros((25, 4))
    for start, env_id in np.argwhere(rollout.valid):
        for t in range(start, 25):
            expected[start, env_id] += (gamma * gae_lambda) ** (t - start) * errors[t, env_id]
            if rollout.terminated[t, env_id] or rollout.truncated[t, env_id]:
                break
    values[~rollout.valid] = np.nan
    for bootstrap in (critic, following, lambda observations: critic(observations)[:, None]):
        advantages = rollout.advantages(values[..., None], bootstrap, gamma, gae_lambda)
        np.testing.assert_allclose(advantages, expected, atol=1e-9)


def test_the_critic_is_asked_once_and_only_for_what_values_lack():
    rollout = collect([*counters(2), *counters(3, truncates=True)], 5, "SameStep")
    asked = []
    rollout.returns(bootstrap=lambda seen: asked.append(seen.tolist()) or critic(seen))
    assert asked == [[[1, 3], [3, 1], [2, 2]]]
    assert collect(counters(2), 2).returns(1, pytest.fail).tolist() == [[2], [1]]


def test_vector_rewards_are_discounted_each_on_their_own():
    class TwoGoals(Counter):
        reward_space = spaces.Box(0, 9, (2,))

        def __init__(self):
            super().__init__(2)
            self.pay = np.array([1.0, 4.0])

    returns = collect([TwoGoals], 3).returns(0.5)
    assert returns[:, 0].tolist() == [[1.5, 6], [1, 4], [0, 0]]


@every_mode
def test_minibatches_hold_each_valid_transition_once(mode):
    def policy(observations):
        return PolicyOutput(observations["parts"][0] % 3, {"x": observations["position"][:, 0]})

    rollout = collect(factories(Random, 3, observation_space=NESTED), 20, mode, policy)
    places = np.arange(60).reshape(20, 3)
    batches = list(rollout.minibatches(16, rng=0, place=places))
    sizes = [len(batch) for batch in batches]
    assert max(sizes) <= 16 and max(sizes) - min(sizes) <= 1
    order = np.concatenate([batch.extras["place"] for batch in batches]).tolist()
    assert order != sorted(order) == places[rollout.valid].tolist()
    for batch in batches:
        index = batch.steps, batch.env_ids
        for name in ("observations", "actions", "rewards", "terminated", "next_observations"):
            assert_same(getattr(batch, name), row(getattr(rollout, name), index))
        assert_same(batch.extras["x"], batch.observations["position"][:, 0])
    (whole,) = rollout.minibatches(rng=0, place=places)
    assert whole.extras["place"].tolist() == order


def test_a_rollout_of_fillers_has_nothing_to_learn_from():
    with inline(counters(1)) as envs:
        sampler = Sampler(envs, zeros)
        sampler.steps(1)
        rollout = sampler.steps(1)
    assert list(rollout.minibatches(4)) == []
    assert rollout.advantages([[5]], pytest.fail).tolist() == [[0]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rollout: rollout.returns(1.5), "gamma must be between"),
        (lambda rollout: rollout.advantages(rollout.rewards, critic, 1, 95), "gae_lambda must"),
        (lambda rollout: rollout.advantages(np.zeros(8), critic), r"values has shape \(8,\)"),
        (lambda rollout: rollout.returns(1, np.zeros(2)), r"bootstrap has shape \(2,\)"),
        (lambda rollout: rollout.returns(1, lambda seen: seen), "one value for each"),
        (lambda rollout: rollout.minibatches(0), "size must be"),
        (lambda rollout: rollout.minibatches(2, flat=np.zeros(8)), r"flat has shape \(8,\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(collect(counters(9, 9), 4))


def test_other_rewards_take_the_place_of_the_envs():
    rollout = collect([*counters(2), *counters(2, truncates=True)], 4)
    tripled, values = 3 * rollout.rewards, critic(rollout.observations)
    assert_same(rollout.returns(0.5, rewards=tripled[..., None]), 3 * rollout.returns(0.5))
    gain = rollout.advantages(values, critic, 0.5, 1, rewards=tripled)
    assert_same(gain - rollout.advantages(values, critic, 0.5, 1), 2 * rollout.returns(0.5))
    with pytest.raises(ValueError, match=r"rewards has shape \(2,\)"):
        rollout.returns(rewards=tripled[0])
