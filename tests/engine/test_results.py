"""What calls return, where a plain loop is no guide or is wrong."""

import functools
import importlib
import itertools
import os
import random
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import vecenv
from tests.envs import Counter, Frames, Scripted, Sleeper, cartpole, factories, play
from tests.interruptions import kill
from tests.support import assert_same

pytestmark = pytest.mark.usefixtures("preloaded_workers")


def tensor(maker):
    """Imports torch late, as workers that import this file would load it too."""
    return lambda array: getattr(importlib.import_module("torch"), maker)(array)


def test_final_observation_and_info_are_from_before_the_reset():
    with vecenv.VecEnv([Counter] * 2, autoreset_mode="SameStep") as envs:
        observations, _, terminated, _, infos = play(envs, 3)[-1]
    assert terminated.all()
    assert observations.tolist() == [[2, 0], [2, 0]]
    assert [final.tolist() for final in infos["final_obs"]] == [[1, 3], [1, 3]]
    assert infos["final_info"]["step"].tolist() == [3, 3]
    assert infos["step"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([0, 0.75], float),
        ([0.75, 0], float),
        ([True, 5], int),
        ([np.float32(1), 0.1], float),
        ([np.uint8(1), -300], int),
        ([1, None], object),
        ([1, "text"], object),
        ([1, 2**70], object),
        ([0.5, 2**60 + 1], object),
        ([{"a": 1}, 2], object),
        ([np.zeros(2), np.ones(3)], object),
        ([np.zeros(2), 1.0], object),
        ([np.zeros(2, int), np.full(2, 0.5)], float),
        ([np.array(["a"]), np.array(["abc"])], "U3"),
    ],
)
def test_every_info_value_survives(values, dtype):
    made = [functools.partial(Scripted, info={"key": value}) for value in values]
    for workers in (0, 2):
        with vecenv.VecEnv(made, num_workers=workers) as envs:
            infos = play(envs, 1)[-1][-1]
        assert infos["key"].dtype == dtype
        assert infos["_key"].all()
        for got, value in zip(infos["key"], values, strict=True):
            np.testing.assert_equal(got, value)


def test_an_info_that_cannot_be_pickled_is_named():
    made = [Scripted, lambda: Scripted(info={"lock": threading.Lock()})]
    with vecenv.VecEnv(made) as envs, pytest.raises(TypeError, match=r"info\['lock'\] of env 1"):
        envs.reset()


def test_a_custom_space_round_trips():
    class Word:
        def __init__(self, text):
            self.text = text

    class Words(gymnasium.Space):
        def __eq__(self, other):
            return isinstance(other, Words)

    class Echo(Scripted):
        def step(self, action):
            return Word(action.text * 2), 0.0, False, False, {}

    with vecenv.VecEnv([lambda: Echo(Words(), Words(), Word(""))] * 3) as envs:
        envs.reset()
        observations = envs.step([Word("a"), Word("b"), Word("c")])[0]
    assert [(type(word), word.text) for word in observations] == [(Word, 2 * c) for c in "abc"]


@pytest.mark.parametrize("shared_memory", [True, False])
def test_vector_rewards(shared_memory):
    class TwoGoals(Counter):
        reward_space = spaces.Box(-9, 9, (2,))

        def __init__(self):
            super().__init__(length=4)
            self.pay = np.array([1, -0.25], np.float32)

    with vecenv.VecEnv([TwoGoals] * 3, shared_memory, frame_skip=2) as envs:
        rewards = [result[1].tolist() for result in play(envs, 3)[1:]]
        assert rewards == [[[2, -0.5]] * 3] * 2 + [[[0, 0]] * 3]
        assert envs.log().returns.tolist() == [3, 3, 3]
        envs.set_attr("pay", np.zeros(1))
        with pytest.raises(ValueError, match=r"shape \(1,\), but reward_space has shape \(2,\)"):
            envs.step([0] * 3)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_env_may_keep_and_edit_its_action(workers):
    class Editor(Scripted):
        def step(self, action):
            action += 10
            return super().step(action)

    box = spaces.Box(-99, 99, (2,))
    with vecenv.VecEnv([lambda: Editor(action_space=box)] * 2, num_workers=workers) as envs:
        envs.reset()
        actions = np.ones((2, 2), np.float32)
        envs.step(actions)
        envs.step(actions * 2)
        assert np.array(envs.get_attr("actions")).tolist() == [[[11, 11], [12, 12]]] * 2
    assert (actions == 1).all()


class TestFrameSkip:
    def test_stops_at_the_end_of_an_episode(self):
        with vecenv.make(Counter, 1, env_kwargs={"length": 6}, frame_skip=4) as envs:
            steps = [(o[0].tolist(), r[0], done[0]) for o, r, done, _, _ in play(envs, 4)[1:]]
            assert envs.log().lengths.tolist() == [2]
        assert steps == [
            ([1, 4], 4, False),
            ([1, 6], 2, True),
            ([2, 0], 0, False),
            ([2, 4], 4, False),
        ]

    def test_max_pool_takes_the_last_two_frames_even_from_one_buffer(self):
        class Fading(Counter):
            def step(self, action):
                self.state[0] = 50 - self.state[1]
                return super().step(action)

        with vecenv.make(Fading, 1, env_kwargs={"length": 6}, frame_skip=4, max_pool=True) as envs:
            assert [result[0][0].tolist() for result in play(envs, 2)[1:]] == [[48, 4], [46, 6]]

    def test_make_skips_inside_the_wrappers_and_outside_the_time_limit(self):
        limit = functools.partial(gymnasium.wrappers.TimeLimit, max_episode_steps=3)
        with vecenv.make("Pendulum-v1", 1, frame_skip=50, wrappers=[limit]) as envs:
            play(envs, 3)
            assert (envs.log().lengths.tolist(), envs.frame_skip) == ([3], 50)
        with vecenv.make("Pendulum-v1", 1, frame_skip=50) as envs:
            play(envs, 4)
            assert envs.log().lengths.tolist() == [4]

    def test_the_native_skip_never_bypasses_other_code(self):
        class Native(Counter):
            def _step_repeated(self, action, repeats):
                return self.state, 100 * repeats, False, False, {}

        class Overriding(Native):
            def step(self, action):
                return Counter.step(self, action)

        made = [Native, lambda: gymnasium.Wrapper(Native()), Overriding]
        with vecenv.VecEnv(made, frame_skip=2) as envs:
            assert play(envs, 1)[-1][1].tolist() == [200, 2, 2]


class TestSeedsAndOptions:
    def test_gymnasium_seeding_with_an_offset(self):
        with vecenv.VecEnv([Counter] * 2, env_index_offset=10) as envs:
            play(envs, 4, seed=5)
            envs.reset(seed=np.array([7, 8]))
            envs.reset(seed=np.int32(1))
            assert envs.get_attr("seeds") == ([15, None, 7, 11], [16, None, 8, 12])

    def test_episode_seeding(self):
        with vecenv.VecEnv([Counter] * 2, env_index_offset=10, seeding="episode") as envs:
            play(envs, 4, seed=5)
            envs.reset()
            envs.reset(seed=5)
            seeds = envs.get_attr("seeds")
        assert seeds == tuple(
            [np.random.SeedSequence([5, index, n]).generate_state(1)[0] for n in (0, 1, 2, 0)]
            for index in (10, 11)
        )

    def test_tasks_reach_every_later_reset(self):
        with vecenv.VecEnv([Counter] * 2) as envs:
            envs.reset(options=[{"a": 1}, None])
            envs.reset_task([{"goal": 0}, {"goal": 1}])
            play(envs, 4, reset=False)
            envs.reset(options={"b": 2})
            envs.reset_task(None)
            play(envs, 4, reset=False)
            options = envs.get_attr("options", [1])[0]
        assert options == [None, {"goal": 1}, {"goal": 1}, {"goal": 1, "b": 2}, None, None]

    @pytest.mark.parametrize("workers", [0, 1])
    def test_the_callers_options_never_change(self, workers):
        class Greedy(Counter):
            def reset(self, *, seed=None, options=None):
                options["items"].pop()
                return super().reset(seed=seed)

        options = {"items": [1], "reset_mask": np.array([True, True])}
        with vecenv.VecEnv([Greedy] * 2, num_workers=workers) as envs:
            envs.reset_task(options)
            play(envs, 8, reset=False)
        assert_same(options, {"items": [1], "reset_mask": np.array([True, True])})

    @pytest.mark.parametrize("context", [None, "fork"])
    @pytest.mark.fresh_workers
    def test_global_generators(self, context):
        def draws(seed):
            with vecenv.VecEnv([Counter] * 2, context=context, num_workers=2) as envs:
                envs.reset(seed=seed)
                return envs.call("run", lambda env: (np.random.random(), random.random()))

        before = np.random.get_state()[1].copy(), random.getstate()
        assert len(set(itertools.chain(*draws(None), *draws(None), *draws(3)))) == 12
        assert draws(3) == draws(3)
        with vecenv.VecEnv([Counter], num_workers=0) as envs:
            envs.reset(seed=1)
        assert_same((np.random.get_state()[1], random.getstate()), before)


class TestLargeObservations:
    def test_kept_batches_never_change(self):
        with vecenv.VecEnv([Frames] * 3) as envs:
            kept = [result[0] for result in play(envs, 12)]
        for clock, batch in enumerate(kept):
            assert (batch["screen"] == clock).all()
            assert batch["clock"].tolist() == [clock] * 3

    @pytest.mark.parametrize(
        "hold", [lambda a: a[1:, ::2].T, memoryview, tensor("from_numpy"), tensor("from_dlpack")]
    )
    def test_a_view_or_tensor_is_enough_to_keep_one(self, hold):
        with vecenv.VecEnv([Frames] * 3) as envs:
            envs.reset()
            held = hold(envs.step([0] * 3)[0]["screen"])
            for _ in range(10):
                envs.step([0] * 3)
            assert (np.asarray(held) == 1).all()

    def test_dropped_batches_are_reused_without_a_copy(self):
        with vecenv.VecEnv([Frames] * 3) as envs:
            envs.reset()
            addresses = set()
            for _ in range(20):
                screen = envs.step([0] * 3)[0]["screen"]
                assert not screen.flags.owndata
                addresses.add(screen.ctypes.data)
        assert len(addresses) == 2

    def test_editing_a_batch_harms_nothing(self):
        with vecenv.VecEnv([Frames] * 2, max_restarts=1) as envs:
            play(envs, 2)[-1][0]["screen"][:] = 99
            kill(envs, 0)
            batch, _, _, truncated, _ = envs.step([0, 0])
            assert not truncated.any()
            batch["screen"][:] = 99
            screen = envs.reset(options={"reset_mask": np.array([False, True])})[0]["screen"]
        assert (screen[0] == 3).all() and (screen[1] == 0).all()

    def test_a_batch_that_a_fork_may_hold_is_not_reused(self):
        with vecenv.VecEnv([Frames] * 2) as envs:
            screen = envs.reset()[0]["screen"]
            go, release = os.pipe()
            if not (child := os.fork()):
                os.read(go, 1)
                os._exit(int(screen.max()))
            del screen
            play(envs, 6, reset=False)
            os.write(release, b"x")
            assert os.waitpid(child, 0)[1] == 0
        os.close(go)
        os.close(release)

    def test_copy_false_returns_one_buffer(self):
        with vecenv.VecEnv([cartpole] * 2, copy=False) as envs:
            first, second = (result[0] for result in play(envs, 1))
            assert np.shares_memory(first, second)
            assert_same(envs.observations, play(SyncVectorEnv([cartpole] * 2), 1)[-1][0])


def test_max_concurrency_caps_the_envs_that_run_at_once():
    with vecenv.VecEnv([Sleeper] * 4, max_concurrency=2, num_workers=4) as envs:
        envs.reset()
        infos = envs.step([100] * 4)[-1]
    running = [((infos["began"] <= t) & (t < infos["ended"])).sum() for t in infos["began"]]
    assert max(running) == 2


def test_calls_and_attributes():
    with vecenv.VecEnv([lambda: gymnasium.Wrapper(Counter())] * 3) as envs:
        envs.set_attr("pay", [5, 7], env_ids=[2, 0])
        assert envs.get_attr("pay") == (7, 1, 5)
        assert envs.get_attr("pay", env_ids=-1) == (5,)
        assert envs.call_envs([2, 0], "run", function=lambda env: env.pay * 2) == (10, 14)
        envs.call_async("length")
        assert envs.call_wait() == (3, 3, 3)
        assert play(envs, 1)[-1][1].tolist() == [7, 1, 5]


def test_rendering():
    with vecenv.VecEnv(factories(Counter, 3, render_mode="rgb_array")) as envs:
        play(envs, 1)
        envs.reset(options={"reset_mask": np.array([False, True, False])})
        assert [frame[0, 0, 0] for frame in envs.render()] == [2, 1, 2]
        assert envs.render_tiled()[::4, ::6, 0].tolist() == [[2, 1], [2, 0]]
        assert envs.render_tiled([1]).shape == (4, 6, 3)
    with vecenv.VecEnv([Counter]) as envs, pytest.warns(UserWarning, match="rgb_array") as caught:
        assert envs.render_tiled() is None
        assert envs.show() is None
    assert len(caught) == 1


def test_profile_accounts_for_the_time():
    with vecenv.VecEnv([Sleeper] * 2, num_workers=2) as envs:
        envs.reset()
        envs.profile()
        envs.step([200, 0])
        threading.Event().wait(0.1)
        profile = envs.profile()
        assert envs.profile().workers[0].steps == 0
    slow, fast = profile.workers
    assert slow.steps >= 0.2 > fast.steps
    assert fast.waiting > slow.waiting
    assert profile.caller >= 0.1
    parts = fast.steps + fast.resets + fast.transport + fast.waiting + fast.caller
    assert parts == pytest.approx(profile.seconds)
    assert "worker 1 (envs 1-1)" in str(profile)


@pytest.mark.parametrize("width", [1, 150, 400, 20_000])
def test_each_env_gets_its_own_row_of_small_and_large_action_batches(width):
    made = factories(Scripted, 5, action_space=spaces.Box(-np.inf, np.inf, (width,)))
    batch = np.arange(5.0 * width).reshape(5, width)
    with vecenv.VecEnv(made, num_workers=2) as envs:
        envs.reset()
        for actions in (batch, batch + 1, batch.astype(np.float32), batch.astype(">f8")):
            envs.step(actions)
        envs.send(batch[:3], [4, 0, 3])
        envs.recv()
        seen = envs.get_attr("actions")
    for env_id, row in enumerate(batch):
        assert_same(seen[env_id][:4], [row, row + 1, row.astype(np.float32), row])
    assert_same([seen[env_id][4] for env_id in (4, 0, 3)], list(batch[:3]))


@pytest.mark.parametrize(
    ("dtype", "observation"),
    [
        (np.float32, np.arange(6, dtype=np.float32)[::2]),
        (np.float32, np.array([0, 2, 4], ">f4")),
        (np.float32, np.array([0, 2, 4], np.int32)),
        (np.float32, [0, 2, 4]),
        (np.float16, np.array([0, 2, 4], np.float16)),
        (np.int64, np.array([0, 2, 4], np.longlong)),
    ],
)
def test_flat_observations_arrive_by_value_whatever_their_layout(dtype, observation):
    made = factories(
        Scripted, 2, observation_space=spaces.Box(0, 9, (3,), dtype), observation=observation
    )
    with vecenv.VecEnv(made, num_workers=0) as envs:
        envs.reset()
        envs.set_attr("observation", [observation, observation[::-1]])
        assert_same(envs.step([0, 0])[0], np.array([[0, 2, 4], [4, 2, 0]], dtype))


def test_steady_infos_are_batched_into_arrays_that_share_nothing():
    infos = [{"a": i, "b": np.float32(i / 2), "c": i == 1, "d": i / 3} for i in range(3)]
    made = [functools.partial(Scripted, info=info) for info in infos]
    plain = SyncVectorEnv(made)
    plain.reset()
    with vecenv.VecEnv(made, num_workers=2) as envs:
        envs.reset()
        for _ in range(2):
            batched = envs.step([0, 0, 0])[4]
            assert_same(batched, plain.step([0, 0, 0])[4])
            batched["_a"][:] = batched["a"][:] = 0
            assert batched["_b"].all()
