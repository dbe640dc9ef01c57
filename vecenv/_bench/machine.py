"""The hardware and the versions that a measurement came from."""

import contextlib
import importlib.metadata
import platform
from pathlib import Path
from typing import NamedTuple

from vecenv._base.system import usable_cores

_PACKAGES = (
    "vecenv numpy gymnasium vizdoom stable-baselines3 torch envpool ale-py mujoco pufferlib "
    "pettingzoo ray"
)


class Machine(NamedTuple):
    cpu: str
    cores: int
    system: str
    versions: dict[str, str]


def this_machine() -> Machine:
    versions = {"Python": platform.python_version()}
    for package in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return Machine(_cpu(), usable_cores(), platform.system(), versions)


def _cpu() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
