"""Random mixtures of steps, snapshots, restores, kills and checkpoints, and their plain replay."""

import pickle
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from tests.interruptions import kill
from tests.support import assert_same
from vecenv._core.trees import Tree, copy_columns, take

NUM_ENVS, SEED = 3, 11


class Branch(NamedTuple):
    """All that an env has played, since the seeded reset of the env `origin`."""

    origin: int
    steps: tuple[tuple[Any, Any], ...] = ()


def row_of(envs, results, env_id):
    observations, *others = results
    columns = Tree(envs.single_observation_space).columns(observations)
    return copy_columns(take(columns, [env_id])), [each[env_id].tolist() for each in others]


def step(envs, actions):
    """Where autoreset is disabled, the reset follows, and its observation counts too."""
    empty = create_empty_array(envs.single_action_space, len(actions))
    results = envs.step(concatenate(envs.single_action_space, actions, empty))[:4]
    rows = [[row_of(envs, results, env_id)] for env_id in range(len(actions))]
    ended = results[2] | results[3]
    if envs.autoreset_mode.value == "Disabled" and ended.any():
        observations = envs.reset(options={"reset_mask": ended.copy()})[0]
        for env_id in np.flatnonzero(ended):
            rows[env_id].append(row_of(envs, [observations], env_id))
    return rows


def check_branches(make, seed, tmp_path, moves=14, longest=6, task=None, choose=None):
    """`make(num_envs, **keywords)` gives Gymnasium vector envs. Return the ways of restoring."""
    rng, envs = np.random.default_rng(seed), make(NUM_ENVS, num_workers=2, max_restarts=9)
    envs.single_action_space.seed(seed)
    space = envs.single_action_space
    choose = choose or (lambda observations, env_id: space.sample())
    branches, kept, left = [Branch(env_id) for env_id in range(NUM_ENVS)], [], []
    faults = dict(
        zip(rng.permutation(range(3, moves)), ["kill", "kill", "checkpoint"], strict=False)
    )
    try:
        envs.reset_task(task, seed=SEED)
        for move in range(moves):
            for _ in range(rng.integers(longest + 1)):
                actions = [choose(envs.observations, env_id) for env_id in range(NUM_ENVS)]
                for env_id, played in enumerate(zip(actions, step(envs, actions), strict=True)):
                    origin, steps = branches[env_id]
                    branches[env_id] = Branch(origin, (*steps, played))
            env_ids = rng.permutation(NUM_ENVS)[: rng.integers(1, NUM_ENVS + 1)].tolist()
            if move % 3 == 0:
                snapshots = pickle.loads(pickle.dumps(envs.snapshot(env_ids)))
                kept += zip(snapshots, [branches[env_id] for env_id in env_ids], strict=True)
            else:
                chosen = [kept[number] for number in rng.integers(len(kept), size=len(env_ids))]
                before = envs.observations
                after = envs.restore([snapshot for snapshot, _ in chosen], env_ids)[0]
                for env_id in set(range(NUM_ENVS)) - set(env_ids):
                    assert_same(row_of(envs, [after], env_id), row_of(envs, [before], env_id))
                for env_id, (_, branch) in zip(env_ids, chosen, strict=True):
                    left.append(branches[env_id])
                    branches[env_id] = branch
                    if branch.steps:
                        assert_same(row_of(envs, [after], env_id)[0], branch.steps[-1][1][-1][0])
            if faults.get(move) == "kill":
                kill(envs, move % envs.num_workers)
            elif faults.get(move):
                envs.save_state(tmp_path / "envs")
                envs.close()
                envs = make(NUM_ENVS, num_workers=1, max_restarts=9)
                envs.load_state(tmp_path / "envs")
    finally:
        envs.close()
    everything = left + branches
    for number, (origin, steps) in enumerate(everything):
        last = len(steps) - 1
        if steps and not any(
            o.steps[last:][:1] and o.steps[last] is steps[last] for o in everything[number + 1 :]
        ):
            with make(1, num_workers=0, env_index_offset=origin) as plain:
                plain.reset_task(task, seed=SEED)
                for t, (action, result) in enumerate(steps):
                    assert_same(result, step(plain, [action])[0], f"step {t} of branch {number}")
    return {way for way in ("copied", "replayed") for snapshot, _ in kept if way in repr(snapshot)}
