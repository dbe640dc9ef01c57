"""ViZDoom as a Gymnasium env, and its deathmatches as a PettingZoo env."""

import importlib.util
from typing import TYPE_CHECKING

from vecenv._base.lazy import loading_on_first_use
from vecenv.doom._adopt import adopt as adopt
from vecenv.doom._env import DoomEnv
from vecenv.doom._scenarios import find_scenario as find_scenario

if TYPE_CHECKING:
    from vecenv.doom._match import DoomMatch

# `adopt` and `find_scenario` serve `vecenv.make` and the workers, and are not public.
__all__ = ["DoomEnv"]
if importlib.util.find_spec("pettingzoo"):  # Or `import *` would need it.
    __all__ += ["DoomMatch"]

__getattr__ = loading_on_first_use(__name__, {"DoomMatch": "_match"})
