"""The JSON file of results: per section, its rows and the machine that they came from."""

import contextlib
import importlib.metadata
import json
import platform
from pathlib import Path
from typing import Any

from benchmarks.section import Rows
from vecenv._base.system import usable_cores

_PACKAGES = (
    "vecenv numpy gymnasium vizdoom stable-baselines3 torch envpool ale-py mujoco pufferlib "
    "pettingzoo ray"
)


def load(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def merge(path: Path, section: str, rows: Rows) -> None:
    """Replace these rows and keep the others, unless they are from another machine."""
    results, machine = load(path), _machine()
    earlier = results.get(section, {})
    kept = earlier["rows"] if earlier.get("machine") == machine else {}
    results[section] = {"machine": machine, "rows": kept | rows}
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.tmp")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)


def describe(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"{machine['cores']} cores of {machine['cpu']}, {machine['system']}; {versions}."


def _machine() -> dict[str, Any]:
    versions = {"Python": platform.python_version()}
    for package in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "cpu": _cpu(),
        "cores": usable_cores(),
        "system": platform.system(),
        "versions": versions,
    }


def _cpu() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
