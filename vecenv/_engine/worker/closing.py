"""Closing a worker's envs, each once, even if one of them blocks or raises."""

import logging
import threading

from vecenv._base.errors import reraise_interrupt
from vecenv._engine.worker.env import ManagedEnv


def close_one(waiting: dict[int, ManagedEnv], env_id: int) -> None:
    try:
        if env := waiting.pop(env_id, None):
            env.wrapped.close()
    except Exception as error:
        reraise_interrupt(error)
        logging.getLogger("vecenv").warning(
            "Env %d raised an error in close().", env_id, exc_info=True
        )


def close_all(waiting: dict[int, ManagedEnv], patience: float) -> None:
    """Close in this thread, as windows and GL contexts need. If that stalls, others take over.

    Each env leaves `waiting` as its turn comes, so that after an interrupt the rest can follow.
    """
    finished = threading.Event()

    def close_waiting() -> None:
        for env_id in list(waiting):
            close_one(waiting, env_id)

    def relieve() -> None:
        left = len(waiting)
        while not finished.wait(patience) and waiting:
            if len(waiting) >= left - 1:
                helpers.append(threading.Thread(target=close_waiting, daemon=True))
                helpers[-1].start()
            left = len(waiting)

    helpers: list[threading.Thread] = []
    watcher = threading.Thread(target=relieve, daemon=True)
    try:
        watcher.start()
    except RuntimeError:  # The interpreter is shutting down, and starts no more threads.
        close_waiting()
        return
    try:
        close_waiting()
    finally:
        finished.set()
    watcher.join()
    for helper in helpers:
        helper.join()
