"""The engine, MultiAgentVecEnv, `watch` and the trainer all read a mask in the same way."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo.utils import parallel_to_aec

import vecenv
from tests.masks.envs import AsTeam, Blinking, Showing
from tests.support import assert_same
from vecenv._cli.watch import RandomPlay
from vecenv.multiagent import MultiAgentVecEnv, TeamPolicy
from vecenv.sampling import Sampler
from vecenv.torch import to_torch
from vecenv.train._networks.agent import Agent
from vecenv.train._setup.blueprint import blueprints_of
from vecenv.train._setup.settings import TrainSettings
from vecenv.train._setup.wrappers import Masked

pytestmark = pytest.mark.usefixtures("preloaded_workers")

TWO, THREE, NUMBER = spaces.Discrete(2), spaces.Discrete(3), spaces.Box(0, 1)
TWO_AND_THREE, A_AND_B = spaces.MultiDiscrete([2, 3]), spaces.Dict(a=TWO, b=THREE)
OF_TWO, OF_THREE = np.int8([0, 1]), np.int8([1, 1, 0])

# Each case has an action space, a mask, and a digit for each choice that is 1 if it is legal.
IN_ANY_SOURCE = {
    "discrete": (spaces.Discrete(3, start=5), OF_THREE, "110"),
    "board": (spaces.Discrete(4), np.int8([[0, 1], [1, 0]]), "0110"),
    "flat": (TWO_AND_THREE, np.int8([0, 1, 1, 1, 0]), "01110"),
    "multi-discrete": (TWO_AND_THREE, (OF_TWO, OF_THREE), "01110"),
    "binary as in sb3-contrib": (spaces.MultiBinary(2), np.int8([1, 0, 1, 1]), "1011"),
    "binary as in Gymnasium": (spaces.MultiBinary(3), np.int8([0, 1, 2]), "100111"),
    "dict in another order": (A_AND_B, {"b": OF_THREE, "a": OF_TWO}, "01110"),
    "flat for a dict": (A_AND_B, np.int8([0, 1, 1, 1, 0]), "01110"),
    "rows in a row": (spaces.Tuple([spaces.MultiBinary(2)]), (OF_TWO, np.int8([1, 1])), "0111"),
    "box left out": (spaces.Dict(a=NUMBER, b=THREE), {"b": OF_THREE}, "110"),
    "deep": (
        spaces.Tuple([A_AND_B, spaces.MultiBinary(2)]),
        ({"b": OF_THREE, "a": OF_TWO}, np.int8([2, 0])),
        "011101110",
    ),
}
NOT_IN_OBSERVATIONS = {
    "list": (THREE, [False, True, True], "011"),
    "none in a dict": (A_AND_B, {"a": None, "b": OF_THREE}, "11110"),
    "none in a tuple": (spaces.Tuple([TWO, NUMBER, THREE]), (OF_TWO, None, None), "01111"),
    "none in a multi-discrete": (TWO_AND_THREE, (None, OF_THREE), "11110"),
    "none for a dict": (spaces.Tuple([A_AND_B, TWO]), (None, OF_TWO), "1111101"),
}
MISFITS = {
    "short": (TWO_AND_THREE, OF_THREE, "5 choices .* it has 3 entries for 5 choices"),
    "swapped": (TWO_AND_THREE, (OF_THREE, OF_TWO), r"its part \[0\] has 3 entries for 2 choices"),
    "typo": (A_AND_B, {"a": OF_TWO, "c": OF_THREE}, r"its part \['b'\] is missing"),
    "dict for a discrete": (TWO, {"a": OF_TWO}, "it is a dict, but its action is no Dict"),
    "binary": (spaces.MultiBinary(2), np.int8([0, 3]), "it has 2 entries for 4 choices"),
}


def allowed_by_the_vec_env(factory, source):
    with MultiAgentVecEnv([partial(AsTeam, factory)], num_workers=0) as envs:
        envs.reset()
        masks = envs.action_masks()
    assert_same(masks["absent"], np.ones(masks["player"].shape, bool))
    return masks["player"][0]


def chosen_in(space, actions):
    """Which choices occur in these actions."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        return [bit for key in keys for bit in chosen_in(space[key], [a[key] for a in actions])]
    if isinstance(space, spaces.MultiBinary):
        return [value in column for column in np.transpose(actions) for value in (0, 1)]
    if isinstance(space, spaces.Box):
        return []
    return np.any([spaces.flatten(space, action) for action in actions], 0).tolist()


def allowed_by_watch(factory, source):
    with vecenv.make(factory, 1, num_workers=0) as envs:
        play = RandomPlay(envs, 0)
        for _ in range(25):
            play.step()
        return chosen_in(envs.single_action_space, envs.get_attr("played")[0])


def allowed_by_watch_of_a_team(factory, source):
    with MultiAgentVecEnv([partial(AsTeam, factory)], num_workers=0) as envs:
        play = RandomPlay(envs.joint, 0)
        for _ in range(25):
            play.step()
        return chosen_in(envs.single_action_space("player"), envs.get_attr("game")[0].played)


def allowed_by_the_trainer(factory, source):
    settings = TrainSettings(hidden_size=2)
    with vecenv.make(factory, 1, num_workers=0) as envs:
        (blueprint,) = blueprints_of(envs, envs.reset()[1], settings)
    assert blueprint.masks == source
    wrappers = [partial(Masked, source=source, choices=blueprint.choices)] * blueprint.moves_masks
    with vecenv.make(factory, 1, num_workers=0, wrappers=wrappers) as envs:
        mask = Agent(blueprint, settings).see(to_torch(envs.reset()[0])).mask
    assert mask.dtype == torch.bool
    return mask[0]


READERS = [
    pytest.param(reader, source, id=f"{reader.__name__}-{source}")
    for reader, sources in {
        allowed_by_the_vec_env: ["observation", "info"],
        allowed_by_watch_of_a_team: ["observation", "info"],
        allowed_by_watch: ["observation", "info", "method"],
        allowed_by_the_trainer: ["observation", "info", "method"],
    }.items()
    for source in sources
]


@pytest.mark.parametrize(("reader", "source"), READERS)
def test_every_reader_allows_the_same_choices(reader, source):
    cases = IN_ANY_SOURCE | ({} if source == "observation" else NOT_IN_OBSERVATIONS)
    found = {}
    for name, (space, mask, _) in cases.items():
        allowed = reader(partial(Showing, source, space, mask), source)
        found[name] = "".join(str(int(bit)) for bit in allowed)
    assert found == {name: expected for name, (_, _, expected) in cases.items()}


@pytest.mark.parametrize(("reader", "source"), READERS)
def test_every_reader_refuses_a_mask_that_does_not_fit(reader, source):
    origin = r"action_masks\(\)" if source == "method" else rf"{source}\['action_mask'\]"
    for space, mask, problem in MISFITS.values():
        with pytest.raises(ValueError, match=f"{origin}.* must say .*{problem}"):
            reader(partial(Showing, source, space, mask), source)


def test_the_trainer_does_not_take_available_buttons_for_pressed_ones():
    factory = partial(Showing, "observation", spaces.MultiBinary(2), np.int8([0, 1]))
    with pytest.raises(ValueError, match=r"2 entries for 4 choices.* masks=false"):
        allowed_by_the_trainer(factory, "observation")


def test_an_agent_without_choices_does_not_hide_the_masks_of_others():
    class Mixed(AsTeam):
        def action_space(self, agent):
            return NUMBER if agent == "absent" else TWO

    with MultiAgentVecEnv([Mixed], num_workers=0) as envs:
        envs.reset()
        masks = envs.action_masks()
    assert_same(masks, {"player": np.array([[True, False]]), "absent": np.ones((1, 0), bool)})


def assert_only_the_screen_is_pooled(observations):
    assert observations["screen"].tolist() == [[97]]
    assert observations["action_mask"][0].tolist() == [[1, 0]]
    assert observations["partner"]["action_mask"].tolist() == [[1, 0]]


@pytest.mark.parametrize("wrappers", [[], [lambda env: env]], ids=["bare", "wrapped"])
def test_max_pool_leaves_masks_alone(wrappers):
    with vecenv.make(Blinking, 1, frame_skip=4, max_pool=True, wrappers=wrappers) as envs:
        envs.reset()
        assert_only_the_screen_is_pooled(envs.step([0])[0])


def test_max_pool_leaves_an_agents_masks_alone():
    with MultiAgentVecEnv([AsTeam], frame_skip=4, max_pool=True) as envs:
        envs.reset()
        assert_only_the_screen_is_pooled(envs.step(envs.sample_actions())[0]["player"])
        assert envs.action_masks()["player"].tolist() == [[True, False]]


def test_max_pool_keeps_an_agents_mask_that_its_space_does_not_list():
    class Undeclared(Blinking):
        observation_space = spaces.Dict(screen=Blinking.observation_space["screen"])

    factory = partial(AsTeam, Undeclared)
    with MultiAgentVecEnv([factory], frame_skip=4, max_pool=True, num_workers=0) as envs:
        envs.reset()
        envs.step(envs.sample_actions())
        assert envs.action_masks()["player"].tolist() == [[True, False]]


DEEP = partial(Showing, "observation", *IN_ANY_SOURCE["deep"][:2])
ALL_OF_DEEP = {"b": np.int8([[1, 1, 1]]), "a": np.int8([[1, 1]])}, np.int8([[2, 2]])


def test_a_blanks_nested_mask_allows_everything():
    with MultiAgentVecEnv([partial(AsTeam, DEEP)], num_workers=0) as envs:
        assert_same(envs.reset()[0]["absent"]["action_mask"], ALL_OF_DEEP)


def test_a_waiting_policy_is_tried_with_everything_allowed():
    class Pair(AsTeam):
        render_mode = None

        def reset(self, seed=None, options=None):
            self.agents = [*self.possible_agents]
            return tuple(dict.fromkeys(self.agents, part) for part in self.game.reset())

    def play(observations):
        seen.append(observations["action_mask"])
        return envs.action_space("player").sample()

    seen = []
    with MultiAgentVecEnv([lambda: parallel_to_aec(Pair(DEEP))], num_workers=0) as envs:
        team = TeamPolicy(envs, {"player": play, "absent": lambda rows: play(rows)})
        Sampler(envs.joint, team).steps(1)
    assert_same(seen[1], ALL_OF_DEEP)
