"""Games with bots, and matches, start their next engines early. No result may be able to tell."""

import numpy as np
import pytest

import vecenv
from tests.doom.match_support import needs_namespaces, play_batches, write_arena
from tests.doom.support import engines, play
from tests.matrix import cases
from tests.support import assert_same, eventually
from vecenv.doom import DoomEnv, DoomMatch
from vecenv.multiagent import MultiAgentVecEnv
from vecenv.sampling import WorkerSampler

pytestmark = pytest.mark.usefixtures("preloaded_workers")
STEPS = 5
"""Of an episode."""


class NoSpare:
    def _expect_reset(self, seed):
        """Leaves all the work to `reset`."""


class PlainEnv(NoSpare, DoomEnv):
    pass


class PlainMatch(NoSpare, DoomMatch):
    pass


@pytest.fixture
def arena(tmp_path):
    return write_arena(tmp_path / "short.cfg", f"episode_timeout = {4 * STEPS}")


def bot_game(kind, arena, **keywords):
    options = {"scenario": arena, "bots": 1}
    return vecenv.make(
        kind, 1, env_kwargs=options, frame_skip=4, autoreset_mode="SameStep", **keywords
    )


def engines_of(envs):
    return set(engines(envs.worker_pids[0]))


def episode(envs, play, spares, kill=False):
    """The reset at its end starts no engine, as `spares` have started since its first step."""
    earlier, results = engines_of(envs), play(envs, STEPS - 1)
    assert eventually(lambda: len(engines_of(envs) - earlier) == spares)
    ahead = engines_of(envs) - earlier
    for engine in ahead if kill else ():
        engine.kill()
    results += play(envs, 1)
    assert (engines_of(envs) - earlier == ahead) == (spares and not kill)
    return results


@cases("seeding", ["gymnasium"], ["episode"])
def test_a_bot_game_plays_the_same_whatever_becomes_of_its_spare(arena, seeding):
    results = []
    for kind, spares in ((DoomEnv, 1), (PlainEnv, 0)):
        with bot_game(kind, arena, seeding=seeding) as envs:
            played = play(envs, STEPS, seed=0) + episode(envs, play, spares)
            played += episode(envs, play, spares, kill=True)
            envs.set_attr("skill", 1)
            results.append(played + play(envs, STEPS + 2) + play(envs, 2, seed=7))
    assert_same(*results)


def test_a_rollout_in_the_workers_has_a_spare_too(arena):
    frames = []
    for kind, count in ((DoomEnv, 2), (PlainEnv, 1)):
        with bot_game(kind, arena) as envs:
            sampler = WorkerSampler(envs, lambda screens: np.ones(len(screens), int), seed=0)
            frames.append(sampler.steps(2 * STEPS + 2).observations.copy())
            assert eventually(lambda: len(engines_of(envs)) == count)  # noqa: B023
    assert_same(*frames)


@needs_namespaces
def test_a_match_takes_over_its_spare_engines_and_plays_the_same(arena):
    results = []
    for kind, spares in ((DoomMatch, 2), (PlainMatch, 0)):
        factories = [lambda kind=kind: kind(arena, frame_skip=4)]
        with MultiAgentVecEnv(factories, autoreset_mode="SameStep") as envs:
            envs.reset(seed=0)
            played = play_batches(envs, STEPS) + episode(envs, play_batches, spares)
            results.append(played + play_batches(envs, 2))
    assert_same(*results)
