"""Rollouts in the workers, beside a Sampler's."""

import copy
import json
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import zlib

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array
from hypothesis import given, settings
from hypothesis import strategies as st

import vecenv
from tests.envs import (
    Closer,
    Counter,
    Faulty,
    Frames,
    Random,
    Sleeper,
    factories,
    misbehave,
    with_fault,
)
from tests.interruptions import kill
from tests.matrix import cases, combinations
from tests.sampling.support import Counting, contents, every_mode, lean, short_cartpole, sync, zeros
from tests.strategies import any_space
from tests.support import alarm, assert_not_loaded, assert_same, eventually, signalled
from vecenv import VecEnv
from vecenv._core.trees import Tree
from vecenv._vector.make import make_factory
from vecenv.sampling import PolicyOutput, Sampler, WorkerSampler, evaluate

pytestmark = pytest.mark.usefixtures("preloaded_workers")


class Hashing:
    """For any spaces: each row's action follows from that row's observation and state alone."""

    def __init__(self, observation_space, action_space):
        self.tree, self.space = Tree(observation_space), copy.deepcopy(action_space)

    def __call__(self, observations):
        return self.decide(observations, None)

    def decide(self, observations, state):
        columns = [leaf.pick(observations, "") for leaf in self.tree.leaves]
        seeds = [zlib.crc32(repr(row).encode()) for row in zip(*columns, strict=True)]
        seeds = np.array(seeds) + (0 if state is None else state)
        actions = [self.space.seed(int(seed)) and self.space.sample() for seed in seeds]
        batch = concatenate(self.space, actions, create_empty_array(self.space, len(actions)))
        return PolicyOutput(batch, {"seeds": seeds})


class RecurrentHashing(Hashing):
    def initial_state(self, rows):
        return np.full(rows, 7)

    def __call__(self, observations, state):
        output = self.decide(observations, state)
        return output, output.extras["seeds"] % 1000


class Drawing:
    """Draws from every global generator, and takes weights."""

    bias = 0.0

    def set_weights(self, bias):
        self.bias = bias + np.random.normal() / 100

    def __call__(self, observations):
        draws = np.random.normal(size=len(observations)) + random.gauss() + self.bias
        return PolicyOutput((draws > 0).astype(int), {"draws": draws})


def episodes(envs):
    stats = envs.log()
    return [stats.env_ids, stats.returns, stats.lengths, dict(stats.extras)]


DRAWN = {
    "observation_space": any_space,
    "action_space": any_space,
    "count": st.integers(1, 5),
    "workers": st.integers(0, 3),
    "options": st.fixed_dictionaries(
        {
            "autoreset_mode": st.sampled_from(AutoresetMode),
            "shared_memory": st.booleans(),
            "journal": st.booleans(),
            "frame_skip": st.integers(1, 2),
            "seeding": st.sampled_from(["gymnasium", "episode"]),
        }
    ),
    "kind": st.sampled_from([Hashing, RecurrentHashing]),
    "lengths": st.lists(st.integers(1, 9), min_size=2, max_size=3),
    "seed": st.integers(0, 1000),
}


@cases("examples", sample=[15], rest=[60])
def test_equal_to_a_sampler(examples):
    limited = settings(max_examples=examples, deadline=None, derandomize=True, database=None)
    limited(given(**DRAWN)(assert_equal_to_a_sampler))()


def assert_equal_to_a_sampler(
    observation_space, action_space, count, workers, options, kind, lengths, seed
):
    made = factories(Random, count, observation_space=observation_space, action_space=action_space)
    policy = kind(observation_space, action_space)
    options = options | {"info_keywords": ["draw", "nested.n"]}
    with (
        VecEnv(made, num_workers=workers, **options) as envs,
        VecEnv(made, num_workers=0, **options) as plain,
    ):
        ours, theirs = WorkerSampler(envs, policy, seed=seed), Sampler(plain, policy, seed=seed)
        pairs = [(ours.steps(length), theirs.steps(length)) for length in lengths]
        for rollout, expected in pairs:
            assert_same(contents(rollout), contents(expected))
        assert_same(episodes(envs), episodes(plain))
        assert_same(envs.observations, plain.observations)


@pytest.mark.fresh_workers
def test_doom_and_a_killed_worker():
    made, options = [make_factory("doom/basic")] * 2, {"frame_skip": 4, "max_restarts": 1}

    def policy(screens):
        return screens.reshape(len(screens), -1).sum(1, int) % 8

    with VecEnv(made, **options) as envs, VecEnv(made, **options) as plain:
        ours, theirs = WorkerSampler(envs, policy, seed=0), Sampler(plain, policy, seed=0)
        assert_same(contents(ours.steps(30)), contents(theirs.steps(30)))
        ours.steps_async(60)
        kill(envs, 0)
        assert_same(contents(ours.steps_wait()), contents(theirs.steps(60)))
        assert_same(episodes(envs), episodes(plain))


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_rollout_plays_the_weights_that_were_set_before_it(shared_memory):
    class Constant:
        weights = np.zeros(1, int)

        def load_state_dict(self, weights):
            self.weights = weights

        def __call__(self, observations):
            return np.full(len(observations), self.weights[-1])

    with VecEnv(factories(Counter, 2), shared_memory=shared_memory) as envs:
        sampler, played = WorkerSampler(envs, Constant()), []
        for version in (1, 2, 3):
            weights = np.full(version * 100_000, version)
            sampler.steps_async(2)
            assert sampler.set_weights(weights) == version
            weights[:] = 9
            played.append(sampler.steps_wait())
        assert [(r.version, *np.unique(r.actions)) for r in played] == [(0, 0), (1, 1), (2, 2)]
        other = WorkerSampler(envs, Constant())
        assert (other.steps(1).actions.max(), sampler.steps(1).actions.min()) == (0, 3)


@pytest.mark.fresh_workers
def test_the_workers_play_while_the_caller_does_nothing(tmp_path):
    class Signing:
        ballast = bytes(1 << 20)

        def __call__(self, observations):
            (tmp_path / str(os.getpid())).touch()
            return zeros(observations)

    with VecEnv(factories(Counter, 2), num_workers=2) as envs:
        sampler = WorkerSampler(envs, Signing())
        sampler.steps_async(3)
        assert eventually(lambda: len(list(tmp_path.iterdir())) == 2)
        assert len(sampler.steps_wait()) == 3
        (loaded, _) = envs.call("run", lambda env: set(sys.modules))
    assert_not_loaded(loaded, "torch")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="There is no core to move to.")
@pytest.mark.parametrize("pin", [True, False])
def test_workers_and_their_children_leave_the_learner_a_core(pin, tmp_path):
    def cores():
        workers = [psutil.Process(pid) for pid in envs.worker_pids]
        family = [*workers, *(child for worker in workers for child in worker.children())]
        return [set(process.cpu_affinity()) for process in family]

    count = len(os.sched_getaffinity(0))
    made = factories(Closer, count, note=tmp_path / "note")
    with VecEnv(made, num_workers=count, pin_workers=pin, context="fork") as envs:
        sampler, at_home = WorkerSampler(envs, zeros), cores()
        assert len(at_home) == 2 * count == 2 * len(set.union(*at_home))
        sampler.steps_async(1)
        assert len(set.union(*cores())) == count - 1
        sampler.steps_wait()
        assert cores() == at_home
        sampler.steps_async(1)
        with pytest.warns(UserWarning, match="pending rollout"):
            envs.reset()
        assert cores() == at_home


def test_rollouts_are_safe_to_keep_and_memory_stays_bounded():
    def policy(observations):
        observations["screen"][:] = 0
        return zeros(observations["clock"])

    with VecEnv(factories(Frames, 2)) as envs:
        sampler = WorkerSampler(envs, policy)
        kept = [sampler.steps(3 + number % 2).observations["screen"][-1] for number in range(8)]
        assert [int(screens.min()) for screens in kept] == [2, 6, 9, 13, 16, 20, 23, 27]
        del kept[1:]
        size = os.fstat(envs._pool.transport.memory_fd).st_size
        for _ in range(20):
            sampler.steps(3)
        assert os.fstat(envs._pool.transport.memory_fd).st_size == size
    assert (kept[0] == 2).all() and kept[0].flags.writeable


class Gambler(Counter):
    def step(self, action):
        self.pay = np.random.normal() + random.gauss()
        return super().step(action)


@pytest.mark.parametrize("bits", [None, np.random.PCG64])
def test_the_policys_draws_repeat_and_leave_the_envs_own_alone(bits):
    def make():
        if bits:
            np.random.set_bit_generator(bits())
        return Gambler()

    def two_rollouts(policy, seed, kind=WorkerSampler):
        envs.reset(seed=0)
        sampler = kind(envs, policy, seed=seed)
        sampler.resume(envs.observations)
        if kind is WorkerSampler:
            sampler.set_weights(0.0)
        return [sampler.steps(5) for _ in range(2)]

    with VecEnv([make] * 2, num_workers=2) as envs:
        first, again, other = (two_rollouts(Drawing(), seed) for seed in (1, 1, 2))
        plain = two_rollouts(zeros, 1, Sampler)
    assert_same([r.extras for r in first], [r.extras for r in again])
    assert len(np.unique([r.extras["draws"] for r in first + other])) == 40
    assert_same([r.rewards for r in first], [r.rewards for r in plain])


def test_in_this_process_the_callers_generators_are_left_alone():
    before = np.random.get_state(legacy=False), random.getstate()
    with VecEnv([Counter], num_workers=0) as envs:
        WorkerSampler(envs, Drawing()).steps(3)
    assert_same((np.random.get_state(legacy=False), random.getstate()), before)


class DrawingWithState(Drawing, Counting):
    def __call__(self, observations, state):
        return Drawing.__call__(self, observations), Counting.__call__(self, observations, state)[1]


def train(sampler, versions):
    results = []
    for version in versions:
        sampler.set_weights(version / 10)
        rollout = sampler.steps(25)
        results.append((contents(rollout), rollout.version))
    return results


@combinations(mode=[*AutoresetMode], shared_memory=[True, False])
def test_a_kill_in_the_middle_changes_no_bit(mode, shared_memory, tmp_path):
    def run(made, restarts):
        with VecEnv(made, num_workers=2, max_restarts=1, **options) as envs:
            results = train(WorkerSampler(envs, DrawingWithState(), seed=0), range(4))
            assert envs.restart_count == restarts
            return results, episodes(envs)

    options = {"autoreset_mode": mode, "shared_memory": shared_memory}
    faulty = with_fault(short_cartpole, 4, 3, "kill", at=60, marker=tmp_path / "marker")
    assert_same(run(faulty, 1), run([short_cartpole] * 4, 0))


@pytest.mark.parametrize("how", ["kill", "raise"])
def test_two_faults_at_different_steps_are_no_recurrence(how, tmp_path):
    def twice():
        once = Faulty(short_cartpole(), how, at=5, marker=tmp_path / "first")
        return Faulty(once, how, at=15, marker=tmp_path / "second")

    with VecEnv([twice], max_restarts=9) as envs:
        played = WorkerSampler(envs, lean, seed=0).steps(30)
        assert envs.restart_count == 2
    assert_same(contents(played), contents(Sampler(sync([short_cartpole]), lean, seed=0).steps(30)))


@every_mode
def test_a_crash_that_recurs_truncates_its_episode_alone(mode):
    class Cursed(Counter):
        def step(self, action):
            if self.state.tolist() == [2, 1]:
                misbehave("kill")
            return super().step(action)

    rollouts = []
    for kind in (Cursed, Counter):
        with VecEnv([kind, Counter], autoreset_mode=mode, max_restarts=9) as envs:
            rollouts.append(WorkerSampler(envs, zeros).steps(12))
            assert envs.restart_count == 2 * (kind is Cursed)
    played, unharmed = rollouts
    assert played.next_observations[played.truncated].tolist() == [[2, 1]]
    assert_same(played.observations[:4], unharmed.observations[:4])
    assert_same(played.observations[:, 1], unharmed.observations[:, 1])


def test_a_reset_cancels_a_long_rollout_and_keeps_its_workers():
    def policy(observations):
        time.sleep(0.01)
        return zeros(observations)

    with VecEnv([Counter]) as envs:
        sampler, pids = WorkerSampler(envs, policy), envs.worker_pids
        sampler.steps(1)
        sampler.steps_async(100_000)  # Longer than this test's deadline.
        with pytest.warns(UserWarning, match="pending rollout"):
            envs.reset()
        with pytest.raises(TimeoutError, match="alarm"), signalled(alarm, after=0.1):
            sampler.steps(100_000)
        assert sampler.steps(5).observations[:, 0, 1].tolist() == [0, 1, 2, 3, 0]
        assert envs.worker_pids == pids


@pytest.mark.parametrize("workers", [0, 1])
def test_after_a_cancelled_rollout_the_envs_save_and_heal(workers, caplog):
    def policy(observations):
        time.sleep(0.01)
        return zeros(observations)

    with VecEnv([Counter] * 2, num_workers=workers, context="fork", max_restarts=1) as envs:
        sampler = WorkerSampler(envs, policy)
        sampler.steps_async(100_000)
        time.sleep(0.1)
        with pytest.warns(UserWarning, match="pending rollout"):
            envs.reset(options={"reset_mask": np.array([True, False])})
        envs.save_state("state", verify=True)
        for pid in envs.worker_pids:
            os.kill(pid, signal.SIGKILL)
        assert sampler.steps(4).observations[:, 0, 1].tolist() == [0, 1, 2, 3]
    assert caplog.text.count("The result is exact") == workers


@every_mode
def test_a_checkpoint_resumes_the_run_exactly(mode):
    made, options = [short_cartpole] * 3, {"autoreset_mode": mode, "journal": True}
    with VecEnv(made, **options) as envs:
        sampler = WorkerSampler(envs, DrawingWithState())
        train(sampler, range(3))
        envs.save_state("state")
        saved = json.dumps(sampler.state_dict())
        expected = train(sampler, range(3, 6))
        sampler.resume(envs.load_state("state")[0], json.loads(saved))
        assert_same(train(sampler, range(3, 6)), expected)
    with VecEnv(made, **options) as envs:
        sampler = WorkerSampler(envs, DrawingWithState())
        sampler.resume(envs.load_state("state")[0], json.loads(saved))
        assert_same(train(sampler, range(3, 6)), expected)


def test_between_rollouts_the_envs_take_any_call():
    with VecEnv(factories(Counter, 2), num_workers=2, log_dir="logs") as envs:
        sampler = WorkerSampler(envs, zeros)
        sampler.steps(2)
        envs.set_attr("pay", 5)
        envs.step([0, 0])
        rollout = sampler.steps(2)
        assert rollout.valid[:, 0].tolist() == [False, True] and rollout.rewards[1, 0] == 5
        assert evaluate(envs, zeros, 2).mean == 15
        assert sampler.steps(1).episode_starts.all()
        profile = envs.profile()
        assert envs.log().returns.tolist() == [7, 7, 15, 15]
    with open("logs/1.monitor.csv") as log:
        assert [row.split(",")[0] for row in log][2:] == ["7.0", "15.0"]
    assert profile.workers[0].policy > 0 and "policy" in str(profile)
    assert 0 < sampler.times.policy + sampler.times.env < sampler.times.total


def test_calls_out_of_turn(recwarn):
    with VecEnv(factories(Sleeper, 2)) as envs:
        sampler = WorkerSampler(envs, lambda observations: zeros(observations) + 100)
        with pytest.raises(NoAsyncCallError, match="steps_async"):
            sampler.steps_wait()
        sampler.steps_async(2)
        for call in (lambda: sampler.steps(1), sampler.state_dict, lambda: envs.step([0, 0])):
            with pytest.raises(
                AlreadyPendingCallError, match=r"rollout is pending\. Call steps_wait"
            ):
                call()
        with pytest.raises(NoAsyncCallError, match="another sampler"):
            WorkerSampler(envs, zeros).steps_wait()
        with pytest.raises(multiprocessing.TimeoutError):
            sampler.steps_wait(timeout=0.01)
        assert sampler.steps_wait().observations[:, 0, 1].tolist() == [0, 1]
        sampler.steps_async(1)
    assert not recwarn


def test_closing_stops_a_long_rollout_and_closes_the_envs(tmp_path):
    def policy(observations):
        time.sleep(0.01)
        return zeros(observations)

    with VecEnv(factories(Closer, 2, note=tmp_path / "note")) as envs:
        WorkerSampler(envs, policy).steps_async(100_000)
    assert (tmp_path / "note").read_text() == "closed closed "


def failing(how):
    def policy(observations):
        if len(observations) == 1 and observations[0, 1] == 1:  # The second worker, at step 1.
            return how(observations)
        return zeros(observations)

    return policy


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        (lambda seen: {}["layer"], KeyError, "layer"),
        (lambda seen: np.array([np.nan]), ValueError, r"NaN or infinite actions for envs \[2\]"),
        (lambda seen: np.zeros(2, int), ValueError, "one row for each observation"),
        (lambda seen: np.array([0.5]), ValueError, "takes whole numbers"),
    ],
)
def test_a_policys_error_names_the_worker_and_harms_no_env(how, error, message):
    with VecEnv(factories(Counter, 3), num_workers=2, max_restarts=1) as envs:
        with pytest.raises(error, match=rf"(?s){message}.*env 2, at step 1.*worker 1"):
            WorkerSampler(envs, failing(how)).steps(6)
        assert (envs.restart_count, envs.log().episodes) == (0, 2)
        kill(envs, 1)
        assert envs.step([0] * 3)[0][2].tolist() == [1, 2]


def test_policies_and_weights_that_cannot_be_loaded():
    class Picky(Drawing):
        def set_weights(self, bias):
            self.bias = float(bias)

    class Homesick(Drawing):
        def __reduce__(self):
            return __import__, ("only_at_home",)

    lock = threading.Lock()
    with VecEnv([Counter]) as envs:
        with pytest.raises(TypeError, match=r"policy cannot be pickled.*lock"):
            WorkerSampler(envs, lambda observations: lock)
        with pytest.raises(TypeError, match="cannot take weights"):
            WorkerSampler(envs, zeros).set_weights({})
        with pytest.raises(ModuleNotFoundError, match=r"(?s)loaded the policy.*worker 0"):
            WorkerSampler(envs, Homesick()).steps(1)
        sampler = WorkerSampler(envs, Picky())
        sampler.set_weights("heavy")
        with pytest.raises(ValueError, match="loaded the policy or its weights"):
            sampler.steps(1)
        sampler.set_weights(100)
        assert sampler.steps(2).actions.all()


@pytest.mark.parametrize(
    ("how", "error"), [("segfault", vecenv.WorkerCrash), ("hang", vecenv.WorkerTimeout)]
)
def test_a_policy_that_crashes_or_hangs(how, error):
    with VecEnv([Counter], worker_timeout=0.5, max_restarts=5, context="fork") as envs:
        with pytest.raises(error, match="while the policy was running"):
            WorkerSampler(envs, failing(lambda seen: misbehave(how))).steps(6)
        assert envs.restart_count == 1
        assert len(WorkerSampler(envs, zeros).steps(6)) == 6


def test_the_timeout_is_for_a_step_and_not_for_a_rollout_or_the_policys_imports():
    class Slow:
        def __setstate__(self, state):
            time.sleep(0.7)

        def __getstate__(self):
            return True

        def __call__(self, observations):
            return zeros(observations) + 50

    with VecEnv(factories(Sleeper, 1, length=99), worker_timeout=0.5) as envs:
        assert len(WorkerSampler(envs, Slow()).steps(14)) == 14


def test_an_envs_error_is_its_own_and_the_sampler_starts_again():
    with VecEnv([lambda: Faulty(Counter(9), "raise", at=3)]) as envs:
        sampler = WorkerSampler(envs, zeros)
        with pytest.raises(KeyError, match="Raised in env 0"):
            sampler.steps(5)
        assert sampler.steps(5).episode_starts[0].all()


def test_other_vector_envs_are_refused_by_name():
    with VecEnv([short_cartpole], num_workers=0) as envs:
        wrapped = gymnasium.wrappers.vector.NormalizeReward(envs)
        with pytest.raises(TypeError, match="vector wrapper NormalizeReward"):
            WorkerSampler(wrapped, lean)
    with pytest.raises(TypeError, match="SyncVectorEnv has none"):
        WorkerSampler(sync([short_cartpole]), lean)
