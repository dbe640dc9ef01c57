"""Small ParallelEnvs with the habits that make batching hard, and a plain loop to compare with."""

import copy
import os
from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Arena(ParallelEnv):
    """Agents die at random, and one joins late. Ids are no strings, and buffers are reused.

    An observation is (step, agent's number, noise). Each step pays 1 plus the action.
    """

    metadata: ClassVar = {"name": "arena", "render_fps": 5}
    render_mode = "rgb_array"
    state_space = spaces.Box(0, 100, (2,), np.float32)
    possible_agents: ClassVar = [7, ("red", 1), "late"]

    def __init__(self, length=7, joins_at=2, risk=0.15, crash_file=None):
        self.length, self.joins_at, self.risk, self.crash_file = length, joins_at, risk, crash_file
        self.buffers = {agent: np.zeros(3, np.float32) for agent in self.possible_agents}
        self.infos = {agent: {} for agent in self.possible_agents}

    def observation_space(self, agent):
        return spaces.Box(0, 100, (3,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "dice"):
            self.dice = np.random.default_rng(seed)  # Made late, and not called np_random.
        self.t, self.options = 0, options
        self.agents = self.possible_agents[: 2 if self.joins_at else 3]
        return self.look(self.agents)

    def step(self, actions):
        assert list(actions) == self.agents, "actions must be for the current agents"
        if self.crash_file and os.path.exists(self.crash_file):
            os.remove(self.crash_file)
            os._exit(3)
        self.t += 1
        rewards = {agent: 1 + int(action) for agent, action in actions.items()}
        terminated = {agent: self.roll() < self.risk for agent in self.agents}
        if self.t == self.joins_at:
            terminated["late"], rewards["late"] = False, 0.5
        truncated = {agent: self.t >= self.length and not terminated[agent] for agent in terminated}
        self.agents = [a for a in terminated if not (terminated[a] or truncated[a])]
        observations, infos = self.look(terminated)
        return observations, rewards, terminated, truncated, infos

    def roll(self):
        return self.dice.random()

    def look(self, agents):
        for number, agent in enumerate(self.possible_agents, 1):
            self.buffers[agent][:] = self.t, number, self.roll()
            self.infos[agent].update(t=self.t, action_mask=np.int8(np.arange(3) != self.t % 3))
        return {a: self.buffers[a] for a in agents}, {a: self.infos[a] for a in agents}

    def state(self):
        return np.float32([self.t, len(self.agents)])

    def render(self):
        return np.full((4, 6, 3), self.t, np.uint8)


class HiddenDice(Arena):
    """Keeps its generator where only a frozen copy has it."""

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "hidden"):
            self.hidden = iter(np.random.default_rng(seed).random, None)
        self.dice = None
        return super().reset(None, options)

    def roll(self):
        return next(self.hidden)


class Mixed(ParallelEnv):
    """Each agent has spaces of its own. The talker leaves after one step, without a flag."""

    metadata: ClassVar = {}
    possible_agents: ClassVar = ["walker", "talker"]

    def observation_space(self, agent):
        if agent == "walker":
            return spaces.Box(-9, 9, (2,), np.float64)
        mask = spaces.MultiBinary(2)
        return spaces.Dict(word=spaces.Text(5), mood=spaces.Discrete(2, start=4), action_mask=mask)

    def action_space(self, agent):
        return spaces.Box(-1, 1, (2,), np.float32) if agent == "walker" else spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        talker = {"word": "hi", "mood": 5, "action_mask": np.int8([0, 1])}
        return {"walker": np.zeros(2), "talker": talker, "common": 1}, {"common": {"level": 3}}

    def step(self, actions):
        self.agents = ["walker"]
        return {"walker": actions["walker"]}, {}, {}, {}, {}


class PlainLoop:
    """One env, stepped as PettingZoo's manual says, with frame skip spelt out."""

    def __init__(self, env, frame_skip=1):
        self.env, self.frame_skip = env, frame_skip

    def reset(self, seed=None):
        observations, infos = copy.deepcopy(self.env.reset(seed=seed))
        return observations, {}, {}, {}, infos

    def step(self, actions):
        results = {}, {}, {}, {}, {}
        starters = set(self.env.agents)
        for _ in range(self.frame_skip):
            frame = copy.deepcopy(self.env.step({a: actions[a] for a in self.env.agents}))
            rewards = {a: results[1].get(a, 0.0) + reward for a, reward in frame[1].items()}
            for result, part in zip(results, (frame[0], rewards, *frame[2:]), strict=True):
                result.update(part)
            if not self.env.agents or set(self.env.agents) - starters:
                break
        return results
