"""The JSON file of results: per section, its rows and the machine that they came from."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.section import Rows
from vecenv._bench.records import this_machine


def load(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def from_this_machine(saved: dict[str, Any]) -> Rows:
    """The rows of one saved section, unless they were measured elsewhere."""
    return saved["rows"] if saved.get("machine") == asdict(this_machine()) else {}


def merge(path: Path, section: str, rows: Rows) -> None:
    """Replace these rows and keep the others, unless they are from another machine."""
    results = load(path)
    kept = from_this_machine(results.get(section, {}))
    results[section] = {"machine": asdict(this_machine()), "rows": kept | rows}
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.tmp")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)


def describe(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"{machine['cores']} cores of {machine['cpu']}, {machine['system']}; {versions}."
