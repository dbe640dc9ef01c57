"""Envs whose masks change at every step, and that refuse an illegal action."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

BITS = spaces.Box(0, 1, (2,), np.int8)


class Blinking(gymnasium.Env):
    """The screen fades, and the legal action alternates. Masks lie at three depths."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        screen=spaces.Box(0, 255, (1,), np.uint8),
        action_mask=spaces.Tuple([BITS]),
        partner=spaces.Dict(action_mask=BITS),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), 1.0, False, False, {}

    def observe(self):
        legal = np.eye(2, dtype=np.int8)[self.t % 2]
        screen = np.uint8([100 - self.t])
        return {"screen": screen, "action_mask": (legal,), "partner": {"action_mask": legal}}


class AsTeam(ParallelEnv):
    """The agent "player" plays a Gymnasium env, and "absent" never joins."""

    metadata: ClassVar = {}
    possible_agents: ClassVar = ["player", "absent"]

    def __init__(self, factory=Blinking):
        self.game = factory()

    def observation_space(self, agent):
        return self.game.observation_space

    def action_space(self, agent):
        return self.game.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["player"]
        return tuple({"player": part} for part in self.game.reset(seed=seed))

    def step(self, actions):
        return tuple({"player": part} for part in self.game.step(actions["player"]))


class Showing(gymnasium.Env):
    """Shows one mask for ever, in its observation, info or method, and keeps the actions."""

    def __init__(self, source, action_space, mask):
        self.source, self.action_space, self.mask, self.played = source, action_space, mask, []
        masks = {"action_mask": space_of(mask)} if source == "observation" else {}
        self.observation_space = spaces.Dict({"light": spaces.Discrete(2)} | masks)
        if source == "method":
            self.action_masks = lambda: mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        observation, shown = {"light": 0}, {"action_mask": self.mask}
        if self.source == "observation":
            return observation | shown, {}
        return observation, shown if self.source == "info" else {}

    def step(self, action):
        self.played.append(action)
        observation, info = self.reset()
        return observation, 0.0, False, False, info


def space_of(mask):
    if isinstance(mask, dict):
        return spaces.Dict([(key, space_of(part)) for key, part in mask.items()])
    if isinstance(mask, tuple):
        return spaces.Tuple(map(space_of, mask))
    return spaces.Box(0, max(1, np.max(mask)), np.shape(mask), np.int8)
