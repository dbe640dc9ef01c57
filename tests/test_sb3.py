import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from stable_baselines3 import A2C, DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common import vec_env
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.monitor import Monitor

from tests.envs import Counter, Random, factories
from tests.interruptions import (
    assert_resumes,
    kill,
)
from tests.lasting import Hidden
from tests.support import assert_same
from vecenv.doom import DoomEnv
from vecenv.sb3 import SB3VecEnv


@pytest.fixture(autouse=True)
def one_torch_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_results_equal_dummy_vec_env():
    space = spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Discrete(4))
    made = factories(Random, 3, observation_space=space, action_space=space)

    def run(envs):
        envs.seed(4)
        envs.set_options([{"level": 1}, {}, {"level": 3}])
        space.seed(0)
        results = [envs.reset(), list(envs.reset_infos)]
        for _ in range(40):
            observations, rewards, dones, infos = envs.step([space.sample() for _ in range(3)])
            for info in infos:
                info["TimeLimit.truncated"] = bool(info["TimeLimit.truncated"])
            results += [observations, rewards, dones, infos, list(envs.reset_infos)]
        results += [envs.reset(), list(envs.reset_infos)]
        envs.close()
        return [dict(result) if isinstance(result, dict) else result for result in results]

    assert_same(run(SB3VecEnv(made)), run(vec_env.DummyVecEnv(made)))


def test_a_task_lasts_through_autoresets_until_it_is_cleared():
    class Levels(Counter):
        def reset(self, *, seed=None, options=None):
            self.level = (options or {}).get("level")
            return super().reset(seed=seed)

    with SB3VecEnv([Levels] * 2, num_workers=0) as envs:
        assert_same(envs.reset_task([{"level": 1}, {"level": 2}], seed=0).shape[0], 2)
        while not envs.step(np.zeros(2, int))[2].all():
            pass
        envs.reset()
        assert envs.get_attr("level") == [1, 2]
        envs.reset_task(None)
        assert envs.get_attr("level") == [None, None]


def test_a_doom_loop_with_four_values_reads_its_game_variables():
    with SB3VecEnv([partial(DoomEnv, "basic")], frame_skip=4) as envs:
        envs.reset_task({"skill": 3}, seed=1)
        for _ in range(8):
            _, _, dones, _ = envs.step(np.array([1]))
        assert not dones[0] and 45 < envs.get_game_variables(0)["AMMO2"] < 50


def stacked(envs):
    return vec_env.VecNormalize(vec_env.VecFrameStack(vec_env.VecMonitor(envs), 2))


OFF_POLICY = {"learning_starts": 100, "batch_size": 16, "buffer_size": 1000}
HER = partial(DQN, "MultiInputPolicy", replay_buffer_class=HerReplayBuffer, **OFF_POLICY)
SHORT = {"max_episode_steps": 20}


@pytest.mark.usefixtures("torch_workers")
@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
@pytest.mark.parametrize(
    ("algorithm", "env", "env_kwargs", "wrap", "start_method"),
    [
        (partial(PPO, "MlpPolicy", n_steps=32), "CartPole-v1", SHORT, None, None),
        (partial(PPO, "MlpPolicy", n_steps=32), "Pendulum-v1", SHORT, stacked, "fork"),
        (partial(A2C, "MlpPolicy"), "CartPole-v1", SHORT, None, "fork"),
        (partial(SAC, "MlpPolicy", **OFF_POLICY), "Pendulum-v1", SHORT, None, "fork"),
        (partial(DQN, "MlpPolicy", **OFF_POLICY), "CartPole-v1", SHORT, None, "fork"),
        (HER, BitFlippingEnv, {"n_bits": 4}, None, "fork"),
    ],
)
def test_training_ends_with_the_same_weights(algorithm, env, env_kwargs, wrap, start_method):
    def weights(kind, **options):
        envs = make_vec_env(
            env, 4, seed=0, env_kwargs=env_kwargs, vec_env_cls=kind, vec_env_kwargs=options
        )
        model = algorithm(wrap(envs) if wrap else envs, seed=0, device="cpu").learn(256)
        envs.close()
        return model.policy.parameters_to_vector()

    assert_same(weights(SB3VecEnv, start_method=start_method), weights(vec_env.DummyVecEnv))


def test_maskable_ppo_takes_only_valid_actions():
    class Strict(InvalidActionEnvDiscrete):
        def step(self, action):
            assert self.action_masks()[action]
            return super().step(action)

    with SB3VecEnv(factories(Strict, 2, dim=8, n_invalid_actions=5), "fork") as envs:
        assert MaskablePPO("MlpPolicy", envs, n_steps=32).learn(128).num_timesteps == 128


def test_eval_callback_and_video(tmp_path):
    make = partial(
        make_vec_env,
        "CartPole-v1",
        2,
        vec_env_cls=SB3VecEnv,
        vec_env_kwargs={"start_method": "fork"},
    )
    with make() as train, make() as evaluation:
        callback = EvalCallback(evaluation, eval_freq=20, n_eval_episodes=3, verbose=0)
        A2C("MlpPolicy", train).learn(60, callback)
        assert callback.best_mean_reward > 5
    recorder = vec_env.VecVideoRecorder(make_video_envs(), str(tmp_path), lambda n: n == 0, 5)
    assert recorder.frames_per_sec == 10
    recorder.reset()
    for _ in range(7):
        recorder.step(np.zeros(2, int))
    recorder.close()
    assert [path.stat().st_size > 0 for path in tmp_path.glob("*.mp4")] == [True]


def make_video_envs():
    return SB3VecEnv(factories(Counter, 2, render_mode="rgb_array"))


def test_attributes_follow_sb3_and_workers_stay_free_of_torch():
    with SB3VecEnv([lambda: gymnasium.wrappers.TimeLimit(Counter(), 9)] * 3) as envs:
        envs.set_attr("pay", [5], indices=-1)
        assert envs.get_attr("pay") == [1, 1, [5]]
        assert envs.env_method("run", lambda env: env.pay, indices=[2]) == [1]
        assert callable(envs.get_attr("render", 0)[0])
        assert envs.has_attr("run") and not envs.has_attr("missing")
        with pytest.raises(AttributeError):
            envs.get_attr("missing")
        assert envs.env_is_wrapped(Monitor) == [False] * 3
        assert envs.env_is_wrapped(gymnasium.Wrapper, [0]) == [True]
        assert envs.env_method("run", lambda env: "torch" in sys.modules) == [False] * 3
    with pytest.raises(TypeError, match="autoreset_mode"):
        SB3VecEnv([Counter], autoreset_mode="NextStep")


def test_a_killed_worker_is_back_from_its_copy(caplog):
    def run(envs, interrupt):
        envs.reset()
        results = [envs.step(np.ones(2, int))[:3] for _ in range(15)]
        interrupt()
        results += [envs.step(np.ones(2, int))[:3] for _ in range(15)]
        envs.close()
        return results

    expected = run(vec_env.DummyVecEnv([Hidden] * 2), lambda: None)
    envs = SB3VecEnv([Hidden] * 2, num_workers=1, max_restarts=1)
    assert_same(run(envs, lambda: kill(envs, 0)), expected)
    assert "frozen copy. The result is exact" in caplog.text


@pytest.mark.usefixtures("torch_workers")
def test_checkpoints():
    def before(envs):
        envs.seed(0)
        envs.reset()
        return [envs.step([1] * 3)[0] for _ in range(9)][-1]

    def after(envs):
        return [envs.step([2] * 3) for _ in range(20)]

    make = partial(SB3VecEnv, factories(Random, 3, observation_space=spaces.Box(0, 1, (2,))))
    assert_same(*assert_resumes(make, before, after, make_resumed=partial(make, num_workers=1)))
