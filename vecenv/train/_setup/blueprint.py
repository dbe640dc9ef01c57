"""All that an agent needs to know of its envs, and finding that out from built ones."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gymnasium import Space

from vecenv import VecEnv
from vecenv._core.masks import (
    MASK,
    MASK_METHOD,
    ORIGINS,
    check_mask_space,
    find_mask,
    position_in_row,
)
from vecenv.multiagent import MultiAgentVecEnv
from vecenv.train._setup.request import BuiltDoom
from vecenv.train._setup.settings import TrainSettings
from vecenv.train._setup.spaces import (
    Input,
    Output,
    dict_entries,
    inputs_of,
    name_of_leaf,
    outputs_of,
    space_to_json,
    without_parts,
)
from vecenv.train._setup.wrappers import WITHOUT_MASKS, own_part

Envs = VecEnv | MultiAgentVecEnv
MASK_SOURCES = {"": "none found"} | {source: f"from {origin}" for source, origin in ORIGINS.items()}
_LARGEST_BOUND_OF_FORMAT_1 = 1e6


class MaskLeaf(NamedTuple):
    path: list[Any]
    size: int
    is_binary: bool
    """Whether it is Gymnasium's mask of a MultiBinary, with one entry for two choices."""


@dataclass(frozen=True)
class Blueprint:
    inputs: list[Input]
    outputs: list[Output]
    masks: str = ""
    """A key of `MASK_SOURCES`."""
    observation_space: Any = None
    """As JSON. A run of format 1 has none."""
    agents: list[str] = field(default_factory=list)
    """The names of those that share this network. A Gymnasium env has none."""
    privileged: list[list[Any]] = field(default_factory=list)
    """The paths of the parts that only extensions see. The fields above leave them out."""

    @staticmethod
    def of(space: Any, action_space: Any, mask_source: str, settings: TrainSettings) -> "Blueprint":
        """`mask_source` is where the env has masks, unless they are in its observation."""
        hidden = [path for name, path in dict_entries(space).items() if name in settings.privileged]
        space = without_parts(space, hidden)
        inputs, outputs = inputs_of(space, settings.read_as), outputs_of(action_space)
        if hidden and not inputs:
            raise ValueError("privileged names the whole observation. Leave the policy a part.")
        blueprint = Blueprint(inputs, outputs, "", space_to_json(space), privileged=hidden)
        if not (settings.masks and blueprint.choices):
            return blueprint
        source, mask_space = find_mask(space, None)
        if source:
            try:
                check_mask_space(mask_space, action_space)
            except ValueError as error:
                raise ValueError(f"{error} {WITHOUT_MASKS}") from None
        return replace(blueprint, masks=source or mask_source)

    @property
    def first_agent(self) -> str | None:
        return self.agents[0] if self.agents else None

    @property
    def choices(self) -> int:
        return sum(size for output in self.outputs for size in output.sizes)

    @property
    def moves_masks(self) -> bool:
        return self.masks in ("info", "method")

    @property
    def has_lone_input(self) -> bool:
        """Whether there is only one input.

        It may come alone, or in a dict beside privileged parts, as Doom's screen does.
        """
        path = self.inputs[0].path if len(self.inputs) == 1 else [0]
        return not path or (len(path) == 1 and isinstance(path[0], str))

    def seen(self, observations: Any) -> Any:
        """What the policy gets of an env's own observations."""
        observations = without_parts(observations, self.privileged)
        if not self.has_lone_input:
            return observations
        path = self.inputs[0].path
        if isinstance(observations, dict) and not path:
            [observations] = observations.values()
        return (
            {path[0]: observations} if path and not isinstance(observations, dict) else observations
        )

    def mask_leaves(self) -> list[MaskLeaf]:
        """The parts of the observation that hold the mask, in the order of the actions."""
        actions = [output.path for output in self.outputs]
        leaves = [leaf for leaf in self.inputs if leaf.path[:1] == [MASK]]
        leaves.sort(key=lambda leaf: position_in_row(leaf.path[1:], actions))
        has_every_choice = sum(math.prod(leaf.shape) for leaf in leaves) == self.choices
        counts = {tuple(output.path): output.sizes for output in self.outputs}
        result = []
        for leaf in leaves:
            size = math.prod(leaf.shape)
            is_binary = not has_every_choice and counts.get(tuple(leaf.path[1:])) == [2] * size
            result.append(MaskLeaf(leaf.path, size, is_binary))
        return result

    def misfit(self, observation_space: Space[Any], action_space: Space[Any]) -> str:
        """Why an agent of this blueprint cannot play in these spaces, or nothing."""
        seen = without_parts(own_part(observation_space), self.privileged)
        theirs = Blueprint(inputs_of(seen, {}), outputs_of(action_space))._form()
        ours = self._form()
        if [*theirs.items()] == [*ours.items()]:
            return ""
        parts = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        shapes = ", ".join(str(tuple(leaf.shape)) for leaf in self.inputs)
        return (
            f"has other spaces than these envs, in {' and '.join(parts) or 'their order'}. They "
            f"observe {seen} and take {action_space}. It was trained on shapes {shapes}, and its "
            f"{'; '.join(map(str, self.outputs))}"
        )

    def _form(self) -> dict[str, Any]:
        """The shape and bounds of each leaf, for comparing spaces.

        How a leaf is read is left out.
        """

        def known(bounds: list[Any]) -> list[Any]:
            return [b if abs(b or 0) < _LARGEST_BOUND_OF_FORMAT_1 else None for b in bounds]

        form: dict[str, Any] = {}
        for leaf in self.inputs:
            name = name_of_leaf("observation", [] if self.has_lone_input else leaf.path)
            form[name] = leaf.shape, leaf.low, leaf.high
        for each in self.outputs:
            bounds = known(each.low), known(each.high)
            form[name_of_leaf("action", each.path)] = each.kind, each.shape, each.dtype, bounds
        return form


def sampled(envs: Envs) -> VecEnv:
    """What a sampler steps."""
    return envs.joint if isinstance(envs, MultiAgentVecEnv) else envs


def blueprints_of(
    envs: Any, first_infos: dict[Any, Any], settings: TrainSettings
) -> list[Blueprint]:
    """One for a `VecEnv`, or one for each set of agents with equal spaces."""
    _check_privileged(envs, settings.privileged)
    if not isinstance(envs, MultiAgentVecEnv):
        source = find_mask(None, first_infos)[0] or "method" * envs_have(envs, MASK_METHOD)
        spaces = own_part(envs.single_observation_space), envs.single_action_space
        return [Blueprint.of(*spaces, source, settings)]
    names = [str(agent) for agent in envs.possible_agents]
    pairs = [spaces_of(envs, name) for name in names]
    # An agent that waits for its turn has shown no info yet.
    source = "info" * any(MASK in first_infos[agent] for agent in envs.possible_agents)
    return [
        replace(
            Blueprint.of(*pair, source, settings),
            agents=[name for name, other in zip(names, pairs, strict=True) if other == pair],
        )
        for at, pair in enumerate(pairs)
        if pairs.index(pair) == at
    ]


def _check_privileged(envs: Envs, privileged: list[str]) -> None:
    agents = [*map(str, envs.possible_agents)] if isinstance(envs, MultiAgentVecEnv) else [None]
    spaces = [own_part(spaces_of(envs, agent)[0]) for agent in agents]
    entries = {name: 0 for space in spaces for name in dict_entries(space)}
    if unknown := [name for name in privileged if name not in entries]:
        raise ValueError(
            f"privileged names {unknown[0]!r}, which is no part of the observation. "
            + (f"Its parts are {', '.join(entries)}." if entries else "Make that a Dict with it.")
            + " For Doom, name a buffer such as depth or classes." * envs_have(envs, "_log_title")
        )


def spaces_of(envs: Envs, name: str | None) -> tuple[Space[Any], Space[Any]]:
    """The observation and action space of this agent, or of a Gymnasium env's only one."""
    if not isinstance(envs, MultiAgentVecEnv):
        return envs.single_observation_space, envs.single_action_space
    agent = next(agent for agent in envs.possible_agents if str(agent) == name)
    return envs.single_observation_space(agent), envs.single_action_space(agent)


def kinds_of(envs: Envs, blueprints: list[Blueprint]) -> list[str]:
    """The presets that suit these envs, from the most general on."""
    inputs = [leaf for blueprint in blueprints for leaf in blueprint.inputs]
    suits = {
        "several_agents": bool(blueprints[0].agents),
        "turns": bool(envs.metadata.get("agents_take_turns")),
        "tabular": all(leaf.kind == "categories" for leaf in inputs),
        "continuous": not any(blueprint.choices for blueprint in blueprints),
        "pixels": any(leaf.kind == "image" for leaf in inputs),
        "atari": envs_have(envs, "ale"),
        "mujoco": envs_have(envs, "mujoco_renderer"),
        "mpe": bool(blueprints[0].agents) and envs_have(envs, "local_ratio"),
    }
    return [kind for kind, does in suits.items() if does]


def doom_in(envs: Envs) -> BuiltDoom | None:
    def attribute(name: str) -> Any:
        return envs.call_envs(0, "get_wrapper_attr", name)[0] if envs_have(envs, name) else None

    if not all(envs.call("has_wrapper_attr", "_log_title")):
        return None
    titles = set(envs.call("get_wrapper_attr", "_log_title"))
    # Gymnasium's and Stable-Baselines3's wrappers call it `_skip`.
    skips = [attribute(each) for each in ("_tics_per_step", "_skip", "skip")]
    skips_frames = any(isinstance(skip, int) and skip > 1 for skip in skips)
    return BuiltDoom(
        titles.pop() if len(titles) == 1 else "", isinstance(envs, MultiAgentVecEnv), skips_frames
    )


def envs_have(envs: Envs, attribute: str) -> bool:
    return bool(envs.call_envs(0, "has_wrapper_attr", attribute)[0])
