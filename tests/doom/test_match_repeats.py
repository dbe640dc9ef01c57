"""A match repeats from its seed and actions, so it heals and resumes."""

import contextlib
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from pettingzoo.utils import BaseParallelWrapper

from tests.doom.match_support import checksums, needs_namespaces, play_batches, random_match
from tests.doom.support import engines
from tests.interruptions import (
    assert_resumes,
)
from tests.matrix import cases
from tests.support import assert_same
from vecenv.doom import DoomMatch
from vecenv.multiagent import MultiAgentVecEnv

pytestmark = [needs_namespaces, pytest.mark.usefixtures("preloaded_workers")]

duel = partial(DoomMatch, "multi_duel", episode_timeout=120)


@contextlib.contextmanager
def busy_processes(count):
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def started(factory, num_envs=1, **keywords):
    envs = MultiAgentVecEnv([factory] * num_envs, **{"frame_skip": 4, **keywords})
    envs.reset(seed=0)
    return envs


@cases(
    "scenario,players,bots,runs,neighbours",
    [("cig", 3, 2, 2, 0)],
    [
        *[("multi_duel", 2, 0, 10, 0), ("cig", 2, 0, 10, 4), ("cig", 4, 3, 10, 0)],
        *[("cig", 4, 3, 4, 4), ("cig", 8, 2, 5, 0), ("freedoom2", 2, 1, 2, 0)],
    ],
)
def test_a_match_repeats(scenario, players, bots, runs, neighbours):
    with contextlib.closing(DoomMatch(scenario, players, bots=bots, frame_skip=4)) as env:
        expected = checksums(random_match(env, seed=1, steps=100))
        with busy_processes(neighbours):
            for _ in range(runs - 1):
                assert checksums(random_match(env, seed=1, steps=100)) == expected
        assert checksums(random_match(env, seed=2, steps=5)) != expected[:6]


@cases("victim", ["engine"], ["other engine", "worker"])
def test_a_match_heals_at_the_very_step(victim):
    with started(duel, max_restarts=1) as envs:
        expected = play_batches(envs, 50)
        envs.reset(seed=0)
        results = play_batches(envs, 40)
        pid = envs.worker_pids[0]
        if victim != "worker":
            pid = engines(pid)[victim == "engine"].pid
        os.kill(pid, signal.SIGKILL)
        assert_same(results + play_batches(envs, 10, first=40), expected)
        assert envs.restart_count == 1
        assert envs.log().extras.keys() >= {"frags_player_0", "kills_player_1", "deaths_player_1"}


@cases("num_envs", [1], [2])
def test_a_checkpoint_goes_on_exactly_with_any_number_of_workers(num_envs):
    def before(envs):
        envs.set_attr("shaping", {"POSITION_X": 1})
        play_batches(envs, 40)

    assert_resumes(
        partial(started, duel, num_envs, num_workers=1),
        before,
        lambda envs: play_batches(envs, 15 * num_envs, first=40),
        make_resumed=partial(
            MultiAgentVecEnv, [duel] * num_envs, frame_skip=4, num_workers=num_envs
        ),
    )


def test_a_released_checkpoint_with_early_frags_loads():
    """Version 0.1.0 saved it after one idle step, with a FRAGCOUNT of 2, 1 and 2."""
    options = {"size": (8, 8), "buffers": ["gamevariables"], "variables": ["FRAGCOUNT"]}
    factory = partial(DoomMatch, "multi_duel", 3, **options)
    with MultiAgentVecEnv([factory], journal=True, num_workers=0) as envs:
        envs.load_state(Path(__file__).with_name("early-frags-format-3.checkpoint"))
        [(observations, *_)] = play_batches(envs, 1)
    assert [own["gamevariables"].item() for own in observations.values()] == [0, 0, 0]


@pytest.mark.matrix
def test_the_number_of_workers_changes_nothing():
    with started(duel, 2, num_workers=1) as one, started(duel, 2, num_workers=2) as two:
        assert_same(play_batches(two, 70), play_batches(one, 70))


class CountingDraws(DoomMatch):
    def draws(self):
        return self._players["player_0"].state.number


def test_the_vector_envs_skip_is_the_matchs_own():
    options = {"frame_stack": 2, "buffers": ["notifications"], "episode_timeout": 42}
    counted = partial(CountingDraws, "cig", actions="single", **options)
    results, draws = [], []
    for factory, frame_skip in [
        (lambda: counted(frame_skip=4), 1),
        (counted, 4),
        (lambda: BaseParallelWrapper(counted()), 4),
    ]:
        with started(factory, frame_skip=frame_skip, num_workers=0) as envs:
            results.append(play_batches(envs, 11))
            draws.append(envs.call("draws")[0])
    assert results[0][-1][3]["player_0"].all()
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])
    assert draws[0] == draws[1] == draws[2] - (42 - 11)


@pytest.mark.matrix
def test_max_pool_stacks_pooled_frames_and_leaves_audio_alone():
    factory = partial(DoomMatch, "cig", actions="single", frame_stack=2, buffers=["audio"])
    with (
        started(factory, num_workers=0) as plain,
        started(factory, num_workers=0, max_pool=True) as pooled,
    ):
        last, most = (
            [step[0]["player_1"] for step in play_batches(e, 20)] for e in (plain, pooled)
        )
    assert most[0]["audio"].shape == (1, 4 * 1260, 2) and any(step["audio"].any() for step in most)
    assert_same([step["audio"] for step in most], [step["audio"] for step in last])
    newest, unpooled = (np.array([step["screen"][0, 1] for step in s]) for s in (most, last))
    assert (newest >= unpooled).all() and (newest > unpooled).any()
    assert_same(np.array([step["screen"][0, 0] for step in most[1:]]), newest[:-1])
