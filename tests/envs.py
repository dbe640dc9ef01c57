"""Small envs that misbehave on request."""

import copy
import ctypes
import functools
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


def cartpole():
    return gymnasium.make("CartPole-v1")


def factories(kind, count, **options):
    return [functools.partial(kind, **options)] * count


class Counter(gymnasium.Env):
    """Observes (episode, step), pays 1 a step, and reuses one array and one info dict."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = spaces.Box(0, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(1000)

    def __init__(self, length=3, render_mode=None, truncates=False):
        self.length, self.render_mode, self.truncates = length, render_mode, truncates
        self.state = np.zeros(2, np.float32)
        self.info = {}
        self.seeds, self.options = [], []
        self.steps_taken = 0
        self.pay = 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.options.append(copy.deepcopy(options))
        self.state[:] = self.state[0] + 1, 0
        self.info["step"] = 0
        return self.state, self.info

    def step(self, action):
        self.steps_taken += 1
        self.state[1] += 1
        self.info["step"] = int(self.state[1])
        over = self.state[1] >= self.length
        return self.state, self.pay, over and not self.truncates, over and self.truncates, self.info

    def render(self):
        return np.full((4, 6, 3), self.state[1] + 1, np.uint8)

    def run(self, function):
        return function(self)


class Sleeper(Counter):
    """Sleeps for as many milliseconds as its action says."""

    def step(self, action):
        began = time.monotonic()
        time.sleep(action / 1000)
        return *super().step(action)[:4], {"began": began, "ended": time.monotonic()}


class Chatty(Counter):
    log = logging.getLogger("my_env")

    def step(self, action):
        self.log.debug("hidden")
        self.log.info("step %d", self.state[1], extra={"lock": threading.Lock(), "at": (1, 2)})
        while action == 999:
            self.log.info("still waiting")
        return super().step(action)

    def close(self):
        try:
            raise KeyError("port")
        except KeyError:
            self.log.exception("closing")


class Random(gymnasium.Env):
    """Any spaces. Everything that it returns depends on its generator and its actions."""

    def __init__(self, observation_space, action_space=None):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = action_space or spaces.Discrete(3)
        self.scale = 1.0

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {"options": repr(options), "draw": self.np_random.random()}

    def step(self, action):
        draw = self.np_random.random()
        info = {"draw": draw, "half": np.float32(draw / 2), "high": draw > 0.5}
        if draw < 0.6:
            info |= {"action": repr(action), "nested": {"pair": np.array([draw, 1]), "n": 3}}
        if draw < 0.3:
            info |= {"flag": np.bool_(True), "none": None, "list": [draw]}
        ends = self.np_random.random(2) < 0.15
        return self.observe(), self.scale * draw, ends[0], ends[1], {} if draw > 0.9 else info


class Scripted(gymnasium.Env):
    """Returns what it is given."""

    def __init__(self, observation_space=None, action_space=None, observation=0, info=None):
        self.observation_space = observation_space or spaces.Discrete(2)
        self.action_space = action_space or spaces.Discrete(2)
        self.observation, self.info, self.reward = observation, info or {}, 0.0
        self.actions = []

    def reset(self, *, seed=None, options=None):
        return self.observation, self.info

    def step(self, action):
        self.actions.append(action)
        return self.observation, self.reward, False, False, self.info


class Frames(gymnasium.Env):
    """Large observations, filled with the number of steps so far."""

    observation_space = spaces.Dict(
        screen=spaces.Box(0, 255, (120, 160, 3), np.uint8), clock=spaces.Discrete(256)
    )
    action_space = spaces.Discrete(2)

    def observe(self):
        return {"screen": np.full((120, 160, 3), self.clock, np.uint8), "clock": self.clock}

    def reset(self, *, seed=None, options=None):
        self.clock = 0
        return self.observe(), {}

    def step(self, action):
        self.clock = (self.clock + 1) % 256
        return self.observe(), 0.0, False, False, {}


class Unpicklable(Exception):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock = threading.Lock()


class TwoArguments(Exception):
    def __init__(self, left, right):
        super().__init__(f"{left} against {right}")


def hang():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while True:
        ctypes.PyDLL(None).sleep(1000)  # PyDLL keeps the GIL.


def misbehave(how):
    match how:
        case "raise":
            raise KeyError("on purpose")
        case "unpicklable":
            raise Unpicklable
        case "arguments":
            raise TwoArguments(1, 2)
        case "unicode":
            b"\xff".decode()
        case "exit":
            sys.exit(3)
        case "_exit":
            os._exit(4)
        case "segfault":
            ctypes.string_at(0)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "orphan":
            if not os.fork():  # The fork holds every pipe open.
                time.sleep(100)
            os._exit(5)
        case "spin":
            sum(range(10**12))  # It keeps the GIL too.
        case "hang":
            hang()


class Faulty(gymnasium.Wrapper):
    """Misbehaves in "build", or at the given call of "reset" or "step".

    With a `marker` file it does so only `times` times, however often it is rebuilt.
    """

    def __init__(self, env, how, where="step", at=1, marker=None, times=1):
        super().__init__(env)
        self.how, self.where, self.at, self.marker, self.times = how, where, at, marker, times
        self.calls = 0
        self.maybe_fail("build")

    def maybe_fail(self, where):
        if where != self.where:
            return
        self.calls += 1
        if self.calls != self.at:
            return
        if self.marker:
            with open(self.marker, "a") as file:
                if file.tell() >= self.times:
                    return
                file.write("x")
        misbehave(self.how)

    def reset(self, **keywords):
        self.maybe_fail("reset")
        return self.env.reset(**keywords)

    def step(self, action):
        self.maybe_fail("step")
        return self.env.step(action)


def with_fault(make, count, env_id, how, **when):
    made = [make] * count
    made[env_id] = lambda: Faulty(make(), how, **when)
    return made


class Closer(Counter):
    """Has a child process, and notes each `close` in a file."""

    def __init__(self, note, how=None):
        super().__init__()
        self.note, self.how = note, how
        self.child = subprocess.Popen(["sleep", "100"]).pid

    def close(self):
        with Path(self.note).open("a") as file:
            file.write("closed ")
        if self.how == "block":
            time.sleep(100)
        misbehave(self.how)


def play(envs, steps, seed=0, reset=True):
    """Everything that `envs` returns for a seeded reset and seeded actions."""
    results = [envs.reset(seed=seed)] if reset else []
    envs.action_space.seed(seed)
    return results + [envs.step(envs.action_space.sample()) for _ in range(steps)]
