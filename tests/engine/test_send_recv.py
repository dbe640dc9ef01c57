import multiprocessing

import numpy as np
import pytest
from gymnasium import error, spaces
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList

import vecenv
from tests.envs import Counter, Random, Scripted, Sleeper, factories, with_fault
from tests.interruptions import kill
from tests.matrix import combinations
from tests.support import assert_same

pytestmark = pytest.mark.usefixtures("preloaded_workers")

SPACE = spaces.Dict(text=spaces.Text(4), box=spaces.Box(0, 1, (2,)))


def infos_by_row(infos, rows):
    converter = object.__new__(DictInfoToList)
    converter.env = SyncVectorEnv([Counter] * rows)
    return converter._convert_info_to_list(infos)


@combinations(
    mode=["NextStep", "SameStep"],
    options=[{"num_workers": 0}, {"shared_memory": False}, {"num_workers": 3, "max_restarts": 9}],
)
def test_each_env_keeps_its_own_trajectory(mode, options):
    made = factories(Random, 7, observation_space=SPACE)
    seen = [[] for _ in made]

    def row_of(result, row):
        observations, rewards, terminated, truncated, infos = result[:5]
        info = infos_by_row(infos, len(rewards))[row]
        observation = observations["text"][row], observations["box"][row]
        return observation, rewards[row], terminated[row], truncated[row], info

    with vecenv.VecEnv(made, autoreset_mode=mode, frame_skip=2, **options) as envs:
        envs.reset(seed=0)
        envs.send(np.zeros(7, int))
        for turn in range(80):
            if "max_restarts" in options and turn % 20 == 10:
                kill(envs, turn % 3)
            result = envs.recv(3)
            env_ids = result[-1]
            assert len(set(env_ids)) == 3
            for row, env_id in enumerate(env_ids):
                seen[env_id].append(row_of(result, row))
            envs.send([len(seen[env_id]) % 3 for env_id in env_ids], env_ids)
        last = envs.recv()
        assert sorted(last[-1]) == list(range(7))
        ends = sum(row[2] or row[3] for rows in seen for row in rows) + (last[2] | last[3]).sum()
        assert envs.log().episodes == ends

    with vecenv.VecEnv(made, autoreset_mode=mode, frame_skip=2, num_workers=0) as envs:
        envs.reset(seed=0)
        results = [envs.step([step % 3] * 7) for step in range(max(map(len, seen)))]
    for env_id, rows in enumerate(seen):
        assert_same(rows, [row_of(result, env_id) for result in results[: len(rows)]])


def test_steady_infos_follow_their_rows():
    made = [lambda i=i: Scripted(info={"id": i, "half": np.float32(i / 2)}) for i in range(5)]
    with vecenv.VecEnv(made, num_workers=2) as envs:
        envs.reset()
        for _ in range(3):  # From the second time on, envs share a reply.
            envs.send([0] * 5, [4, 1, 3, 0, 2])
            for count in (2, 3):
                *_, infos, env_ids = envs.recv(count)
                present, halves = np.ones(count, bool), (env_ids / 2).astype(np.float32)
                assert_same(
                    infos, {"id": env_ids, "half": halves, "_id": present, "_half": present}
                )


@pytest.mark.parametrize("workers", [1, 2])
def test_first_ready_first(workers):
    with vecenv.VecEnv([Sleeper] * 2, num_workers=workers) as envs:
        envs.reset()
        envs.send([0, 900], [1, 0])
        assert envs.recv(1, timeout=0.7)[-1].tolist() == [1]
        with pytest.raises(multiprocessing.TimeoutError):
            envs.recv(timeout=0.01)
        assert envs.recv()[-1].tolist() == [0]


def test_nobody_starves():
    with vecenv.VecEnv([Sleeper] * 8, num_workers=2) as envs:
        envs.reset()
        envs.send([1] * 8)
        counts = np.zeros(8)
        for _ in range(200):
            env_ids = envs.recv(1)[-1]
            counts[env_ids] += 1
            envs.send([1], env_ids)
    assert counts.min() >= 5


def test_mistakes_are_errors_and_change_nothing():
    with vecenv.VecEnv([Counter] * 3) as envs:
        envs.reset()
        with pytest.raises(error.NoAsyncCallError):
            envs.recv()
        envs.send([0], [1])
        for call, kind, message in [
            (lambda: envs.send([0, 0], [0, 1]), error.AlreadyPendingCallError, "env 1, still in"),
            (lambda: envs.send([0, 0], [2, 2]), ValueError, "twice"),
            (lambda: envs.send([0], [0, 2]), ValueError, "2 actions"),
            (lambda: envs.recv(2), ValueError, "2 rows, but only 1"),
            (lambda: envs.recv(0), ValueError, "batch_size"),
            (lambda: envs.step([0] * 3), error.AlreadyPendingCallError, "recv"),
        ]:
            with pytest.raises(kind, match=message):
                call()
        assert envs.get_attr("steps_taken") == (0, 1, 0)
        envs.reset(options={"reset_mask": np.array([True, False, False])})
        observations, *_, env_ids = envs.recv()
        assert (observations.tolist(), env_ids.tolist()) == ([[1, 1]], [1])
        envs.send([0] * 3)
        with pytest.warns(UserWarning, match="pending send"):
            envs.reset()
        assert envs.step([0] * 3)[0].tolist() == [[3, 1], [2, 1], [2, 1]]


def test_a_hang_is_reported():
    with vecenv.VecEnv(with_fault(Counter, 2, 1, "hang"), worker_timeout=0.5) as envs:
        envs.reset()
        envs.send([0, 0])
        with pytest.raises(vecenv.WorkerTimeout, match="env 1"):
            envs.recv()
        with pytest.raises(vecenv.VecEnvError, match="reset"):
            envs.recv()
