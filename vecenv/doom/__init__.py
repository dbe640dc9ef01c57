"""ViZDoom as a Gymnasium env."""

from vecenv.doom._adopt import adopt as adopt
from vecenv.doom._env import DoomEnv
from vecenv.doom._scenarios import find_scenario as find_scenario

# `adopt` and `find_scenario` serve `vecenv.make` and the workers, and are not public.
__all__ = ["DoomEnv"]
