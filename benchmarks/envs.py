"""Synthetic envs that each put one cost under the microscope."""

import time
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Free(gymnasium.Env):
    """Returns a ready observation at no cost, so that only the engine is timed."""

    def __init__(self, shape: tuple[int, ...] = (4,), episode_steps: int = 1000) -> None:
        self.observation_space = Box(0, 255, shape, np.uint8)
        self.action_space = Discrete(2)
        self._observation = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        self._episode_steps = episode_steps
        self._steps = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._steps = 0
        return self._observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self._steps += 1
        return self._observation, 0.0, False, self._steps >= self._episode_steps, {}


class Computing(Free):
    """Keeps its core busy for `seconds` a step, but for `slow_seconds` one step in twenty."""

    def __init__(self, seconds: float, slow_seconds: float) -> None:
        super().__init__()
        self._seconds, self._slow_seconds = seconds, slow_seconds

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        # CPU time, not wall time: envs that share a core must not serve their time together.
        began = time.thread_time()
        seconds = self._slow_seconds if self.np_random.random() < 1 / 20 else self._seconds
        while time.thread_time() - began < seconds:
            pass
        return super().step(action)


class Sleeping(Free):
    """Takes `seconds` a step without a core, so a small machine can host many workers."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._seconds = seconds

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        time.sleep(self._seconds)
        return super().step(action)


class Reporting(Sleeping):
    """As MuJoCo's envs do, it can report four numbers, and end an episode in one step of 22."""

    def __init__(self, seconds: float, has_infos: bool, has_ends: bool) -> None:
        super().__init__(seconds)
        self._has_infos, self._has_ends = has_infos, has_ends

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        observation, _ = super().reset(seed=seed)
        return observation, {"x_position": np.float64(0)} if self._has_infos else {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        observation, reward, *_ = super().step(action)
        number = np.float64(self.np_random.random())
        info = {"x_position": number, "x_velocity": number, "reward_forward": number}
        info["reward_ctrl"] = np.float32(number)
        ends = self._has_ends and bool(number < 1 / 22)
        return observation, reward, ends, False, info if self._has_infos else {}
