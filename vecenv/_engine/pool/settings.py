"""The engine's keywords, checked."""

import dataclasses
import numbers
import os
import re
from collections.abc import Iterable
from typing import Any

from gymnasium.vector import AutoresetMode

from vecenv._core import system
from vecenv._core.checks import whole_number
from vecenv._core.records import StepRules
from vecenv._engine.transport.base import Transport
from vecenv._engine.transport.in_process import InProcessTransport
from vecenv._engine.transport.launch import Launcher
from vecenv._engine.transport.local import SubprocessTransport, room_for_workers

_COLUMN_NAME = re.compile(r'\w[^,;\t"\r\n]*')


@dataclasses.dataclass
class Settings:
    """docs/api.md explains each field."""

    shared_memory: bool = True
    copy: bool = True
    context: str | None = None
    observation_mode: Any = "same"
    autoreset_mode: AutoresetMode = AutoresetMode.NEXT_STEP
    max_concurrency: int | None = None
    num_workers: int | None = None
    frame_skip: int = 1
    max_pool: bool = False
    seeding: str = "gymnasium"
    env_index_offset: int = 0
    log_dir: str | os.PathLike[str] | None = None
    pin_workers: bool | None = None
    worker_timeout: float | None = None
    max_restarts: int = 0
    journal: bool = False
    info_keywords: Any = ()
    threads: int = 1
    replay: bool | str = True

    def __post_init__(self) -> None:
        self.frame_skip = whole_number("frame_skip", self.frame_skip, 1)
        self.env_index_offset = whole_number("env_index_offset", self.env_index_offset, 0)
        self.max_restarts = whole_number("max_restarts", self.max_restarts, 0)
        self.threads = whole_number("threads", self.threads, 1)
        if self.num_workers is not None:
            self.num_workers = whole_number("num_workers", self.num_workers, 0)
        if self.max_concurrency is not None:
            self.max_concurrency = whole_number("max_concurrency", self.max_concurrency, 1)
        _check_choice("seeding", self.seeding, ["gymnasium", "episode"])
        _check_choice("replay", self.replay, [True, False, "auto"])
        _check_choice("context", self.context, [None, "fork", "spawn", "forkserver"])
        if not isinstance(self.autoreset_mode, AutoresetMode):
            modes = [mode.value for mode in AutoresetMode]
            _check_choice("autoreset_mode", self.autoreset_mode, modes)
            self.autoreset_mode = AutoresetMode(self.autoreset_mode)
        if not (isinstance(self.observation_mode, tuple) and len(self.observation_mode) == 2):
            _check_choice("observation_mode", self.observation_mode, ["same", "different"])
        if self.worker_timeout is not None:
            if not (isinstance(self.worker_timeout, numbers.Real) and self.worker_timeout > 0):
                raise ValueError(
                    f"worker_timeout must be seconds above 0, or None, not {self.worker_timeout!r}."
                )
            if self.num_workers == 0:
                raise ValueError(
                    "worker_timeout needs worker processes, and num_workers=0 has none. "
                    "Leave out one of the two."
                )
        self.info_keywords = _checked_keywords(self.info_keywords)
        self.max_pool = bool(self.max_pool)
        self.journal = bool(self.journal or self.max_restarts)

    def rules(self) -> StepRules:
        return StepRules(
            self.autoreset_mode,
            self.frame_skip,
            self.max_pool,
            self.env_index_offset,
            report_starts=self.journal or self.seeding == "episode",
            keeps_episodes=self.journal,
            reset_ahead=self.max_concurrency is None,
            info_keywords=self.info_keywords,
            replay=self.replay,
        )

    def envs_at_once(self, worker: int, workers: int) -> int | None:
        """How many envs may run at once in that worker, or None if its envs have no threads.

        Where `max_concurrency` is less than one for each, the workers take turns besides.
        """
        if self.threads == 1:
            return None
        if self.max_concurrency is None:
            return self.threads
        share = len(range(worker, self.max_concurrency, workers))
        return min(max(share, 1), self.threads)

    def that_decide_results(self) -> dict[str, Any]:
        return {
            "autoreset_mode": self.autoreset_mode.value,
            "frame_skip": self.frame_skip,
            "max_pool": self.max_pool,
            "seeding": self.seeding,
            "env_index_offset": self.env_index_offset,
        }


def local_transport(num_envs: int, settings: Settings) -> Transport:
    workers = settings.num_workers
    if workers == 0:
        return InProcessTransport(num_envs, settings.shared_memory)
    launcher = Launcher(settings.context)
    if workers is None:
        workers = min(system.usable_cores(), settings.max_concurrency or num_envs, num_envs)
        workers = room_for_workers(workers, launcher) or 1
    return SubprocessTransport(
        split_evenly(range(num_envs), workers),
        launcher,
        shared_memory=settings.shared_memory,
        pin=settings.pin_workers,
        worker_timeout=settings.worker_timeout,
    )


def split_evenly(whole: range, parts: int) -> list[range]:
    """Split it into at most `parts` ranges, none empty, whose lengths differ by at most one."""
    parts = min(parts, len(whole))
    bounds = [-(-len(whole) * part // parts) for part in range(parts + 1)]
    return [whole[bounds[part] : bounds[part + 1]] for part in range(parts)]


def _checked_keywords(keywords: Any) -> tuple[str, ...]:
    """They become the names of columns in a CSV file."""
    several = isinstance(keywords, Iterable) and not isinstance(keywords, str)
    listed = list(keywords) if several else [keywords]
    for keyword in listed:
        if not (isinstance(keyword, str) and _COLUMN_NAME.fullmatch(keyword)):
            raise ValueError(
                f"info_keywords has {keyword!r}. Each must be a string that begins with a letter, "
                "a digit or _, and holds no comma, semicolon, tab, quote or line break."
            )
        if keyword.strip().lower() in ("r", "l", "t"):
            raise ValueError(
                f"info_keywords has {keyword!r}, which names a standard column of monitor files. "
                "Give that entry another name in the info."
            )
    return tuple(dict.fromkeys(listed))


def _check_choice(name: str, value: Any, choices: list[Any]) -> None:
    if not isinstance(value, str | bool | None) or value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}.")
