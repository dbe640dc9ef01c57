import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from tests.media.support import (
    Counter,
    counter_plays,
    levels,
    press_q,
    read_video,
    running_on,
    x_server,
)
from tests.support import assert_same
from vecenv.doom import DoomEnv
from vecenv.sampling import EnvLoop, PolicyOutput, evaluate, rollout

pytestmark = pytest.mark.usefixtures("preloaded_workers")


def cartpole():
    return gymnasium.make("CartPole-v1")


def lean(observations):
    return (observations[:, 2] > 0).astype(int)


def zeros(observations):
    return np.zeros(len(observations), int)


class Remembering:
    def __init__(self):
        self.starts = []

    def act(self, observations, env_ids, episode_starts):
        self.starts += episode_starts.tolist()
        return PolicyOutput(zeros(observations), {"value": observations[:, 0]})


class Reusing(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(x=gymnasium.spaces.Box(0, 9, (1,)))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.observation = {"x": np.zeros(1, np.float32)}
        return self.observation, {}

    def step(self, action):
        action[:] = -1
        self.observation["x"] += 1
        return self.observation, 0.0, self.observation["x"][0] == 2, False, {}


def test_rollout_equals_a_plain_loop():
    options = {"low": -0.01, "high": 0.01}
    episode = rollout(cartpole(), lean, seed=3, options=options)
    env, done = cartpole(), False
    observations = [env.reset(seed=3, options=options)[0]]
    while not done:
        observation, _, done, _, _ = env.step(int(observations[-1][2] > 0))
        observations.append(observation)
    assert_same(episode.observations, np.array(observations))
    assert episode.terminated[-1] and not episode.truncated.any()
    assert episode.total_reward == len(observations) - 1


def test_a_cut_rollout_continues_without_a_reset():
    env, policy = Counter(5), Remembering()
    first = rollout(env, policy, max_steps=2)
    second = rollout(env, policy, max_steps=1, continue_from=first)
    last = rollout(env, policy, max_steps=2, continue_from=second.observations[-1])
    assert first.truncated.tolist() == [False, True]
    assert last.extras["value"].tolist() == [3, 4]
    assert last.terminated[-1] and not last.truncated[-1]
    assert policy.starts == [True, False, False, False, False]
    with pytest.raises(ValueError, match="has terminated"):
        rollout(env, policy, continue_from=last)


def test_an_env_that_reuses_arrays_spoils_nothing():
    def ones(observations):
        return np.ones((1, 1))

    for episode in (rollout(Reusing(), ones), EnvLoop(Reusing).episode(ones)):
        assert episode.observations["x"].tolist() == [[0], [1], [2]]
        assert episode.actions.tolist() == [[1], [1]]


def test_frames_and_video_share_one_render_per_observation(tmp_path):
    env = Counter()
    episode = rollout(env, zeros, frames=True, video=tmp_path / "a.mp4", speedup=0.5)
    assert episode.frames[:, 0, 0, 0].tolist() == levels(tmp_path / "a.mp4") == [0, 20, 40, 60]
    assert read_video(tmp_path / "a.mp4").fps == 20
    assert rollout(env, zeros).frames is None
    assert env.renders == 4


def test_animation_reaches_the_screen_and_q_stops_it():
    script = """
        from tests.media.support import Counter
        from vecenv.sampling import rollout
        episode = rollout(Counter(-1), lambda _: [0], animate=True, speedup=0.2)
        assert episode.truncated[-1]
    """
    with x_server() as server, running_on(server, "-c", script) as child:
        assert counter_plays(server)
        press_q(server)
        assert child.wait(10) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": SyncVectorEnv([cartpole])}, "use vecenv.sampling.Sampler"),
        ({"policy": lambda _: 0}, "one row for each"),
        ({"max_steps": 0}, "max_steps"),
        ({"speedup": 0}, "speedup"),
        ({"frames": True}, "render_mode='rgb_array'"),
        ({"continue_from": np.zeros(4), "seed": 1}, "continue_from skips"),
    ],
)
def test_bad_rollout_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rollout(**{"env": cartpole(), "policy": lean, **options})


def test_loop_steps_across_episodes():
    loop, policy = EnvLoop(lambda: Counter(2)), Remembering()
    first = loop.state
    state, next_state, done = loop.step(1)
    assert state is first and next_state is loop.state
    assert (next_state.action, next_state.reward, done) == (1, 1.0, False)
    steps = loop.multi_step(policy, 4)
    seen = [(old.observation[0], new.observation[0], done) for old, new, done in steps]
    assert seen == [(1, 2, True), (0, 1, False)] * 2
    assert loop.episode(policy).observations.tolist() == [[1], [2]]
    assert policy.starts == [False, True, False, True, False]
    assert loop.episode_count == 3


@pytest.mark.parametrize("fresh_env", [False, True])
def test_loop_meets_the_episodes_of_evaluate(fresh_env):
    loop = EnvLoop(cartpole, seed=5, fresh_env=fresh_env)
    expected = evaluate(SyncVectorEnv([cartpole] * 2), lean, 4, seed=5)
    assert [len(loop.episode(lean)) for _ in range(4)] == expected.lengths.tolist()


def test_recording_waits_for_a_whole_episode(tmp_path):
    finished = []
    with EnvLoop(Counter, on_video=finished.append) as loop:
        loop.step(0)
        loop.record_next_episode(tmp_path / "a.mp4")
        loop.record_next_episode(tmp_path / "b.mp4")
        loop.episode(zeros)
        assert (finished, loop.env.renders) == ([], 0)
        loop.multi_step(zeros, 4)
        assert finished == [tmp_path / "a.mp4"]
    assert [levels(path) for path in finished] == [[100, 120, 140, 160], [0, 20]]


def test_a_pickled_loop_continues_identically_on_doom():
    def policy(observations):
        return observations.sum(axis=(1, 2, 3)) % 8

    with EnvLoop(lambda: DoomEnv("basic"), fresh_env=True) as loop:
        first = loop.episode(policy)
        with pickle.loads(pickle.dumps(loop)) as copy:
            ours, theirs = loop.episode(policy), copy.episode(policy)
    assert_same(theirs.observations, ours.observations)
    assert theirs.seed == ours.seed != first.seed


def test_loops_that_cannot_continue_refuse_pickling():
    with pytest.raises(TypeError, match="fresh_env=True"):
        pickle.dumps(EnvLoop(cartpole))
    loop = EnvLoop(cartpole, fresh_env=True)
    loop.step(0)
    with pytest.raises(TypeError, match="middle of an episode"):
        pickle.dumps(loop)


def test_loop_with_tensors():
    torch = pytest.importorskip("torch")
    loop, plain = EnvLoop(cartpole, seed=0, device="cpu"), EnvLoop(cartpole, seed=0)
    assert isinstance(loop.step(torch.tensor(1)).next_state.observation, torch.Tensor)
    plain.step(1)
    episode = loop.episode(lambda observations: (observations[:, 2] > 0).long())
    assert_same(episode.observations, plain.episode(lean).observations)
