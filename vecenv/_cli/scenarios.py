"""`vecenv scenarios`: list the Doom scenarios that come with ViZDoom."""

import argparse
from typing import Any


def add_parser(subparsers: Any) -> None:
    summary = "list the Doom scenarios that come with ViZDoom"
    subparsers.add_parser("scenarios", help=summary, description=summary).set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from vecenv.doom import describe_scenarios

    rows = [("ENV", "Buttons", "Seconds", "Goal"), *describe_scenarios()]
    width = max(len(row[0]) for row in rows)
    for env, buttons, seconds, goal in rows:
        print(f"{env:<{width}}  {buttons:>7}  {seconds:>7}  {goal}")
