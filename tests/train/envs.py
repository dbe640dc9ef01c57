"""Envs that a working learner solves in a second or two."""

import multiprocessing
import os
import signal
import socket
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Quiz(gymnasium.Env):
    """Each step shows one of two answers in some way, and pays for the action that matches."""

    SHOWN = {  # noqa: RUF012
        "vector": (spaces.Box(0, 2000, (1,)), lambda n: np.float32([1000 + n])),
        "category": (spaces.Discrete(2, start=-5), lambda n: n - 5),
        "image": (
            spaces.Box(0, 255, (20, 24, 3), np.uint8),
            lambda n: np.full((20, 24, 3), 100 + 50 * n, np.uint8),
        ),
        "text": (spaces.Text(9), lambda n: ("left", "right")[n]),
        "sequence": (spaces.Sequence(spaces.Discrete(2)), lambda n: (n,)),
    }
    ANSWERS = {  # noqa: RUF012
        "discrete": (spaces.Discrete(3, start=4), lambda n: 4 + 2 * n),
        "multidiscrete": (spaces.MultiDiscrete([2, 5]), lambda n: [n, 4 - n]),
        "multibinary": (spaces.MultiBinary((2, 1)), lambda n: [[n], [1 - n]]),
        "box": (spaces.Box(10, 20, (2,), np.float64), lambda n: [10 + 10 * n, 15]),
        "dict": (
            spaces.Dict({"a": spaces.Discrete(2), "b": spaces.Tuple([spaces.Box(0, 9, (1,))])}),
            lambda n: [n, 9 * n],
        ),
        "integers": (spaces.Box(0, 3, (1,), int), None),
    }

    def __init__(self, shown="vector", answer="discrete"):
        space, self._show = self.SHOWN[shown]
        noise = spaces.Box(0, 1, (2,))
        self.observation_space = spaces.Dict({"cue": space, "noise": spaces.Tuple([noise])})
        self.action_space, self._answer = self.ANSWERS[answer]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._observe(), {}

    def step(self, action):
        assert action in self.action_space, action
        tolerance = 2.5 if isinstance(self.action_space, spaces.Box) else 0
        if isinstance(action, dict):
            action = [action["a"], 9 * (action["b"][0][0] > 4.5)]
        right = np.abs(np.subtract(action, self._answer(self._truth))).max() <= tolerance
        self._steps += 1
        return self._observe(), float(right), self._steps == 10, False, {}

    def _observe(self):
        self._truth = int(self.np_random.integers(2))
        return {"cue": self._show(self._truth), "noise": (self.np_random.random(2, np.float32),)}


class Recall(gymnasium.Env):
    """Shows a sign at the start, and pays for naming it three steps later."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._truth, self._steps = int(self.np_random.integers(2)), 0
        return np.float32([2 * self._truth - 1]), {}

    def step(self, action):
        self._steps += 1
        ends = self._steps == 3
        return np.float32([0]), float(ends and action == self._truth), ends, False, {}


def trainers_pid():
    """A worker's parent may be the fork server."""
    return getattr(multiprocessing.parent_process(), "pid", os.getppid())


class Sabotage(gymnasium.Wrapper):
    """At step 300, obeys the file `signal` once: it names a signal, and who is to get it."""

    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 300:
            try:
                os.rename("signal", "obeyed")
            except FileNotFoundError:
                pass
            else:
                with open("obeyed") as orders:
                    name, target = orders.read().split()
                os.kill(
                    trainers_pid() if target == "trainer" else os.getpid(), signal.Signals[name]
                )
        return self.env.step(action)


def broken_rewards(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: float("nan"))


def unrepeatable(env):
    def with_noise(observation):
        return observation + np.float32(int.from_bytes(os.urandom(2)) / 1e6)

    return gymnasium.wrappers.TransformObservation(env, with_noise, env.observation_space)


class Doors(gymnasium.Env):
    """Two of eight doors are open, and the higher one pays. A shut one is an error."""

    action_space = spaces.Discrete(8)

    def __init__(self, source="info"):
        self._source, self.observation_space = source, spaces.Box(0, 1, (1,))
        if source == "observation":
            parts = {"light": self.observation_space, "action_mask": spaces.MultiBinary(8)}
            self.observation_space = spaces.Dict(parts)
        if source == "method":
            self.action_masks = lambda: self._open.astype(bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._observe()

    def step(self, action):
        assert self._open[action], "an illegal move"
        reward, self._steps = float(action == np.flatnonzero(self._open)[-1]), self._steps + 1
        observation, info = self._observe()
        return observation, reward, self._steps == 10, False, info | {"success": reward}

    def _observe(self):
        self._open = self.np_random.permutation(np.int8([1, 1, 0, 0, 0, 0, 0, 0]))
        light = np.float32([0])
        if self._source == "observation":
            return {"light": light, "action_mask": self._open}, {}
        return light, {"action_mask": self._open} if self._source == "info" else {}


class Sides(gymnasium.Env):
    """Shows 40 or 60 for a whole episode, which only statistics of many episodes tell apart."""

    observation_space, action_space = spaces.Box(0, 100, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._side, self._steps = int(self.np_random.integers(2)), 0
        return np.float32([40 + 20 * self._side]), {}

    def step(self, action):
        assert np.exp(np.float32(-100)) > 0, "denormals are flushed"
        self._steps += 1
        seen = np.float32([40 + 20 * self._side])
        return seen, float(action == self._side), self._steps == 8, False, {}


class Diary(gymnasium.Wrapper):
    def step(self, action):
        with open("diary", "a") as file:
            file.write(".")
        return self.env.step(action)


class Stalls(gymnasium.Wrapper):
    """Has its trainer sent SIGTERM a moment after it has begun to hang."""

    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 40:
            time.sleep(1)
            os.kill(trainers_pid(), signal.SIGTERM)
            time.sleep(1000)
        return self.env.step(action)


class Robot(gymnasium.Env):
    """Sends each move, named by its episode and step, and waits until it is carried out."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, port, line, dies_at):
        self.address, self.line, self.dies_at = ("127.0.0.1", port), line, dies_at
        self.kept = socket.create_connection(self.address) if line == "kept" else None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.steps = self.np_random.integers(2**62), 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        if self.line != "late" or self.steps > self.dies_at - 3:
            line = self.kept or socket.create_connection(self.address)
            line.sendall(f"{self.episode} {self.steps}\n".encode())
            line.recv(1)
            if not self.kept:
                line.close()
        if self.steps == self.dies_at and not os.path.exists("died"):
            open("died", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return 0, 1.0, False, self.steps == 100, {}
