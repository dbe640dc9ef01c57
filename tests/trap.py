"""The workers' half of tests/chaos.py."""

import functools
import os
import time

import gymnasium
import numpy as np

# The board is a file that the saboteur and the traps map: what it waits for, and who got there.
AWAITED, CALLS_TO_PASS, CAUGHT_PID = range(3)
NOTHING, RESET, REPLAY = range(3)


@functools.cache
def board_at(path):
    return np.memmap(path, np.int64).view(np.ndarray)


class Trap(gymnasium.Wrapper):
    """Lingers in a reset or a replay when asked to: most are too brief to be hit by chance.

    Its state is not in attributes, which a replay would put back.
    """

    settled_pid = None
    """This process, unless it is a new worker in the incident that made it."""

    def __init__(self, env, board_path):
        super().__init__(env)
        self._board_path = board_path

    def reset(self, **arguments):
        self._linger(resetting=True)
        return self.env.reset(**arguments)

    def step(self, action):
        self._linger(resetting=False)
        return self.env.step(action)

    def _linger(self, resetting):
        board = board_at(self._board_path)
        if board[AWAITED] == NOTHING:
            Trap.settled_pid = os.getpid()
        elif resetting if board[AWAITED] == RESET else Trap.settled_pid != os.getpid():
            board[CALLS_TO_PASS] -= 1
            if board[CALLS_TO_PASS] < 0:
                board[CAUGHT_PID] = os.getpid()
                board[AWAITED] = NOTHING
                time.sleep(0.05)
