"""Which episodes count as recent, for the trainer's means and for `vecenv plot`."""

import math

import numpy as np

_SHARE_OF_THE_RUN = 0.2
_FEWEST_EPISODES = 4


def recent_count(lengths: np.ndarray, all_steps: float) -> int:
    """How many of each env's latest episodes go into a mean.

    It is the same number for every env. Short episodes end first and most often, so a mean over
    whatever has ended would rise by itself as the long ones come in. And it is just enough to
    cover a fifth of the run so far, or the mean of a short run would reach back to its start.

    Args:
        lengths: Of (envs, episodes), with each env's latest episode first.
        all_steps: The steps of all episodes that have ended.
    """
    envs, available = lengths.shape
    covering = 1 + int(np.searchsorted(lengths.sum(0).cumsum(), _SHARE_OF_THE_RUN * all_steps))
    return min(available, max(covering, math.ceil(_FEWEST_EPISODES / envs)))
