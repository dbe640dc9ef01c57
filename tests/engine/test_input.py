"""Bad input gets a clear error and changes nothing."""

import functools
import multiprocessing
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import error, spaces

import vecenv
from tests.envs import Counter, Scripted, Sleeper, cartpole, factories, play
from tests.support import eventually, run_script

pytestmark = pytest.mark.usefixtures("preloaded_workers")


@pytest.fixture(scope="module")
def counters():
    with vecenv.VecEnv(factories(Counter, 3, length=10**6)) as envs:
        envs.reset()
        yield envs


@pytest.mark.parametrize(
    ("actions", "kind", "message"),
    [
        ([0, 0], ValueError, "3 actions, one for each env, not 2"),
        (np.zeros(4, int), ValueError, "not 4"),
        (np.zeros((3, 1), int), ValueError, r"shape \(3,\).*shape \(3, 1\)"),
        ([0, [1], 0], ValueError, "rows differ"),
        ([0, 0.5, 0], ValueError, r"actions\[1\] holds 0.5"),
        ([0, 0, np.nan], ValueError, r"actions\[2\] holds nan"),
        ([0, None, 0], TypeError, "must be numbers"),
        (["a", "b", "c"], TypeError, "must be numbers"),
        (1, TypeError, "single value 1"),
    ],
)
def test_bad_actions_are_refused_before_any_env_steps(counters, actions, kind, message):
    before = counters.get_attr("steps_taken")
    with pytest.raises(kind, match=message):
        counters.step(actions)
    assert counters.get_attr("steps_taken") == before
    assert counters.step([0, 0, 0])[0][:, 1].tolist() == [before[0] + 1] * 3


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda e: e.reset(seed=[1, 2]), ValueError, "3 envs, not 2"),
        (lambda e: e.reset(seed=-1), ValueError, "0 or more"),
        (lambda e: e.reset(seed=0.5), TypeError, "whole number"),
        (lambda e: e.reset(options=[{}]), ValueError, "3 envs, not 1"),
        (lambda e: e.reset(options={"lock": threading.Lock()}), TypeError, "pickle"),
        (lambda e: e.reset(options={"reset_mask": [True] * 3}), TypeError, "NumPy array"),
        (lambda e: e.reset(options={"reset_mask": np.ones(3)}), TypeError, "dtype bool"),
        (lambda e: e.reset(options={"reset_mask": np.ones(2, bool)}), ValueError, "shape"),
        (lambda e: e.reset(options={"reset_mask": np.zeros(3, bool)}), ValueError, "no env"),
        (lambda e: e.get_attr("missing"), AttributeError, "missing"),
        (lambda e: e.call("run", lambda env: threading.Lock()), TypeError, "pickle"),
        (lambda e: e.call("run", lambda env: 1 / 0), ZeroDivisionError, "Raised in env 0"),
        (lambda e: e.call("reset"), ValueError, r"envs.reset\(\)"),
        (lambda e: e.get_attr("pay", [3]), IndexError, "0 to 2"),
        (lambda e: e.get_attr("pay", np.ones(3, bool)), TypeError, "flatnonzero"),
        (lambda e: e.set_attr("pay", [1, 2]), ValueError, "3 envs, not 2"),
        (lambda e: e.set_attr("unwrapped", 1), AttributeError, "no setter"),
        (lambda e: e.step_wait(), error.NoAsyncCallError, "step_async"),
        (lambda e: e.save_state("never"), vecenv.VecEnvError, "journal=True"),
    ],
)
def test_stepping_goes_on_after_a_refused_call(counters, call, kind, message):
    before = counters.step([0, 0, 0])[0]
    with pytest.raises(kind, match=message):
        call(counters)
    assert (counters.step([0, 0, 0])[0] - before).tolist() == [[0, 1]] * 3


def test_actions_in_any_form():
    import torch  # Not at the top, where workers that import this file would load it too.

    forms = [
        [1, 0],
        (1, 0),
        np.array([1, 0], np.uint8),
        np.array([1, 0], ">i4"),
        np.array([1.0, 0.0]),
        np.array([True, False]),
        np.array([1, 0], object),
        np.array([1, 9, 0, 9])[::2],
        torch.tensor([1, 0]),
        torch.tensor([1.0, 0.0], requires_grad=True),
    ]
    with vecenv.VecEnv([Scripted] * 2) as envs:
        envs.reset()
        for actions in forms:
            envs.step(actions)
        first, second = envs.get_attr("actions")
    assert (first, second) == ([1] * len(forms), [0] * len(forms))
    assert all(isinstance(action, np.integer) for action in first)


def test_actions_larger_than_a_pipe():
    box = spaces.Box(0, 1, (100_000,), np.float64)
    actions = np.random.default_rng(0).random((2, 100_000))
    with vecenv.VecEnv(factories(Scripted, 2, action_space=box)) as envs:
        envs.reset()
        envs.step(actions)
        assert np.array_equal(np.array(envs.get_attr("actions"))[:, 0], actions)


@pytest.mark.parametrize(
    ("part", "kind", "message"),
    [
        ({"x": np.zeros(1, int)}, ValueError, r"observation\['x'\] has shape \(1,\).*shape \(3,\)"),
        ({"x": np.zeros(3)}, TypeError, r"observation\['x'\] has dtype float64.*holds int64"),
        ({"y": 0}, ValueError, r"observation\['x'\].*\['y'\]"),
    ],
)
def test_a_wrong_observation_is_named(part, kind, message):
    space = spaces.Dict(x=spaces.Box(0, 9, (3,), int))
    made = [functools.partial(Scripted, space, None, value) for value in ({"x": [1, 2, 3]}, part)]
    with vecenv.VecEnv(made) as envs, pytest.raises(kind, match=f"(?s){message}.*in env 1"):
        envs.reset()


def test_a_plain_observation_that_would_broadcast_is_refused():
    with vecenv.VecEnv([lambda: Scripted(spaces.Box(0, 1, (3,)), None, [0, 0, 0])]) as envs:
        envs.reset()
        envs.set_attr("observation", np.zeros(1, np.float32))
        with pytest.raises(ValueError, match=r"has shape \(1,\)"):
            envs.step([0])


class OldGym(Counter):
    def step(self, action):
        return self.state, 0.0, False, {}


@pytest.mark.parametrize("frame_skip", [1, 2])
def test_a_four_value_step(frame_skip):
    with vecenv.VecEnv([OldGym], frame_skip=frame_skip) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="old Gym API"):
            envs.step([0])


def wide():
    return Scripted(spaces.Box(0, 2, (2,)), None, np.zeros(2))


def narrow():
    return Scripted(spaces.Box(0, 1, (2,)), None, np.zeros(2))


@pytest.mark.parametrize(
    ("build", "kind", "message"),
    [
        (lambda: vecenv.VecEnv([]), ValueError, "empty"),
        (lambda: vecenv.VecEnv(cartpole), TypeError, "list of factories"),
        (lambda: vecenv.VecEnv([cartpole()]), TypeError, "lambda: gymnasium.make"),
        (lambda: vecenv.make(cartpole(), 2), TypeError, "function that makes"),
        (lambda: vecenv.VecEnv([lambda: None]), TypeError, "not a gymnasium.Env"),
        (lambda: vecenv.VecEnv([lambda e=Counter(): e] * 2, num_workers=0), ValueError, "same env"),  # noqa: B008
        (lambda: vecenv.VecEnv([functools.partial(Counter, threading.Lock())]), TypeError, "fork"),
        (lambda: vecenv.VecEnv([cartpole, Counter]), RuntimeError, "Env 1 has the action space"),
        (lambda: vecenv.VecEnv([wide, narrow]), RuntimeError, 'observation_mode="different"'),
        (lambda: vecenv.make("CartPol-v1", 2), error.NameNotFound, "Did you mean: `CartPole`"),
        (lambda: vecenv.make("CartPole-v1", 0), ValueError, "num_envs"),
        (lambda: vecenv.make(cartpole, 1, worker=print), ValueError, "custom `worker`"),
        (lambda: vecenv.make(cartpole, 1, frame_skip=0), ValueError, "frame_skip"),
        (lambda: vecenv.make(cartpole, 1, num_workers=-1), ValueError, "num_workers"),
        (lambda: vecenv.make(cartpole, 1, max_concurrency=1.5), ValueError, "max_concurrency"),
        (lambda: vecenv.make(cartpole, 1, seeding="x"), ValueError, "'gymnasium', 'episode'"),
        (lambda: vecenv.make(cartpole, 1, autoreset_mode="x"), ValueError, "SameStep"),
        (lambda: vecenv.make(cartpole, 1, num_workers=0, worker_timeout=1), ValueError, "has none"),
        (lambda: vecenv.make(Scripted, 1, frame_skip=2, max_pool=True), ValueError, "needs Box"),
    ],
)
def test_bad_construction(build, kind, message):
    with pytest.raises(kind, match=message):
        build()


def test_observation_modes():
    with vecenv.VecEnv([wide, narrow], observation_mode="different") as envs:
        assert envs.observation_space.high.tolist() == [[2, 2], [1, 1]]
    pair = spaces.Box(-5, 5, (2, 2)), spaces.Box(-5, 5, (2,))
    with vecenv.VecEnv([wide, narrow], observation_mode=pair) as envs:
        assert (envs.observation_space, envs.single_observation_space) == pair


def test_a_batch_too_large_for_memory():
    class Huge(gymnasium.Env):
        observation_space = spaces.MultiBinary((100_000, 1_000_000))
        action_space = spaces.Discrete(2)

    with pytest.raises(MemoryError, match=r"100 observations takes 10000\.00 GB"):
        vecenv.VecEnv([Huge] * 100)


def test_more_workers_than_descriptors():
    printed = run_script("""
        import resource, vecenv
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        try:
            vecenv.make("CartPole-v1", 40, num_workers=40)
        except ValueError as error:
            print(error)
    """)
    assert "40 workers need" in printed and "ulimit -n" in printed


def test_the_order_of_calls(tmp_path):
    gate = tmp_path / "gate"

    class Gated(Sleeper):
        def step(self, action):
            assert eventually(gate.exists, 60)
            return super().step(action)

    with vecenv.VecEnv([Gated, Sleeper], autoreset_mode="Disabled") as envs:
        with pytest.raises(error.ResetNeeded):
            envs.step([0, 0])
        envs.reset()
        envs.step_async([0, 0])
        for call in (envs.reset_async, envs.render, lambda: envs.step([0, 0])):
            with pytest.raises(error.AlreadyPendingCallError, match="step_wait"):
                call()
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(timeout=0.01)
        gate.touch()
        assert envs.step_wait()[0].tolist() == [[1, 1], [1, 1]]

        envs.step_async([100, 0])
        with pytest.warns(UserWarning, match="pending step"):
            assert envs.reset()[0].tolist() == [[2, 0], [2, 0]]
        for _ in range(3):
            envs.step([0, 0])
        envs.reset(options={"reset_mask": np.array([True, False])})
        with pytest.raises(error.ResetNeeded, match="env 1 is over"):
            envs.step([0, 0])
        envs.reset(options={"reset_mask": np.array([False, True])})
        assert envs.step([0, 0])[0].tolist() == [[3, 1], [3, 1]]
    for call in (envs.reset, envs.render, lambda: play(envs, 1, reset=False)):
        with pytest.raises(error.ClosedEnvironmentError):
            call()
