"""A PettingZoo env as one Gymnasium env, which the engine steps like any other."""

import contextlib
import contextvars
import copy
import re
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from vecenv._core.masks import allow_all, find_mask, is_mask_leaf
from vecenv._core.trees import Leaf, Tree
from vecenv._rollouts.turns import MASKS, TAKES_TURNS
from vecenv.multiagent._frames import Frame, as_number, skipping_play
from vecenv.multiagent._parallel import (
    OneMoveAtATime,
    checked_agents,
    generator_name,
    layers,
    owner_of,
    reserved_keys,
    turn_taker,
)

_OWN_ATTRIBUTES = ("_skips_for_engine", "reward_space", "get_wrapper_attr", "has_wrapper_attr")
_HOOKS = (
    *("_refuses_reseeding", "_log_title", "_restore_point_every_episode"),
    *("_expect_reset", "_prepare_reset"),
)
"""What the engine looks for on an env."""
_UNTOUCHED = np.random.PCG64(0).state

_shows_turns = contextvars.ContextVar("shows_turns", default=True)
"""No attribute, since a replay puts those back."""
_in_use: weakref.WeakValueDictionary[int, "JointEnv"] = weakref.WeakValueDictionary()


class JointOptions(NamedTuple):
    frame_skip: int
    max_pool: bool
    with_state: bool
    max_episode_steps: int | None


class JointEnv(gymnasium.Env[Any, Any]):
    """Observes and acts for every possible agent at once, and has a reward for each.

    An observation holds `agents` (a blank for each one that is absent or waits), the `MASKS`, and
    the `state` if asked. An info holds each agent's own under `str(agent)`.
    """

    _skips_for_engine = True

    def __init__(self, env: Any, options: JointOptions) -> None:
        frame_skip, max_pool, with_state, self._step_limit = options
        if hasattr(env, "agent_iter"):
            if frame_skip > 1:
                raise ValueError(
                    "A turn-based env cannot skip frames, as each step is another agent's move. "
                    "Leave out frame_skip, or use the env's parallel_env()."
                )
            env = OneMoveAtATime(env)
        self.agents = agents = checked_agents(env, reserved_keys(with_state))
        self._env, self._inner = env, getattr(env, "unwrapped", env)
        if _in_use.setdefault(id(self._inner), self) is not self:
            raise ValueError(
                "Two factories returned the same env object. Build a new env on every call: "
                "`lambda: my_env.parallel_env()`, not `lambda: env`."
            )
        self._play, self._with_state = skipping_play(env, frame_skip, max_pool), with_state
        self._labels = column_labels(agents)
        self._positions = {agent: position for position, agent in enumerate(agents)}
        trees = {agent: Tree(env.observation_space(agent)) for agent in agents}
        self._blanks = {
            agent: tree.join([_blank(leaf) for leaf in tree.leaves])
            for agent, tree in trees.items()
        }

        # Pairs, because a Dict space would sort the keys of a dict.
        parts: list[tuple[str, spaces.Space[Any]]] = [
            ("agents", spaces.Dict([(agent, trees[agent].space) for agent in agents])),
            *((name, spaces.Box(0, 1, (len(agents),), np.bool_)) for name in MASKS),  # type: ignore[arg-type]
        ]
        if with_state:
            parts.append(("state", self._state_space()))
        self.observation_space = spaces.Dict(parts)
        self.action_space = spaces.Dict([(agent, env.action_space(agent)) for agent in agents])
        self.reward_space = spaces.Box(-np.inf, np.inf, (len(agents),), np.float64)
        self.metadata = dict(getattr(env, "metadata", {}))
        # In a skip, PettingZoo's own wrapper plays the actions of several agents.
        self._aec_env = turn_taker([*layers(env)]) if frame_skip == 1 else None
        if self._aec_env is not None:
            self.metadata[TAKES_TURNS] = True
        self.render_mode = getattr(owner_of(env, "render_mode"), "render_mode", None)
        name = self.metadata.get("name", type(self._inner).__name__)
        self.spec = EnvSpec(re.sub(r"\W", "_", str(name)))

        for name in _HOOKS:
            if hasattr(self._inner, name):
                setattr(self, name, getattr(self._inner, name))

        self._nobody = np.zeros(len(agents), bool)
        self._nobody.flags.writeable = False
        self._playing: list[Any] = []
        self._alive = self._has_moved = self._nobody
        """`_alive` holds those that wait too."""
        self._steps = 0
        self._latest = Frame({}, {}, {}, {}, {})
        self._returns = np.zeros(len(agents))
        self._stand_in = np.random.Generator(np.random.PCG64(0))
        self._np_random_seed = -1

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._hand_over_generator(options)
        result = self._env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(
                f"reset() returned a {type(result).__name__}, but must return (observations, "
                "infos), two dicts keyed by agent."
            )
        if not self._env.agents:
            raise ValueError("`agents` is empty after reset(). Fill it with those that start.")
        self._returns[:], self._steps, self._has_moved = 0, 0, self._nobody
        self._latest = Frame(result[0], {}, {}, {}, result[1])
        self._playing = list(self._env.agents)
        self._alive = self._mask(self._playing)
        return self._observe(self._alive, self._nobody, self._nobody), self._info()

    def step(self, action: dict[Any, Any]) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        env = self._env
        frame = self._latest = self._play({agent: action[agent] for agent in self._playing})
        self._steps += 1
        if self._steps == self._step_limit:
            frame = self._latest = self._cut_off(frame)
        rewards = np.array([as_number(agent, frame.rewards.get(agent, 0)) for agent in self.agents])
        self._returns += rewards
        masks = self._nobody, self._nobody, self._nobody
        if (
            env.agents != self._playing
            or any(frame.terminated.values())
            or any(frame.truncated.values())
        ):
            masks = self._follow_changes(frame)
        over = not self._playing
        cut_short = over and bool((masks[2] & ~masks[1]).any())
        return self._observe(*masks), rewards, over and not cut_short, cut_short, self._info()

    def _cut_off(self, frame: Frame) -> Frame:
        going_on = [agent for agent in self._env.agents if not frame.ends(agent)]
        observations = dict(frame.observations)
        if self._aec_env is not None and (
            waiting := [a for a in going_on if a not in observations]
        ):
            observations = copy.deepcopy(observations)
            observations |= {a: copy.deepcopy(self._aec_env.observe(a)) for a in waiting}
        truncated = {**frame.truncated, **dict.fromkeys(going_on, True)}
        return frame._replace(observations=observations, truncated=truncated)

    def _follow_changes(self, frame: Frame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Note who plays now, and return the masks `joined`, `terminated` and `truncated`."""
        agents = self._env.agents
        # Some envs flag everyone at the end, and forget to empty `agents`.
        self._playing = [] if all(map(frame.ends, agents)) else list(agents)
        acted, self._alive = self._alive, self._mask(self._playing)
        terminated = np.array([bool(frame.terminated.get(agent)) for agent in self.agents])
        truncated = np.array([bool(frame.truncated.get(agent)) for agent in self.agents])
        terminated |= acted & ~self._alive & ~truncated  # It left without a flag.
        return self._alive & (~acted | terminated | truncated), terminated, truncated

    def _mask(self, agents: list[Any]) -> np.ndarray:
        mask = np.zeros(len(self.agents), bool)
        for agent in agents:
            if agent not in self._positions:
                raise ValueError(
                    f"{agent!r} is in `agents`, but not in possible_agents {self.agents}. "
                    "List every agent that can ever appear there."
                )
            mask[self._positions[agent]] = True
        return mask

    def _to_act(self) -> list[Any]:
        if self._aec_env is None or not self._playing:
            return self._playing
        return [self._aec_env.agent_selection]

    def _observe(self, joined: Any, terminated: Any, truncated: Any) -> dict[str, Any]:
        seen, alive, to_act = self._latest.observations, self._alive, self._to_act()
        if self._aec_env is not None:
            turn, has_moved = self._mask(to_act), self._has_moved & ~(terminated | truncated)
            self._has_moved = has_moved | turn
            if _shows_turns.get():
                alive, joined = turn, turn & ~has_moved
        for agent in to_act:
            if agent not in seen:
                raise ValueError(
                    f"{agent!r} is in `agents`, but only {list(seen)} got observations. "
                    "Return one for every current agent."
                )
        observation = {
            "agents": {agent: seen.get(agent, blank) for agent, blank in self._blanks.items()},
            "alive": alive,
            "joined": joined,
            "terminated": terminated,
            "truncated": truncated,
        }
        if self._with_state:
            observation["state"] = self._env.state()
        return observation

    def _info(self) -> dict[str, Any]:
        info = {
            str(key): value
            for key, value in self._latest.infos.items()
            if type(value) is not dict or value
        }
        if info and (taken := reserved_keys(self._with_state).intersection(info)):
            raise ValueError(
                f"The env's infos have {sorted(taken)} beside its agents, and vecenv uses "
                "that key itself. Rename it, or move it into an agent's info."
            )
        return info

    def _episode_extras(self) -> dict[str, float]:
        figures = {"return": self._returns.tolist()}
        if hasattr(self._inner, "_agent_extras"):
            own = self._inner._agent_extras()
            figures |= {name: [own[a][name] for a in self.agents] for name in own[self.agents[0]]}
        extras = {
            f"{name}_{label}": value
            for name, values in figures.items()
            for label, value in zip(self._labels, values, strict=True)
        }
        # If anyone still plays, a restart gave the episode up, and its figures are lost.
        return dict.fromkeys(extras, np.nan) if self._playing else extras

    @contextlib.contextmanager
    def _as_in_old_checkpoints(self) -> Iterator[None]:
        """Some count an agent that waits for its turn as alive."""
        earlier = _shows_turns.set(False)
        try:
            with getattr(self._inner, "_as_in_old_checkpoints", contextlib.nullcontext)():
                yield
        finally:
            _shows_turns.reset(earlier)

    def _inner_layers(self) -> list[Any]:
        return list(layers(self._env))

    def action_masks(self) -> list[tuple[str, Any]]:
        """Each agent's current mask, as `find_mask` gives it. One that is not to act has none."""
        latest, masks = self._latest, dict.fromkeys(self.agents, ("", None))
        for agent in self._to_act():
            masks[agent] = find_mask(latest.observations[agent], latest.infos.get(agent))
        return list(masks.values())

    def _joint_mask(self) -> dict[Any, Any]:
        """The mask of a joint action."""
        return {a: mask for a, (_, mask) in zip(self.agents, self.action_masks(), strict=True)}

    def _state_space(self) -> spaces.Space[Any]:
        space = getattr(owner_of(self._env, "state_space"), "state_space", None)
        if not isinstance(space, spaces.Space):
            raise TypeError(
                f"with_state=True needs a state_space, and {type(self._inner).__name__} has none. "
                "Give it one, or call envs.state() when you need the state."
            )
        return space

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        _in_use.pop(id(self._inner), None)
        self._env.close()

    # PettingZoo has no counterpart of these three, through which the engine reaches attributes.

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self if name in _OWN_ATTRIBUTES else owner_of(self._env, name), name)

    def has_wrapper_attr(self, name: str) -> bool:
        return name in _OWN_ATTRIBUTES or hasattr(owner_of(self._env, name), name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        setattr(owner_of(self._env, name), name, value)
        return True

    # Replay saves and restores `np_random`, so that must be the env's own generator.

    @property
    def np_random(self) -> np.random.Generator:
        name = generator_name(self._inner)
        return getattr(self._inner, name) if name else self._stand_in

    @np_random.setter
    def np_random(self, generator: np.random.Generator) -> None:
        if name := generator_name(self._inner):
            setattr(self._inner, name, generator)
        else:
            self._stand_in = generator

    def _hand_over_generator(self, options: Any) -> None:
        """Finish restoring the generator of an env that makes one only when it is first reset."""
        bits = self._stand_in.bit_generator
        if bits.state["bit_generator"] == "PCG64" and bits.state == _UNTOUCHED:
            return
        restored, self._stand_in = self._stand_in, np.random.Generator(np.random.PCG64(0))
        seed = int(copy.deepcopy(restored).integers(2**31))
        self._env.reset(seed=seed, options=copy.deepcopy(options))
        if generator_name(self._inner):
            if type(self.np_random.bit_generator) is type(bits):
                self.np_random.bit_generator.state = bits.state
            else:
                self.np_random = restored


def _blank(leaf: Leaf) -> Any:
    """What stands for an absent agent: the member of the space that is closest to zero."""
    space: Any = leaf.space
    if not leaf.fixed:
        space = copy.deepcopy(space)
        space.seed(0)
        return space.sample()
    if is_mask_leaf(leaf.path):
        return allow_all(space)  # With no action allowed, a softmax gives NaN.
    zeros = np.zeros(leaf.shape, space.dtype)
    if isinstance(space, spaces.Box):
        return zeros.clip(space.low, space.high).astype(space.dtype)
    return zeros if space.contains(zeros) else zeros + space.start


# Agents' names as they end the columns of a CSV file, such as `return_<agent>`.

_BREAKS_A_ROW = re.compile(r'[,"\r\n]')
# A spreadsheet that splits at semicolons or tabs would begin a cell here.
_BEGINS_A_FORMULA = re.compile(r"(?<=[;\t])(?=[=+\-@])")


def column_labels(agents: list[Any]) -> list[str]:
    """A name for each agent, distinct even to a reader that strips spaces."""
    wanted = [f"_{agent}" for agent in agents]
    names = [_BEGINS_A_FORMULA.sub("'", _BREAKS_A_ROW.sub(";", name)) for name in wanted]
    spoken_for = {name.strip() for name in names}
    given = set()
    # An agent whose name needs no change has the first claim to it.
    for at in sorted(range(len(names)), key=lambda at: names[at].strip() != wanted[at]):
        stem, number = names[at].strip(), 2
        if stem in given:
            while f"{stem}_{number}" in spoken_for:
                number += 1
            names[at] = f"{stem}_{number}"
            spoken_for.add(names[at])
        given.add(stem)
    return [name[1:] for name in names]
