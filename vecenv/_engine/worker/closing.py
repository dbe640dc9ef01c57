"""Closing a worker's envs, each once, even if one of them blocks or raises."""

import collections
import logging
import threading

from vecenv._engine.worker.member import Member


def close_all(members: list[Member], patience: float) -> None:
    """Close in this thread, as windows and GL contexts need. If that stalls, others take over."""
    waiting = collections.deque(members)
    finished = threading.Event()

    def close_waiting() -> None:
        while True:
            try:
                member = waiting.popleft()
            except IndexError:
                return
            try:
                member.env.close()
            except Exception:
                logging.getLogger("vecenv").warning(
                    "Env %d raised an error in close().", member.env_id, exc_info=True
                )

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
    close_waiting()
    finished.set()
    watcher.join()
    for helper in helpers:
        helper.join()
