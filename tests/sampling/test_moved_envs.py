"""Samplers after the user has reset, stepped or loaded the envs between two rollouts."""

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import TransformObservation

from tests.envs import Frames
from tests.sampling.support import Counting, Recalling, contents, counters, inline, zeros
from tests.support import assert_same
from vecenv import VecEnv
from vecenv.sampling import Sampler, WorkerSampler

pytestmark = pytest.mark.usefixtures("preloaded_workers")

# Each with the (episode, step) that it leaves in envs of 3 and 9 steps, and the envs that it moves.
MOVES = [
    (lambda envs: envs.reset(), [[2, 0], [2, 0]], [0, 1]),
    (lambda envs: envs.reset_task({}), [[2, 0], [2, 0]], [0, 1]),
    (lambda envs: envs.reset(options={"reset_mask": np.arange(2) == 1}), [[1, 2], [2, 0]], [1]),
    (lambda envs: envs.step([0, 0]), [[1, 3], [1, 3]], [0, 1]),
    (lambda envs: (envs.send([0], [0]), envs.recv()), [[1, 3], [1, 2]], [0]),
    (lambda envs: envs.load_state("after one step"), [[1, 1], [1, 1]], [0, 1]),
]


@pytest.mark.parametrize(("move", "seen", "moved"), MOVES)
@pytest.mark.parametrize(("policy", "memory"), [(Counting(), "steps"), (Recalling(2), "seen")])
def test_both_samplers_go_on_from_where_the_user_left_the_envs(move, seen, moved, policy, memory):
    def rollout_after_the_move(kind, mode):
        with inline(counters(3, 9), mode, journal=True) as envs:
            sampler = kind(envs, policy, seed=0)
            sampler.steps(1)
            envs.save_state("after one step")
            sampler.steps(1)
            move(envs)
            return sampler.steps(3)

    for mode in (AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP):
        rollout = rollout_after_the_move(Sampler, mode)
        assert_same(contents(rollout), contents(rollout_after_the_move(WorkerSampler, mode)))
    assert rollout.observations[0].tolist() == seen
    assert rollout.episode_starts[0].tolist() == [step == 0 for _, step in seen]
    assert rollout.valid[0].tolist() == [seen[0][1] < 3, True]
    assert rollout.extras[memory][0].tolist() == [0 if i in moved else 2 for i in range(2)]


def test_the_user_may_edit_the_batch_that_the_workers_lent():
    with VecEnv([Frames] * 4, num_workers=2) as envs:
        sampler = Sampler(envs, lambda seen: zeros(seen["clock"]))
        sampler.steps(2)
        envs.step([0] * 4)[0]["screen"][:] = 99
        assert (sampler.steps(1).observations["screen"] == 3).all()


def test_under_a_wrapper_the_sampler_asks_for_the_observations():
    with inline(counters(3, 9)) as envs:
        wrapped = TransformObservation(envs, lambda seen: 10 * seen)
        sampler = Sampler(wrapped, zeros)
        sampler.steps(1)
        wrapped.step([0, 0])
        with pytest.raises(RuntimeError, match=r"TransformObservation.*sampler\.resume"):
            sampler.steps(1)
        sampler.resume(wrapped.step([0, 0])[0])
        rollout = sampler.steps(1)
    assert rollout.observations[0].tolist() == [[10, 30], [10, 30]]
    assert rollout.valid[0].tolist() == [False, True]
