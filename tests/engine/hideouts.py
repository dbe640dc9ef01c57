"""Places where an env can keep state that is no plain attribute, or hardly looks like one."""

import collections
import functools
import itertools
import os
import random
import sys
import threading
import time
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

RNG, CALLS, STATS, CACHE = np.random.default_rng(0), 0, {"steps": 0}, {}
HISTORY = []
TICKETS, TABLE, DIFFICULTY = itertools.count(), None, 1
IS_READY, LOCK, OWNER = False, None, 0


class Dealer:
    dealt = 0


class Hiding(gymnasium.Env):
    """It pays what its `kinds` give: at each step, or once late in the episode for each reset."""

    observation_space, action_space = spaces.Discrete(200), spaces.Discrete(3)
    rival_moves, visits = spaces.Discrete(100, seed=0), 0
    window: ClassVar = collections.deque(maxlen=300)
    seen: ClassVar = collections.Counter()
    _restore_point_every_episode = True

    def __init__(self, kinds, at_reset=False, length=9):
        self.kinds, self.at_reset, self.length = kinds, at_reset, length
        self.moves, self.kept = spaces.Discrete(100, seed=1), set(range(40))
        self.ticks, self.lock, self.last = itertools.count(), threading.Lock(), 0
        if "tensor_that_shows_late" in kinds:
            self.stock = sys.modules["torch"].tensor(200.0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cells = 0, {(x, y) for x in range(8) for y in range(8)}
        self.names = {f"room {number}" for number in range(30)}
        if "iterator_of_the_episode" in self.kinds:
            self.winds = iter(self.np_random.integers(9, size=999).tolist())
        self.goals = spaces.Box(0, 1 + self.np_random.random(), (1,), seed=int(self.draw()))
        self.prize = self.value() if self.at_reset else 0
        return 0, {}

    def step(self, action):
        self.t += 1
        over = self.t == self.length
        reward = self.prize * over if self.at_reset else self.value()
        self.last = action
        return self.t, reward + action, over, False, {}

    def draw(self):
        return self.np_random.integers(1000)

    def value(self):
        return sum(float(KINDS[kind](self)) for kind in self.kinds)

    def set_difficulty(self, difficulty):
        global DIFFICULTY
        DIFFICULTY = difficulty


def pick_a_cell(env):
    cell = list(env.cells)[env.draw() % len(env.cells)]
    env.cells ^= {cell, (int(env.draw()), 0)}
    env.cells.add((9, 9))
    return 8 * cell[0] + cell[1]


def pop_and_refill(env):
    env.kept.add(int(env.draw()) % 64)
    taken = env.kept.pop()
    env.kept.add(taken // 2)
    return taken


def pick_a_name(env):
    env.names ^= {f"room {env.draw() % 40}"}
    return int(next(iter(env.names))[5:])


def count_calls(_):
    global CALLS
    CALLS += 1
    return CALLS


def count_in_a_dict(_):
    STATS["steps"] += 1
    return STATS["steps"]


def count_on_the_class(env):
    type(env).visits += 1
    return env.visits


def count_on_another_class(_):
    Dealer.dealt += 1
    return Dealer.dealt


def count_visits(env):
    env.seen[env.t] += 1
    return env.seen[env.t]


def log_the_step(env):
    global CALLS
    CALLS += 1
    HISTORY.append(f"step {next(env.ticks)} of {CALLS}")
    return 0


def fill_the_window(env):
    env.window.append(env.t)
    return len(env.window) == env.window.maxlen


def use_up_the_stock(env):
    env.stock -= 1
    return env.stock > 0


def look_up(env):
    return CACHE.setdefault(number := int(env.draw()), number**2)


def load_once(env):
    global TABLE
    TABLE = TABLE or [*range(5, 1005)]
    return TABLE[env.draw()]


def use_a_resource(_):
    global IS_READY, LOCK, OWNER
    if not IS_READY:
        IS_READY, LOCK, OWNER = True, threading.Lock(), os.getpid()
    with LOCK:
        return os.getpid() == OWNER


def time_itself(env):
    env.stepped_at = time.perf_counter()
    return 0


PLAIN = {
    "own_generator": Hiding.draw,
    "last_action": lambda env: env.last,
    "set_of_cells": pick_a_cell,
    "lasting_set": pop_and_refill,
    "set_of_names": pick_a_name,
    "own_space": lambda env: env.moves.sample(),
    "new_space": lambda env: env.goals.sample()[0],
}
"""Plain attributes."""
HARMLESS = {
    "iterator_of_the_episode": lambda env: next(env.winds),
    "cache": look_up,
    "table_loaded_once": load_once,
    "counters_for_logs": log_the_step,
    "clock_for_logs": time_itself,
    "setting": lambda _: DIFFICULTY,
}
"""A restore is exact, though a look at the attributes cannot tell."""
SHARED = {
    "module_generator": lambda _: RNG.random(),
    "module_counter": count_calls,
    "module_counter_that_shows_late": lambda env: count_calls(env) // 300,
    "module_counter_that_shows_rarely": lambda env: count_calls(env) % 250 == 0,
    "module_dict": count_in_a_dict,
    "module_dict_that_shows_late": lambda env: count_in_a_dict(env) > 300,
    "class_window_that_shows_late": fill_the_window,
    "class_counter": count_on_the_class,
    "other_class_counter": count_on_another_class,
    "class_dict": count_visits,
    "class_space": lambda env: env.rival_moves.sample(),
    "numpy": lambda _: np.random.random(),
    "random": lambda _: random.random(),
    "torch": lambda _: sys.modules["torch"].rand(()),
}
"""A restore is exact if each env has a worker of its own."""
LOST = {
    "lasting_iterator": lambda env: next(env.ticks),
    "lasting_iterator_that_shows_late": lambda env: next(env.ticks) // 300,
    "tensor_that_shows_late": use_up_the_stock,
    "module_iterator": lambda _: next(TICKETS),
    "clock": lambda _: time.perf_counter(),
}
"""No restore is exact."""
KINDS = PLAIN | HARMLESS | SHARED | LOST


def hiding(*kinds, **options):
    return functools.partial(Hiding, kinds, **options)
