"""ViZDoom as a Gymnasium env, and its deathmatches as a PettingZoo env."""

import importlib.util
from typing import TYPE_CHECKING

from vecenv._core.imports import loading_on_first_use
from vecenv.doom._adopt import adopt as adopt
from vecenv.doom._env import DoomEnv
from vecenv.doom._frames import CLASSES
from vecenv.doom._observer import BUFFERS
from vecenv.doom._scenarios import common_options, scenario_digest
from vecenv.doom._scenarios import config_of as config_of
from vecenv.doom._scenarios import describe_scenarios as describe_scenarios

if TYPE_CHECKING:
    from vecenv.doom._match import DoomMatch

# The other names serve `vecenv.make`, the workers and the commands, and are not public.
__all__ = ["BUFFERS", "CLASSES", "DoomEnv", "common_options", "scenario_digest"]
if importlib.util.find_spec("pettingzoo"):  # Or `import *` would need it.
    __all__ += ["DoomMatch"]

__getattr__ = loading_on_first_use(__name__, {"DoomMatch": "_match"})
