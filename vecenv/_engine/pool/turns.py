"""Which calls the pool takes right now."""

import multiprocessing
from typing import NoReturn

from gymnasium.error import (
    AlreadyPendingCallError,
    ClosedEnvironmentError,
    NoAsyncCallError,
    ResetNeeded,
)

from vecenv._base.errors import VecEnvError

IDLE = "idle"
STEP, RESET, CALL = "step", "reset", "call"
"""Waiting for the `_wait` half of this call."""
BROKEN, CALL_BROKEN = "broken", "call broken"
"""Set while a call works and cleared when it is done, so they remain if anything interrupts it."""
CLOSED = "closed"


class FailedEngine(VecEnvError, ResetNeeded):
    """`step` after a failure."""


def refuse(name: str, turn: str) -> NoReturn:
    """Say why `name` cannot start now."""
    if turn == CLOSED:
        raise ClosedEnvironmentError(f"Cannot {name}: these envs are closed.")
    if turn in (BROKEN, CALL_BROKEN):
        raise FailedEngine(
            f"Cannot {name}: an earlier call failed or was interrupted, and left the envs half "
            "way. Call reset() on all of them first."
        )
    finish = "recv" if turn == "send" else f"{turn}_wait"
    raise AlreadyPendingCallError(
        f"Cannot {name} while a {turn} is pending. Call {finish}() or reset() first.", turn
    )


def refuse_wait(awaited: str, turn: str) -> NoReturn:
    if turn in (CLOSED, BROKEN):
        refuse(f"{awaited}_wait", turn)
    raise NoAsyncCallError(f"{awaited}_wait() needs a {awaited}_async() before it.", awaited)


def timed_out(name: str, timeout: float | None) -> NoReturn:
    raise multiprocessing.TimeoutError(
        f"{name}() timed out after {timeout} s. The envs are still at work: call it again."
    )


def already_sent(envs: str) -> AlreadyPendingCallError:
    return AlreadyPendingCallError(
        f"Cannot send to {envs}, still in flight. Send only to envs that recv() has returned.",
        "send",
    )


def check_in_flight(wanted: int, in_flight: int) -> None:
    if not in_flight:
        raise NoAsyncCallError("recv() needs a send() before it: no env is in flight.", "send")
    if wanted > in_flight:
        raise ValueError(
            f"recv() was asked for {wanted} rows, but only {in_flight} envs are in flight. "
            "Send to more envs first, or lower batch_size."
        )
