"""Checkpoints whose last observation holds another mask than the envs give today."""

from pathlib import Path

import vecenv
from tests.masks.envs import AsTeam, Blinking

HERE = Path(__file__).parent


def test_a_checkpoint_with_a_pooled_mask_still_loads():
    """It was saved after reset(seed=0) and two steps, and its masks are [1, 1]."""
    options = {"frame_skip": 2, "max_pool": True, "journal": True, "num_workers": 0}
    with vecenv.make(Blinking, 1, **options) as envs:
        observations, _ = envs.load_state(HERE / "pooled-mask-format-3.checkpoint")
        assert observations["screen"].tolist() == [[97]]
        observations = envs.step([0])[0]
        assert observations["screen"].tolist() == [[95]]
        assert observations["action_mask"][0].tolist() == [[1, 0]]


def test_a_checkpoint_whose_blank_mask_allows_nothing_still_loads():
    """It was saved after reset(seed=0) and one step, and the absent agent's mask is ([0, 0],)."""
    with vecenv.multiagent.make(AsTeam, 1, journal=True, num_workers=0) as envs:
        observations, _ = envs.load_state(HERE / "blank-mask-format-3.checkpoint")
        assert observations["player"]["screen"].tolist() == [[99]]
        observations = envs.step({"player": [0], "absent": [0]})[0]
        assert observations["player"]["screen"].tolist() == [[98]]
        assert observations["absent"]["action_mask"][0].tolist() == [[1, 1]]
