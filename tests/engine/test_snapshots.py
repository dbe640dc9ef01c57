"""`snapshot` and `restore`."""

import gc
import itertools
import tracemalloc
from functools import partial
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.error import ResetNeeded

import vecenv
from tests.branching import check_branches
from tests.interruptions import (
    assert_resumes,
    kill,
)
from tests.matrix import cases, combinations
from tests.support import assert_same
from vecenv import VecEnv, VecEnvError
from vecenv.multiagent import MultiAgentVecEnv
from vecenv.sampling import Sampler, WorkerSampler

pytestmark = pytest.mark.usefixtures("preloaded_workers")


def limited(steps):
    return partial(wrappers.TimeLimit, max_episode_steps=steps)


def maker(env, *layers, **options):
    return lambda count, **more: vecenv.make(env, count, wrappers=layers, **options | more)


NORMALISED = wrappers.NormalizeObservation, wrappers.NormalizeReward, limited(9)
STACKED = partial(wrappers.FrameStackObservation, stack_size=2), limited(25)
STICKY = {"repeat_action_probability": 0.7, "frameskip": 2}
DOOM = {"size": (20, 30), "frame_stack": 2, "shaping": {"HEALTH": (1, 3)}}
ENVS = {
    "Taxi": (maker("Taxi-v4", limited(9), env_kwargs={"is_rainy": True}), "copied"),
    "MiniGrid": (maker("minigrid:MiniGrid-Dynamic-Obstacles-6x6-v0"), "copied"),
    "Ant": (maker("Ant-v5", *NORMALISED, frame_skip=2), "copied"),
    "Humanoid": (maker("Humanoid-v5", limited(30)), "copied"),
    "Pendulum": (maker("Pendulum-v1", *STACKED), "copied"),
    "Breakout": (maker("ALE/Breakout-v5", *STACKED, env_kwargs=STICKY), "copied"),
    "MsPacman": (maker("ALE/MsPacman-v5", env_kwargs=STICKY, frame_skip=15), "copied"),
    "LunarLander": (maker("LunarLander-v3", *NORMALISED), "replayed"),
    "Doom": (maker("doom/health_gathering", env_kwargs=DOOM, frame_skip=12), "replayed"),
}
SAMPLE = ["Taxi", "MiniGrid", "Ant", "LunarLander", "Doom"]


@cases(
    "name,seed",
    [(name, 0) for name in SAMPLE],
    [(name, seed) for name in ENVS for seed in range(3) if seed or name not in SAMPLE],
)
def test_every_branch_is_a_plain_env_that_played_the_same_actions(name, seed, tmp_path, caplog):
    make, way = ENVS[name]
    assert check_branches(make, seed, tmp_path, moves=12 if seed else 8) == {way}
    assert all("is exact" in record.message for record in caplog.records)


@combinations(
    mode=["NextStep", "SameStep", "Disabled"],
    seeding=["episode", "gymnasium"],
    env=["CartPole-v1", "LunarLander-v3"],
)
def test_branches_across_episodes_with_tasks(mode, seeding, env, tmp_path):
    make = maker(env, limited(4), autoreset_mode=mode, seeding=seeding, frame_skip=2)
    check_branches(make, 1, tmp_path, moves=18, task={"low": -0.01, "high": 0.01})


def test_branches_of_a_turn_based_game(tmp_path):
    from pettingzoo.classic import connect_four_v3

    def make(count, **keywords):
        return MultiAgentVecEnv([connect_four_v3.env] * count, **keywords).joint

    def choose(joint, env_id):
        masks = {agent: own["action_mask"][env_id] for agent, own in joint["agents"].items()}
        return {
            agent: rng.choice(np.flatnonzero(mask | 1 - mask.max()))
            for agent, mask in masks.items()
        }

    rng = np.random.default_rng(0)
    assert check_branches(make, 0, tmp_path, longest=15, choose=choose) == {"copied"}
    with MultiAgentVecEnv([connect_four_v3.env] * 2, journal=True, num_workers=0) as envs:
        envs.reset(seed=0)
        envs.step({"player_0": [3, 4], "player_1": [0, 0]})
        [root] = envs.snapshot([1])
        observations, infos = envs.restore(root)
        assert infos["alive"]["player_1"].all() and root.episode_return.tolist() == [0, 0]
        assert_same(
            observations["player_1"]["observation"][0], root.observation["player_1"]["observation"]
        )


def play(envs, steps, action=0):
    return [envs.step(np.full(envs.num_envs, action))[:4] for _ in range(steps)]


def test_returns_go_on_and_the_episode_that_is_left_is_not_logged():
    with vecenv.make("Taxi-v4", 2, wrappers=[limited(5)], journal=True) as envs:
        envs.reset(seed=0)
        play(envs, 1, action=4)
        observations, *_, infos = envs.step([0, 1])
        root = envs.snapshot()[1]
        assert (root.observation, root.episode_length) == (observations[1], 2)
        play(envs, 2, action=4)
        _, restored = envs.restore(root, env_ids=[0])
        assert_same(restored["action_mask"][0], infos["action_mask"][1])
        assert restored["_action_mask"].tolist() == [True, False]
        play(envs, 3)
        log = envs.log()
        assert log.returns[log.env_ids == 0].tolist() == [root.episode_return - 3]
        assert log.lengths.tolist() == [5, 5]
        with pytest.raises(AttributeError):
            root.episode_length = 3


@cases("env", ["Taxi-v4", "ALE/Breakout-v5", "LunarLander-v3"], [])
def test_a_seed_gives_each_env_other_luck_that_heals_and_resumes(env, tmp_path):
    options = {"Taxi-v4": {"is_rainy": True}, "ALE/Breakout-v5": STICKY | {"obs_type": "ram"}}
    make = partial(vecenv.make, env, 3, env_kwargs=options.get(env), max_restarts=1)

    def wander(envs):
        return np.array([play(envs, 1, 1 + t % 3)[0][0] for t in range(30)])

    with make() as envs:
        envs.reset(seed=0)
        play(envs, 5, action=1)
        [root] = envs.snapshot([2])
        assert_same(envs.restore(root, seed=7)[0][0], root.observation)
        first = wander(envs)
        assert len({first[:, env_id].tobytes() for env_id in range(3)}) == 3
        envs.restore(root, seed=8)
        assert not np.array_equal(wander(envs), first)
        envs.restore(root, seed=7)
        envs.save_state(tmp_path / "envs")
        kill(envs, 0)
        assert_same(wander(envs), first)
    with make(num_workers=0) as envs:
        envs.load_state(tmp_path / "envs")
        assert_same(wander(envs), first)


class Counter(gymnasium.Env):
    """It pays what an iterator gives, which is no plain data."""

    metadata: ClassVar = {}
    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(1)

    def __init__(self, bonus=0):
        self.bonus, self.numbers = bonus, itertools.count()

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, next(self.numbers) + self.bonus, False, False, {}


class StoredCounter(Counter):
    def state_dict(self):
        self.load_state_dict(state := {"next": next(self.numbers)})
        return state

    def load_state_dict(self, state):
        self.numbers = itertools.count(state["next"])


class Enclosed(Counter):
    def __init__(self):
        counts = [0]

        def count():
            counts[0] += 1
            return counts[0]

        self.count = count

    def step(self, action):
        return 0, self.count(), False, False, {}


def test_state_dict_makes_an_env_copyable():
    with VecEnv([StoredCounter] * 2, journal=True) as envs:
        envs.reset()
        play(envs, 3)
        [root] = envs.snapshot([0])
        play(envs, 2)
        envs.restore(root, [1])
        assert "copied" in repr(root) and play(envs, 1)[0][1].tolist() == [5, 3]


@pytest.mark.parametrize(
    ("factory", "steps", "cause"),
    [
        (Counter, 3, "Counter.numbers"),
        (Enclosed, 0, "Enclosed.count"),
        (Enclosed, 2, "Enclosed.count"),
    ],
)
def test_a_restore_that_would_not_be_exact_raises_and_changes_nothing(factory, steps, cause):
    with VecEnv([factory] * 2, journal=True) as envs:
        envs.reset()
        play(envs, 2 * bool(steps))
        envs.reset()
        play(envs, steps)
        [root] = envs.snapshot([0])
        last = play(envs, 2)[-1][1]
        with pytest.raises(VecEnvError, match=cause):
            envs.restore(root)
        assert_same(play(envs, 1)[0][1], last + 1)


def test_a_replay_that_fails_in_place_goes_back(tmp_path):
    class Spoilable(wrappers.TransformReward):
        def __init__(self, env):
            super().__init__(env, lambda reward: reward)

        def step(self, action):
            observation, reward, *rest = self.env.step(action)
            return observation, reward + (action == 3 and (tmp_path / "spoilt").exists()), *rest

    with vecenv.make("LunarLander-v3", 2, wrappers=[Spoilable], journal=True) as envs:
        envs.reset(seed=0)
        [start] = envs.snapshot([0])
        play(envs, 4, action=3)
        [root] = envs.snapshot([0])
        envs.restore(start)
        expected = play(envs, 6, action=2)[3:]
        envs.restore(start)
        play(envs, 3, action=2)
        (tmp_path / "spoilt").touch()
        with pytest.raises(VecEnvError, match="would not be exact"):
            envs.restore(root)
        assert_same(play(envs, 3, action=2), expected)


def test_global_generators_need_a_worker_for_each_env():
    class Lottery(gymnasium.Env):
        observation_space, action_space = spaces.Discrete(1), spaces.Discrete(1)
        reset = Counter.reset

        def step(self, action):
            return 0, np.random.random(), False, False, {}

    with VecEnv([Lottery] * 2, journal=True, num_workers=2) as envs:
        envs.reset(seed=0)
        [root] = envs.snapshot([1])
        expected = play(envs, 1)[0][1][1]
        envs.restore(root)
        assert play(envs, 1)[0][1].tolist() == [expected] * 2
    with VecEnv([Lottery] * 2, journal=True, num_workers=1) as envs:
        envs.reset(seed=0)
        [root] = envs.snapshot([1])
        play(envs, 1)
        for refused in (envs.snapshot, partial(envs.restore, root)):
            with pytest.raises(VecEnvError, match=r"np\.random"):
                refused()


def test_a_mujoco_models_parameters_and_contacts_come_along():
    class Randomised(gymnasium.Wrapper):
        def reset(self, **keywords):
            result, model = super().reset(**keywords), self.unwrapped.model
            model.body_mass[1:] = self.np_random.uniform(1, 5, model.nbody - 1)
            model.opt.gravity[2] = self.np_random.uniform(-20, -5)
            return result

        def step(self, action):
            contacts = self.unwrapped.data.ncon
            observation, _, *rest = self.env.step(action)
            return observation, contacts, *rest

    with vecenv.make("HalfCheetah-v5", 2, wrappers=[Randomised], journal=True) as envs:
        envs.reset(seed=0)
        while not envs.step(np.zeros((2, 6)))[1][0]:
            pass
        [root] = envs.snapshot([0])
        expected = [envs.step(np.ones((2, 6)))[:2] for _ in range(5)]
        envs.reset(seed=5)
        envs.restore(root)
        for observations, rewards in expected:
            assert_same(envs.step(np.ones((2, 6)))[:2], (observations[[0, 0]], rewards[[0, 0]]))


def test_attributes_are_the_snapshots_and_are_not_shared():
    with VecEnv([StoredCounter] * 3, journal=True, num_workers=1) as envs:
        envs.reset()
        envs.set_attr("notes", [[1]], env_ids=0)
        [root] = envs.snapshot([0])
        envs.set_attr("bonus", 100)
        envs.restore(root)
        assert envs.get_attr("bonus") == (0, 0, 0) and envs.get_attr("notes") == ([1],) * 3
        assert len({*envs._pool.call([0, 1, 2], lambda env: id(env.notes))}) == 3


def test_doom_keeps_its_logs_and_refuses_what_it_cannot_do():
    options = {"env_kwargs": DOOM, "frame_skip": 8, "journal": True, "num_workers": 0}
    with vecenv.make("doom/health_gathering", 1, **options) as envs:
        envs.reset(seed=0)
        play(envs, 20, action=1)
        [root] = envs.snapshot()
        logs = []
        for _ in range(2):
            while not envs.step([1])[2].any():
                pass
            logs.append(
                (log := envs.log()).returns.tolist() + log.extras["scenario_return"].tolist()
            )
            envs.reset(seed=1)
            envs.restore(root)
        assert logs[0] == logs[1]
        with pytest.raises(VecEnvError, match="Leave out seed"):
            envs.restore(root, seed=1)
        envs.set_attr("reward_scale", 2)
        envs.restore(root)
        assert envs.get_attr("reward_scale") == (1,)


def test_what_is_no_snapshot_of_these_envs_is_refused_by_name():
    make = partial(vecenv.make, num_envs=2, journal=True, num_workers=0)
    with make("CartPole-v1") as envs, make("MountainCar-v0") as cars:
        with pytest.raises(ResetNeeded):
            envs.snapshot()
        envs.reset(seed=0), cars.reset(seed=0)
        root, other = envs.snapshot()
        for arguments, error, message in [
            (["envs.checkpoint"], TypeError, "load_state"),
            ([[root, None]], TypeError, "NoneType"),
            ([cars.snapshot()], ValueError, "env is 'MountainCar-v0' there"),
            ([[root]], ValueError, "1 snapshots for 2 envs"),
            ([[root, other], [1, 1]], ValueError, "twice"),
        ]:
            with pytest.raises(error, match=message):
                envs.restore(*arguments)
    with make("CartPole-v1", frame_skip=2) as envs, pytest.raises(ValueError, match="frame_skip"):
        envs.restore(root)
    with (
        make("CartPole-v1", env_kwargs={"sutton_barto_reward": True}) as envs,
        pytest.raises(VecEnvError, match="_sutton_barto_reward"),
    ):
        envs.restore(root)
    with make("CartPole-v1", journal=False) as envs, pytest.raises(VecEnvError, match="journal"):
        envs.restore(root)


def test_snapshots_share_what_is_equal_and_free_it():
    class Heavy(StoredCounter):
        def reset(self, *, seed=None, options=None):
            self.terrain = np.arange(100_000)
            return 0, {}

    with VecEnv([Heavy], journal=True, num_workers=1) as envs:
        envs.reset()
        tracemalloc.start()
        try:
            kept = [(play(envs, 1), envs.snapshot())[1] for _ in range(20)]
            held = tracemalloc.get_traced_memory()[0]
            del kept
            gc.collect()
            assert 800_000 < held - tracemalloc.get_traced_memory()[0] < 1_000_000
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("kind", [Sampler, WorkerSampler])
def test_a_sampler_goes_on_from_a_restore(kind):
    class Ageing:
        def initial_state(self, rows):
            return np.zeros(rows, int)

        def __call__(self, observations, state):
            return (observations[:, 2] > 0).astype(int), state + 1

    with vecenv.make("CartPole-v1", 3, wrappers=[limited(6)], journal=True) as envs:
        sampler = kind(envs, Ageing(), seed=0)
        sampler.steps(4)
        [middle] = envs.snapshot([0])
        expected = sampler.steps(2)
        [end] = envs.snapshot([0])
        sampler.steps(4)
        envs.restore([middle, end], [1, 2])
        rollout = sampler.steps(2)
    assert_same(rollout.observations[:, 1], expected.observations[:, 0])
    assert rollout.valid.tolist() == [[True, True, False], [True, True, True]]
    assert rollout.states[0].tolist() == [3, 0, 0]


def test_sb3_returns_observations():
    from vecenv.sb3 import SB3VecEnv

    with SB3VecEnv([partial(gymnasium.make, "Taxi-v4")] * 2, journal=True, num_workers=0) as envs:
        first = envs.reset()
        [root] = envs.snapshot([1])
        envs.step(np.array([0, 0]))
        assert envs.restore(root).tolist() == [first[1]] * 2
        assert "action_mask" in envs.reset_infos[0]


def test_a_checkpoint_just_after_a_restore_has_its_infos_options_and_calls(tmp_path):
    class Levelled(StoredCounter):
        def reset(self, *, seed=None, options=None):
            return 0, {"level": options["level"], "odd": object()}

        def raise_bonus(self):
            self.bonus += 10

    with VecEnv([Levelled], journal=True) as envs, VecEnv([Levelled], journal=True) as fresh:
        envs.reset_task({"level": 3})
        fresh.restore(envs.snapshot())
        fresh.call("raise_bonus")
        fresh.save_state(tmp_path / "envs")
    with VecEnv([Levelled], journal=True) as envs:
        assert envs.load_state(tmp_path / "envs")[1]["level"].tolist() == [3]
        assert play(envs, 1)[0][1].tolist() == [10]


def test_other_wrappers_are_refused_by_name():
    make = partial(vecenv.make, "CartPole-v1", 1, journal=True, num_workers=0)
    with make() as plain, make(wrappers=[wrappers.NormalizeReward]) as normalised:
        plain.reset(seed=0), normalised.reset(seed=0)
        for source, target in itertools.permutations([plain, normalised]):
            with pytest.raises(VecEnvError, match="NormalizeReward"):
                target.restore(source.snapshot())


def test_a_restored_models_parameters_outlast_the_episode():
    make = partial(vecenv.make, "InvertedPendulum-v5", 2, wrappers=[limited(3)], journal=True)
    push = np.full((2, 1), 0.1)
    with make(num_workers=0) as envs:
        envs.reset(seed=0)
        envs.call_envs([0], "get_wrapper_attr", "model")[0].body_mass[1:] *= 3
        [root] = envs.snapshot([0])

    def before(envs):
        envs.restore(root)
        for _ in range(10):
            envs.step(push)

    assert_resumes(make, before, lambda envs: [envs.step(push)[0] for _ in range(6)])


@pytest.mark.parametrize("kind", [Sampler, WorkerSampler])
def test_a_policy_with_its_own_memory_is_told_of_a_restore(kind):
    class Listening:
        def act(self, observations, env_ids, episode_starts):
            return episode_starts.astype(int)

    with vecenv.make("Taxi-v4", 2, journal=True) as envs:
        sampler = kind(envs, Listening(), seed=0)
        sampler.steps(2)
        envs.restore(envs.snapshot([0]), [1])
        assert sampler.steps(2).actions.tolist() == [[0, 1], [0, 0]]
