import functools
import json
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import vector as wrappers

import vecenv
from tests.envs import Counter, Frames, Random, Scripted, Sleeper, factories, with_fault
from tests.interruptions import kill
from tests.sampling.support import (
    NESTED,
    Recalling,
    counters,
    every_mode,
    inline,
    lean,
    row,
    short_cartpole,
    sync,
    zeros,
)
from tests.support import assert_same
from vecenv import VecEnv
from vecenv.sampling import PolicyOutput, Sampler, evaluate

pytestmark = pytest.mark.usefixtures("preloaded_workers")

FIELDS = ("observations", "actions", "rewards", "terminated", "truncated", "next_observations")
overlap_or_not = pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlap"])


def everything(rollout):
    return {name: getattr(rollout, name) for name in (*FIELDS, "valid", "episode_starts", "extras")}


def transitions_of(rollouts, env_id):
    found = []
    for rollout in rollouts:
        fields = tuple(getattr(rollout, name) for name in FIELDS)
        found += [row(fields, (t, env_id)) for t in np.flatnonzero(rollout.valid[:, env_id])]
    return found


def plain_loop(env, act, seed):
    observation, _ = env.reset(seed=seed)
    while True:
        action = act(observation)
        following, reward, terminated, truncated, _ = env.step(action)
        yield observation, action, reward, terminated, truncated, following
        observation = env.reset()[0] if terminated or truncated else following


def assert_plain(rollouts, make_env, act, seed):
    for env_id in range(rollouts[0].valid.shape[1]):
        found = transitions_of(rollouts, env_id)
        assert len(found) > sum(map(len, rollouts)) / 2
        for ours, plain in zip(found, plain_loop(make_env(), act, seed + env_id), strict=False):
            np.testing.assert_equal(ours, plain)


@every_mode
@pytest.mark.parametrize("engine", ["workers", "overlap", "sync"])
def test_rollouts_equal_a_plain_loop_across_calls(mode, engine):
    made = [short_cartpole] * 5
    envs = (
        sync(made, mode) if engine == "sync" else VecEnv(made, autoreset_mode=mode, num_workers=2)
    )
    sampler = Sampler(envs, lean, seed=7, overlap=engine == "overlap")
    rollouts = [sampler.steps(steps) for steps in (39, 1, 1, 1, 80)]
    envs.close()
    assert rollouts[-1].terminated.any() and rollouts[-1].truncated.any()
    assert rollouts[-1].valid.all() == (mode is not AutoresetMode.NEXT_STEP)
    assert_plain(rollouts, short_cartpole, lambda observation: int(observation[2] > 0), 7)


@every_mode
@overlap_or_not
def test_nested_spaces(mode, overlap):
    action_space = spaces.Dict(
        move=spaces.Box(-1, 1, (2,)), pick=spaces.Tuple([spaces.Discrete(5)])
    )
    make_env = functools.partial(Random, NESTED, action_space)

    def policy(observations):
        return {"move": observations["position"], "pick": observations["parts"][:1]}

    with inline([make_env] * 3, mode) as envs:
        sampler = Sampler(envs, policy, seed=1, overlap=overlap)
        rollouts = [sampler.steps(12), sampler.steps(12)]
    assert rollouts[0].observations["position"].shape == (12, 3, 2)
    assert_plain(rollouts, make_env, policy, 1)


@every_mode
@overlap_or_not
def test_episode_ends_of_an_env_that_reuses_its_array(mode, overlap):
    with inline(counters(2, 1), mode) as envs:
        rollout = Sampler(envs, Recalling(2), overlap=overlap).steps(6)
    if mode is AutoresetMode.NEXT_STEP:
        assert rollout.valid.T.tolist() == [[1, 1, 0, 1, 1, 0], [1, 0, 1, 0, 1, 0]]
        assert rollout.next_observations[:3, 0].tolist() == [[1, 1], [1, 2], [2, 0]]
    else:
        assert rollout.observations[:3, 0].tolist() == [[1, 0], [1, 1], [2, 0]]
        assert rollout.next_observations[:3, 0].tolist() == [[1, 1], [1, 2], [2, 1]]
    clock = rollout.observations[..., 1]
    assert_same(rollout.episode_starts, clock == 0)
    assert (rollout.extras["seen"] == clock).all()


@every_mode
def test_overlap_equals_lock_step_whichever_env_answers_first(mode):
    def naps(observations):
        return (observations.sum(axis=1) % 3).astype(int)

    made = [functools.partial(Sleeper, length) for length in (2, 3, 4, 5, 3)]
    with inline(made, mode) as envs:
        expected = Sampler(envs, naps).steps(20)
    with VecEnv(made, autoreset_mode=mode, num_workers=3) as envs:
        assert_same(everything(Sampler(envs, naps, overlap=True).steps(20)), everything(expected))


def test_overlap_repeats_with_a_random_policy():
    def run(num_workers):
        rng = np.random.default_rng(0)
        with vecenv.make("CartPole-v1", 6, num_workers=num_workers) as envs:
            sampler = Sampler(
                envs, lambda seen: rng.integers(2, size=len(seen)), seed=0, overlap=True
            )
            return everything(sampler.steps(60))

    assert_same(run(2), run(0))


def test_overlap_decides_for_one_half_while_the_other_is_in_flight():
    events = []

    class Watched(VecEnv):
        def send(self, actions, env_ids):
            events.append(f"send {env_ids}")
            super().send(actions, env_ids)

        def recv(self):
            events.append("recv")
            return super().recv()

    class Policy:
        def act(self, observations, env_ids, episode_starts):
            events.append(f"act {env_ids}")
            return zeros(observations)

    with Watched(counters(9, 9, 9), num_workers=0) as envs:
        Sampler(envs, Policy(), overlap=True).steps(2)
    assert ", ".join(events) == (
        "act [0 2], send [0 2], act [1], recv, send [1], act [0 2], recv, send [0 2], "
        "act [1], recv, send [1], recv"
    )


def test_overlap_refuses_what_it_would_bypass_or_cannot_halve():
    with inline(counters(3, 3)) as two, inline(counters(3)) as one:
        with pytest.raises(ValueError, match="RecordEpisodeStatistics lacks or would not see"):
            Sampler(wrappers.RecordEpisodeStatistics(two), zeros, overlap=True)
        with pytest.raises(ValueError, match="2 or more envs"):
            Sampler(one, zeros, overlap=True)
    with pytest.raises(ValueError, match="SyncVectorEnv lacks"):
        Sampler(sync(counters(3, 3)), zeros, overlap=True)


def test_vector_wrappers_see_every_step():
    def wrap(envs):
        return wrappers.NormalizeReward(wrappers.NormalizeObservation(envs))

    with inline([short_cartpole] * 3) as envs:
        rollout = Sampler(wrap(envs), lean, seed=0).steps(60)
    plain = wrap(sync([short_cartpole] * 3))
    observations, _ = plain.reset(seed=0)
    for t in range(60):
        assert_same(rollout.observations[t], observations)
        observations, rewards, *_ = plain.step(lean(observations))
        assert_same(rollout.rewards[t], rewards)


def test_final_observations_come_from_listed_infos_too():
    with inline(counters(2, 3), "SameStep") as envs:
        rollout = Sampler(wrappers.DictInfoToList(envs), zeros).steps(3)
    assert rollout.next_observations[..., 1].T.tolist() == [[1, 2, 1], [1, 2, 3]]


def test_a_wrapper_that_drops_final_observations_is_named_as_the_cause():
    class Silent(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            return *self.env.step(actions)[:4], {}

    with pytest.raises(ValueError, match="no 'final_obs'"):
        Sampler(Silent(sync(counters(2), "SameStep")), zeros).steps(3)


@overlap_or_not
@pytest.mark.parametrize("copy", [True, False])
def test_large_observations_survive_a_policy_that_edits_them(copy, overlap):
    def scribble(observations):
        observations["screen"][:] = 255
        return zeros(observations["clock"])

    made = [lambda: gymnasium.wrappers.TimeLimit(Frames(), 5)] * 2
    with inline(made, "Disabled", copy=copy) as envs:
        sampler = Sampler(envs, scribble, overlap=overlap)
        first, second = sampler.steps(4), sampler.steps(4)
    for screens, clocks in [
        (first.observations["screen"], [0, 1, 2, 3]),
        (second.observations["screen"], [4, 0, 1, 2]),
        (second.next_observations["screen"], [5, 1, 2, 3]),
    ]:
        assert (screens == np.reshape(clocks, (4, 1, 1, 1, 1))).all()


@overlap_or_not
def test_a_killed_worker_leaves_no_trace_in_the_rollout(overlap):
    with inline([short_cartpole] * 4) as envs:
        sampler = Sampler(envs, lean, seed=0)
        expected = [everything(sampler.steps(30)) for _ in range(2)]
    with VecEnv([short_cartpole] * 4, num_workers=2, max_restarts=1) as envs:
        sampler = Sampler(envs, lean, seed=0, overlap=overlap)
        first = sampler.steps(30)
        kill(envs, 1)
        assert_same([everything(first), everything(sampler.steps(30))], expected)
        assert envs.restart_count == 1


@overlap_or_not
@pytest.mark.filterwarnings("error")
def test_the_sampler_starts_afresh_after_an_error(overlap):
    calls = iter(range(1000))

    def policy(observations):
        if next(calls) == 1:
            raise ZeroDivisionError
        return zeros(observations)

    with inline(with_fault(lambda: Counter(50), 2, 1, "raise", at=4)) as envs:
        sampler = Sampler(envs, policy, overlap=overlap)
        for error in (ZeroDivisionError, KeyError):
            with pytest.raises(error):
                sampler.steps(5)
        assert sampler.steps(5).observations[..., 1].T.tolist() == [[0, 1, 2, 3, 4]] * 2


@pytest.mark.parametrize(
    "intrude",
    [
        lambda envs, sampler: evaluate(envs.unwrapped, zeros, 1),
        lambda envs, sampler: sampler.episodes(1),
        lambda envs, sampler: Sampler(envs, zeros).steps(1),
    ],
)
def test_steps_reset_after_someone_else_used_the_envs(intrude):
    with inline(counters(9, 9)) as bare:
        envs = wrappers.RecordEpisodeStatistics(bare)
        sampler = Sampler(envs, zeros)
        sampler.steps(3)
        intrude(envs, sampler)
        rollout = sampler.steps(2)
    assert rollout.episode_starts[0].all()
    assert rollout.observations[..., 1].tolist() == [[0, 0], [1, 1]]


@every_mode
def test_a_resumed_sampler_continues_exactly(mode, tmp_path):
    def start():
        made = [lambda: gymnasium.make("Pendulum-v1", max_episode_steps=5)] * 2
        envs = inline(made, mode, journal=True)
        return envs, Sampler(envs, lambda seen: seen[:, :1], seed=3, action_noise=0.5)

    envs, sampler = start()
    with envs:
        sampler.steps(5)
        envs.save_state(tmp_path / "envs")
        state = json.dumps(sampler.state_dict())
        expected = everything(sampler.steps(9))
    envs, sampler = start()
    with envs:
        sampler.resume(envs.load_state(tmp_path / "envs")[0], json.loads(state))
        assert_same(everything(sampler.steps(9)), expected)


def test_resume_takes_the_callers_own_reset_and_refuses_anything_else():
    with inline(counters(9, 9)) as envs:
        sampler = Sampler(envs, zeros)
        with pytest.raises(RuntimeError, match="no state to save"):
            sampler.state_dict()
        observations, infos = envs.reset()
        for wrong in [(observations, infos), observations[:1], None]:
            with pytest.raises(ValueError, match="no batch of 2 observations"):
                sampler.resume(wrong)
        with pytest.raises(ValueError, match="saved with 1 envs"):
            sampler.resume(observations, {"episode_starts": [True], "filler_next": [False]})
        sampler.resume(observations)
        assert sampler.steps(2).observations[:, 0].tolist() == [[1, 0], [1, 1]]


def test_a_pickled_rollout_holds_each_frame_once_and_ships_it_out_of_band():
    with inline([lambda: gymnasium.wrappers.TimeLimit(Frames(), 10)] * 2, "SameStep") as envs:
        rollout = Sampler(envs, lambda seen: zeros(seen["clock"])).steps(20)
    expected, buffers = everything(rollout), []
    pickled = pickle.dumps(rollout, protocol=5, buffer_callback=buffers.append)
    frames = sum(buffer.raw().nbytes for buffer in buffers) // (120 * 160 * 3)
    assert frames == 21 * 2 + 4 and len(pickled) < 2000
    shipped = pickle.loads(pickled, buffers=[bytes(buffer) for buffer in buffers])
    assert_same(everything(shipped), expected)
    assert_same(shipped.returns(), rollout.returns())


def test_recorded_actions_and_extras_are_copies_in_a_dtype_that_fits():
    buffer = np.zeros(1)
    answers = iter([[[0]], [[0.5]], [[1]]])

    def policy(observations):
        buffer[:] += 1
        return PolicyOutput(next(answers), {"call": buffer})

    envs = sync(factories(Scripted, 1, action_space=spaces.Box(0, 1, (1,))))
    rollout = Sampler(envs, policy).steps(3)
    assert rollout.actions.ravel().tolist() == [0, 0.5, 1]
    assert rollout.extras["call"].ravel().tolist() == [1, 2, 3]


def test_times_add_up_and_the_bar_counts_env_steps(capsys):
    with inline(factories(Sleeper, 2)) as envs:
        sampler = Sampler(envs, lambda seen: zeros(seen) + 5, progress=True)
        sampler.steps(3)
    times = sampler.times
    assert times.env >= 0.03 and times.policy > 0 and times.bookkeeping > 0
    assert str(times).startswith("policy 0.")
    assert "6/6" in capsys.readouterr().err


@overlap_or_not
def test_doom_equals_its_plain_loop(overlap):
    from vecenv.doom import DoomEnv

    def act(screen):
        return int(screen.sum()) % 8

    with VecEnv([lambda: DoomEnv("basic")] * 2, autoreset_mode="SameStep") as envs:
        rollout = Sampler(envs, lambda seen: list(map(act, seen)), seed=2, overlap=overlap).steps(
            40
        )
    with DoomEnv("basic") as env:
        for ours, plain in zip(transitions_of([rollout], 1), plain_loop(env, act, 3), strict=False):
            np.testing.assert_equal(ours, plain)
