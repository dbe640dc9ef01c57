"""Measure sections of the benchmark, merge them into a JSON file, and print them as Markdown."""

import argparse
import dataclasses
import importlib
import os
import shutil
import sys
import time
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks import results
from benchmarks.engines import ENGINES
from benchmarks.isolation import run_isolated
from benchmarks.section import Options, report_figures
from benchmarks.turbo import PEER, why_unusable
from benchmarks.workloads import DEFAULT_WORKLOADS, WORKLOADS

SECTIONS = (
    "throughput",
    "footprint",
    "recovery",
    "snapshots",
    "sb3",
    "training",
    "device",
    "sampling",
    "rollouts",
    "resets",
    "waiting",
    "doom",
    "scaling",
    "contention",
    "multiagent",
    "matches",
    "cluster",
)
_ON_REQUEST = ("scores",)
_HERE = Path(__file__).parent


def main() -> int:
    arguments = _parse_arguments()
    options = Options(
        arguments.rounds, arguments.workloads, arguments.engines, arguments.turbo_python
    )
    names = arguments.sections or SECTIONS
    failed = (
        [] if arguments.saved else [n for n in names if not _measure(n, options, arguments.out)]
    )
    saved = results.load(arguments.out)
    _print_report({name: saved[name] for name in names if name in saved})
    if arguments.chart:
        from benchmarks.chart import draw

        if "throughput" not in saved:
            sys.exit(f"{arguments.out} has nothing to draw. Run the throughput section first.")
        draw(saved["throughput"], arguments.chart)
    if failed:
        print(f"These sections failed in part or in full: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "sections",
        nargs="*",
        metavar="SECTION",
        help=f"default: {' '.join(SECTIONS)}; only on request: {' '.join(_ON_REQUEST)}",
    )
    add("-w", "--workloads", nargs="+", choices=WORKLOADS, default=DEFAULT_WORKLOADS)
    add("-e", "--engines", nargs="+", choices=ENGINES, default=list(ENGINES), help="in throughput")
    add("-r", "--rounds", type=int, default=15, help="slices of 0.3 s per engine; default: 15")
    add("-o", "--out", type=Path, default=_HERE / "results.json", help="the JSON file")
    add(
        "--turbo-python",
        metavar="PATH",
        type=_interpreter_with_peer,
        help=f"a Python that has {PEER}, for the doom section to race",
    )
    add("--saved", action="store_true", help="report from the JSON file, without measuring")
    add(
        "--chart",
        nargs="?",
        type=Path,
        const=_HERE.parent / "docs" / "images" / "benchmark.png",
        help="draw the throughput chart; default place: docs/images/benchmark.png",
    )
    arguments = parser.parse_args()
    known = (*SECTIONS, *_ON_REQUEST)
    if unknown := [name for name in arguments.sections if name not in known]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(known)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.saved and not arguments.out.exists():
        parser.error(f"{arguments.out} does not exist; run without --saved to measure")
    return arguments


def _interpreter_with_peer(name: str) -> str:
    # Jobs run in another folder. Links stay: following one would leave its virtual environment.
    python = os.path.abspath(shutil.which(name) or os.path.expanduser(name))
    if problem := why_unusable(python):
        raise argparse.ArgumentTypeError(problem)
    return python


def _section(name: str) -> ModuleType:
    return importlib.import_module(f"benchmarks.sections.{name}")


def _measure(name: str, options: Options, out: Path) -> bool:
    complete = True
    measured = results.from_this_machine(results.load(out).get(name, {}))
    options = dataclasses.replace(options, measured=[*measured])
    for job in _section(name).jobs(options):
        began = time.monotonic()
        try:
            rows = run_isolated(job, options)
        except Exception:
            traceback.print_exc()
            complete = False
            continue
        results.merge(out, name, rows)
        print(f"[{time.monotonic() - began:3.0f} s] {name}: {next(iter(rows))}", file=sys.stderr)
    return complete


def _print_report(sections: dict[str, Any]) -> None:
    machine = None
    for name, saved in sections.items():
        module = _section(name)
        if saved["machine"] != machine:
            machine = saved["machine"]
            print(f"Measured on {results.describe(machine)}\n")
        title = (module.__doc__ or name).splitlines()[0].rstrip(".")
        print(f"## {title}\n\n{getattr(module, 'report', report_figures)(saved['rows'])}\n")


if __name__ == "__main__":
    sys.exit(main())
