"""ViZDoom as a Gymnasium env."""

from vecenv.doom._env import DoomEnv

__all__ = ["DoomEnv"]
