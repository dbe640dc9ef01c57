"""The workers' half of tests/chaos.py."""

import os
import struct
import time

import gymnasium

# The board is a file that says what the saboteur waits for, and who got there. The traps neither
# map it nor keep it open, as their worker would then have no frozen copy.
AWAITED, CALLS_TO_PASS, CAUGHT_PID = range(3)
NOTHING, RESET, REPLAY = range(3)

settled_pid = None
"""This process, unless it is a new worker in the incident that made it."""


class Trap(gymnasium.Wrapper):
    """Lingers in a reset or a replay when asked to: most are too brief to be hit by chance.

    Its state is not in attributes, which a replay would put back.
    """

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
        global settled_pid
        with open(self._board_path, "r+b", buffering=0) as board:
            awaited, calls_to_pass, _ = struct.unpack("3q", board.read())
            if awaited == NOTHING:
                settled_pid = os.getpid()
            elif resetting if awaited == RESET else settled_pid != os.getpid():
                note(board, CALLS_TO_PASS, calls_to_pass - 1)
                if calls_to_pass <= 0:
                    note(board, CAUGHT_PID, os.getpid())
                    note(board, AWAITED, NOTHING)
                    time.sleep(0.05)


def note(board, index, value):
    os.pwrite(board.fileno(), struct.pack("q", value), 8 * index)
