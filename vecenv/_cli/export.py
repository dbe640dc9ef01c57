"""`vecenv export`: write a trained agent as an ONNX file."""

import argparse
from pathlib import Path
from typing import Any


def add_parser(subparsers: Any) -> None:
    summary = "write a trained agent's greedy policy as an ONNX file"
    parser = subparsers.add_parser("export", help=summary, description=summary)
    add = parser.add_argument
    add("folder", metavar="RUN", help="the --out folder of vecenv train")
    add("--out", type=Path, required=True, metavar="FILE", help="such as policy.onnx")
    add("--weights", choices=("latest", "best"), default="latest", help="default: latest")
    add("--network", metavar="MODULE:CLASS", help="the run's own, if that has no importable name")
    add("--agent", metavar="NAME", help="whose policy, if the run's agents have several")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from vecenv.train import export_policy

    usage = export_policy(
        arguments.folder, arguments.out, arguments.weights, arguments.network, arguments.agent
    )
    print(f"Wrote {arguments.out}\n{usage}")
