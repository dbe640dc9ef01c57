"""Envs whose state outlives an episode. Their episodes are short, so that tests see several."""

import collections
import logging
import os
import random
import threading

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers


class Short(gymnasium.Env):
    """Observes only its step, so whatever else is lost does not show until it is paid out."""

    observation_space, action_space = spaces.Box(0, 7, (1,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.float32([0]), {}

    def step(self, action):
        self.t += 1
        over = self.t == 7
        return np.float32([self.t]), float(self.pay(action)) if over else 0.0, over, False, {}

    def pay(self, action):
        return action


class Curriculum(Short):
    level = 0

    def __init__(self):
        self.recent = collections.deque(maxlen=3)

    def reset(self, **keywords):
        self.level += 1 + (sum(self.recent) > 2)
        return super().reset(**keywords)

    def pay(self, action):
        self.recent.append(int(action))
        return self.level


class Gambler(Short):
    def pay(self, action):
        return np.random.normal() + random.gauss()


class Tunable(Short):
    stake = 1

    def raise_stake(self, by):
        self.stake += by

    def pay(self, action):
        return self.stake


class Hidden(Short):
    """Counts its episodes in an iterator, which cannot be stored."""

    def __init__(self):
        self.count = iter(range(1, 1000))

    def reset(self, **keywords):
        observation, info = super().reset(**keywords)
        self.t = next(self.count) % 5
        return observation + self.t, info

    def pay(self, action):
        next(self.count)
        return action


class Threaded(gymnasium.Wrapper):
    """Keeps its worker from having a frozen copy."""

    def __init__(self, env):
        super().__init__(env)
        threading.Thread(target=threading.Event().wait, daemon=True).start()


def half_cheetah(**keywords):
    import mujoco

    # By default, each build prints a deprecation warning and adds it to ./MUJOCO_LOG.TXT.
    mujoco.set_mju_user_warning(logging.getLogger("mujoco").info)
    return gymnasium.make("HalfCheetah-v5", **keywords)


def normalised_cheetah():
    env = half_cheetah(max_episode_steps=40)
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(env))


def sb3_atari():
    from stable_baselines3.common.atari_wrappers import AtariWrapper

    return AtariWrapper(gymnasium.make("ale_py:BreakoutNoFrameskip-v4"))


def sticky_atari():
    return gymnasium.make("ale_py:ALE/Breakout-v5", max_episode_steps=40)


def dm_cartpole():
    os.environ.setdefault("MUJOCO_GL", "off")  # Or dm_control looks for a display.
    return gymnasium.make("shimmy:dm_control/cartpole-swingup-v0", max_episode_steps=40)


def walker():
    return gymnasium.make("BipedalWalker-v3", max_episode_steps=40)


class NewWorlds(gymnasium.Wrapper):
    def reset(self, **keywords):
        import Box2D

        self.unwrapped._destroy()
        self.unwrapped.world = Box2D.b2World()
        return super().reset(**keywords)
