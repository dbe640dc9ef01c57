"""What a server needs of the process that it runs in. Each transport provides both hosts."""

from collections.abc import Callable
from typing import Any, NamedTuple

from vecenv._core.sandbox import Reach
from vecenv._engine.worker.threads import OnError

InFork = Callable[[Callable[[], Any], Reach], Any]
"""Gives the result of work that it does in a throwaway fork, or raises `ForkFailed`."""


class ForkFailed(Exception):
    """A throwaway fork gave no result.

    Unless it `crashed` or `reached_out`, it got stuck, or would not have held all of the worker.
    """

    def __init__(self, crashed: bool = False, reached_out: bool = False) -> None:
        self.crashed, self.reached_out = crashed, reached_out


class ProcessHost(NamedTuple):
    """What going back in time needs of the worker's process."""

    in_fork: InFork
    way_out: Callable[[bool], str]
    """Names something that the envs hold, and that leads outside. The argument allows engines."""


class ThreadHost(NamedTuple):
    """What a server needs of its process if its envs are to run on threads."""

    prepare: Callable[[int], Any]
    """Readies the process for so many, and gives the memory for their table."""
    send: Callable[[bytes], None]
    fail: OnError
    """These two answer for an env that steps alone, from its thread."""
