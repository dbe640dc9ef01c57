import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from tests.envs import Counter, Scripted, factories
from tests.sampling.support import counters, sync, zeros
from tests.support import assert_same
from vecenv.sampling import PolicyOutput, Sampler, evaluate


def steerable():
    return sync(factories(Scripted, 3, action_space=spaces.Box(-1, 1, (2,))))


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (np.zeros((2, 2)), r"3 observations and returned actions with shape \(2, 2\)"),
        (0.0, r"actions with shape \(\)"),
        (None, r"actions with shape \(\)"),
        ((np.zeros((3, 2)), None), r"a tuple that is no batch .* PolicyOutput"),
        (PolicyOutput(np.zeros((3, 2)), {"value": 1.0}), "the extra 'value'"),
        ([[0, 0], [0, np.nan], [0, 0]], r"NaN or infinite actions for envs \[1\]"),
        ([[-np.inf, 0], [0, 0], [np.inf, 0]], r"NaN or infinite actions for envs \[0, 2\]"),
    ],
)
@pytest.mark.parametrize("method", ["steps", "episodes"])
def test_bad_policy_output_never_reaches_an_env(output, message, method):
    envs = steerable()
    with pytest.raises(ValueError, match=message):
        getattr(Sampler(envs, lambda observations: output), method)(1)
    assert envs.get_attr("actions") == ([], [], [])


def test_nan_is_found_inside_nested_actions():
    envs = sync(factories(Scripted, 1, action_space=spaces.Dict(turn=spaces.Box(-1, 1, (1,)))))
    with pytest.raises(ValueError, match="NaN"):
        Sampler(envs, lambda observations: {"turn": [[np.nan]]}).steps(1)


@pytest.mark.parametrize("names", [("a", "b"), ("", "a"), ("a", "")])
def test_extras_must_not_change(names):
    steps = iter(names)

    def policy(observations):
        return PolicyOutput([0], {name: [1] for name in next(steps)})

    with pytest.raises(ValueError, match="same ones at every step"):
        Sampler(sync(counters(5)), policy).steps(2)


@pytest.mark.parametrize(
    "moves", [[[[1], [1, 2]]], [[[1, 2], [1, 2]], [[3], [3]]], [[[3], [3]], [[1, 2], [1, 2]]]]
)
def test_extras_of_unequal_lengths_are_refused_by_their_key(moves):
    steps = iter(moves)
    sampler = Sampler(sync(counters(5, 5)), lambda _: PolicyOutput([0, 0], {"moves": next(steps)}))
    with pytest.raises(ValueError, match=r"extra 'moves' has rows of unequal shapes.*dtype object"):
        sampler.steps(2)


def test_extras_of_unequal_lengths_are_recorded_as_objects():
    moves = np.array([[1], [1, 2]], object)
    sampler = Sampler(sync(counters(5, 5)), lambda _: PolicyOutput([0, 0], {"moves": moves}))
    assert sampler.steps(2).extras["moves"].tolist() == [[[1], [1, 2]]] * 2


def test_a_callable_whose_act_means_something_else_is_called():
    class Agent:
        def __call__(self, observations):
            return [7]

        def act(self, observation, greedy=False):
            raise AssertionError

    assert Sampler(sync(counters(5)), Agent()).steps(1).actions.tolist() == [[7]]
    del Agent.__call__
    with pytest.raises(TypeError, match=r"act\(observations, env_ids, episode_starts\)"):
        Sampler(sync(counters(5)), Agent())


def test_gaussian_noise_is_seeded_clipped_and_recorded():
    def run(seed):
        envs = steerable()
        sampler = Sampler(envs, lambda _: np.tile([0, 1], (3, 1)), seed=seed, action_noise=0.1)
        actions = sampler.steps(200).actions
        assert_same(actions[:, 0], np.array(envs.get_attr("actions")[0]))
        return actions

    actions = run(0)
    assert actions.dtype == np.float32 and actions.max() == 1
    assert actions[..., 0].std() == pytest.approx(0.1, rel=0.1)
    assert_same(run(0), actions)
    assert (run(1)[..., 0] != actions[..., 0]).all()


def test_noise_may_be_a_function():
    sampler = Sampler(sync(counters(3)), zeros, action_noise=lambda actions, rng: actions + 2)
    assert sampler.episodes(1)[0].actions.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda envs: Sampler(Counter(), zeros), TypeError, "use vecenv.sampling.rollout"),
        (lambda envs: evaluate(Counter(), zeros, 1), TypeError, "use vecenv.sampling.rollout"),
        (lambda envs: Sampler(envs, None), TypeError, "policy is a NoneType"),
        (lambda envs: Sampler(envs, zeros, seed=-1), ValueError, "seed must be"),
        (lambda envs: Sampler(envs, zeros, action_noise=0.1), ValueError, "Box of floats"),
        (lambda _: Sampler(steerable(), zeros, action_noise=-1), ValueError, "0 or more"),
        (lambda envs: Sampler(envs, zeros).steps(0), ValueError, "steps must be"),
        (lambda envs: Sampler(envs, zeros).steps(1e3), ValueError, "whole number"),
        (lambda envs: evaluate(envs, zeros, 0), ValueError, "episodes must be"),
        (lambda envs: evaluate(envs, zeros, 1, max_steps=0), ValueError, "max_steps must be"),
        (lambda envs: Sampler(envs, zeros).episodes(), ValueError, "either"),
        (lambda envs: Sampler(envs, zeros).episodes(1, min_steps=1), ValueError, "not both"),
        (lambda envs: Sampler(envs, zeros).episodes(1, frames=True), ValueError, "rgb_array"),
        (lambda envs: Sampler(envs, zeros).episodes(1, options=[{}]), TypeError, "its own options"),
    ],
)
def test_bad_arguments_touch_no_env(call, error, message):
    envs = sync(counters(3))
    with pytest.raises(error, match=message):
        call(envs)
    assert envs.get_attr("seeds") == ([],)


def test_an_engine_that_would_lose_seeds_is_refused():
    envs = gymnasium.vector.AsyncVectorEnv([Counter], shared_memory=False)
    try:
        with pytest.raises(ValueError, match="shared_memory=False"):
            evaluate(envs, zeros, 2)
    finally:
        envs.close()
