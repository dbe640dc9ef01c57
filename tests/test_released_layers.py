"""Released checkpoints hold digests of vecenv's own wrappers, which have changed since."""

import gymnasium
import pytest
from mpe2.simple_spread import simple_spread

import vecenv
from tests.support import ROOT

IN_PROCESS = {"journal": True, "num_workers": 0}
MADE_AS_SAVED = {
    "engine/pooled-skip": lambda: vecenv.make(
        "Pendulum-v1",
        2,
        frame_skip=3,
        max_pool=True,
        wrappers=[gymnasium.wrappers.NormalizeObservation],
        **IN_PROCESS,
    ),
    "doom/vizdoom-id": lambda: vecenv.make("VizdoomBasic-v1", 1, frame_skip=2, **IN_PROCESS),
    "multiagent/pooled-skip": lambda: vecenv.multiagent.make(
        simple_spread.parallel_env, 2, frame_skip=2, max_pool=True, **IN_PROCESS
    ),
}


@pytest.mark.parametrize("name", MADE_AS_SAVED)
def test_it_goes_on_in_mid_episode_without_a_warning(name, caplog):
    with MADE_AS_SAVED[name]() as envs:
        envs.load_state(ROOT / f"tests/{name}-format-3.checkpoint")
        assert {snapshot.episode_length for snapshot in envs.snapshot()} == {5}
    assert not caplog.text
