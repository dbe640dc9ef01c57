"""A column of "gamevariables" means the same in every env of a batch."""

from functools import partial
from pathlib import Path

import gymnasium
import pytest
import vizdoom

import vecenv
from tests.doom.match_support import needs_namespaces
from tests.matrix import cases
from vecenv.doom import DoomEnv, DoomMatch
from vecenv.multiagent import MultiAgentVecEnv

pytestmark = pytest.mark.usefixtures("preloaded_workers")

OPTIONS = {
    "size": (8, 8),
    "actions": ["ATTACK"],
    "buffers": ["gamevariables"],
    "variables": ["HEALTH", "AMMO2"],
}


def unlike_games(**options):
    return [partial(DoomEnv, name, **OPTIONS | options) for name in ("basic", "deadly_corridor")]


@cases("workers", [2], [0, 1])
def test_unlike_columns_are_refused_with_the_way_out(workers):
    message = r"Env 1 observes \['HEALTH', 'AMMO2'\].*\['AMMO2', 'HEALTH'\].*scenario_variables=F"
    with pytest.raises(ValueError, match=message):
        vecenv.VecEnv(unlike_games(), num_workers=workers)


def test_without_the_scenarios_own_the_columns_agree_and_a_released_checkpoint_loads():
    """Version 0.1.0 saved it after one step, with health in two columns."""
    with vecenv.VecEnv(unlike_games(scenario_variables=False), num_workers=0, journal=True) as envs:
        assert envs.reset(seed=0)[0]["gamevariables"].tolist() == [[100, 50], [100, 52]]
        assert [*envs.get_game_variables(0)] == ["HEALTH", "AMMO2"]
        envs.load_state(Path(__file__).with_name("mixed-variables-format-3.checkpoint"))
        assert envs.step([0, 0])[0]["gamevariables"][:, 0].tolist() == [100, 100]


def test_variables_that_are_not_observed_may_differ():
    vecenv.VecEnv(unlike_games(buffers=[]), num_workers=0).close()


def test_vizdooms_own_envs_must_agree_too():
    def factories(**options):
        ids = [f"vizdoom.gymnasium_wrapper:Vizdoom{n}-v1" for n in ("Basic", "HealthGathering")]
        return [partial(gymnasium.make, name, **options) for name in ids]

    with pytest.raises(ValueError, match="same list of available_game_variables"):
        vecenv.VecEnv(factories(), num_workers=0)
    with vecenv.VecEnv(factories(available_game_variables=[vizdoom.HEALTH]), num_workers=0) as envs:
        assert envs.reset(seed=0)[0]["gamevariables"].tolist() == [[100], [92]]


@needs_namespaces
def test_matches_must_agree_too():
    def factories(**options):
        return [partial(DoomMatch, name, **OPTIONS | options) for name in ("multi", "cig")]

    with pytest.raises(ValueError, match="scenario_variables=False"):
        MultiAgentVecEnv(factories(), num_workers=0)
    MultiAgentVecEnv(factories(scenario_variables=False), num_workers=0).close()


def test_names_are_no_value_for_scenario_variables():
    with pytest.raises(ValueError, match="Names go in variables"):
        DoomEnv(scenario_variables=["HEALTH"])
