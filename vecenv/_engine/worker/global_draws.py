"""Noticing that envs on threads draw from the global generators, in whatever order they run."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Sequence

from vecenv._base.errors import name_envs
from vecenv._engine.worker.generators import raw_global_states

logger = logging.getLogger("vecenv")


class GlobalDraws:
    """Warns once for each generator. It is no error, as a client may draw only to time a retry."""

    def __init__(self, env_ids: range) -> None:
        self._env_ids = env_ids
        self._named: set[str] = set()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def noticed(self, env_ids: Sequence[int] = ()) -> Iterator[None]:
        """`env_ids` are the envs that run inside the block. By default any of them may."""
        before = raw_global_states()
        yield
        if (now := raw_global_states()) != before and len(self._env_ids) > 1:
            some = env_ids if 0 < len(env_ids) < len(self._env_ids) else self._env_ids
            self._warn([name for name in before if before[name] != now[name]], some)

    def _warn(self, names: list[str], env_ids: Sequence[int]) -> None:
        with self._lock:
            names = [name for name in names if name not in self._named]
            self._named.update(names)
        if names:
            logger.warning(
                "The global generator of %s was used by %s%s. Envs on threads take their draws "
                "in whatever order they happen to run, so a seed does not repeat the results "
                "that depend on them. Draw from self.np_random, or pass threads=1.",
                " and of ".join(names),
                "at least one of " if len(env_ids) > 1 else "",
                name_envs(env_ids),
            )
