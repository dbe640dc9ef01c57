"""The journal follows the envs through any calls, though workers do not report each autoreset."""

import numpy as np
from gymnasium import spaces

import vecenv
from tests.envs import Random, factories
from tests.matrix import combinations
from tests.support import assert_same
from vecenv._recovery import journal
from vecenv._recovery.worker import envs as restore_points

COUNT = 5


def wander(envs, rng, calls, manual):
    """Steps of all envs and of some, in changing dtypes. Every batch is then overwritten."""
    results = []
    for _ in range(calls):
        actions = rng.random((COUNT, 2)).astype(rng.choice(["f", "d"], p=[0.9, 0.1]))
        ids = np.arange(COUNT)
        if rng.random() < 0.5:
            result = envs.step(actions)
        else:
            ids = np.flatnonzero(rng.random(COUNT) < 0.5) if rng.random() < 0.8 else ids[:1]
            if not len(ids):
                continue
            envs.send(actions[ids], ids)
            *result, ids = envs.recv()
        results.append([part[np.argsort(ids)] for part in result[:4]])
        over = np.isin(np.arange(COUNT), ids[result[2] | result[3]])
        result[0][:] = actions[:] = -1
        if over.any() and (manual or rng.random() < 0.1):
            envs.reset(options={"reset_mask": over})
    return results


@combinations(mode=["NextStep", "SameStep", "Disabled"], work_per_point=[0, 1e9])
def test_a_checkpoint_after_any_calls_goes_on_the_same(mode, work_per_point, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_MOST_STEPS", 7)
    monkeypatch.setattr(restore_points, "_WORK_PER_POINT", work_per_point)
    box = spaces.Box(0, 1, (2,))
    made = factories(Random, COUNT, observation_space=box, action_space=box)
    options = {"autoreset_mode": mode, "journal": True, "context": "fork", "num_workers": 2}
    with vecenv.VecEnv(made, **options) as saved, vecenv.VecEnv(made, **options) as loaded:
        saved.reset(seed=0)
        for seed in range(4):
            saved.save_state(tmp_path / "state")
            loaded.load_state(tmp_path / "state")
            ours, theirs = (
                wander(envs, np.random.default_rng(seed), 40, mode == "Disabled")
                for envs in (loaded, saved)
            )
            assert_same(ours, theirs)
        assert saved.log().episodes > 4 * COUNT
