"""Two measurements side by side."""

import math
from collections.abc import Iterator
from typing import Any

from vecenv._bench.race import ROUNDS_FOR_SPREAD
from vecenv._bench.records import Arrangement, Measurement, Quartiles
from vecenv._bench.tables import aligned, title

_HEADER = ("", "before", "after", "change", "")
_FIGURES = {"steps/s": ("steps_per_second", ",.0f"), "share of limit": ("share", ".2f")}
_NO_SPREAD = "spread unknown"


def compare(before: Measurement, after: Measurement) -> str:
    """A table for each layout that both have, and then whatever makes them unlike."""
    olds, news = ({_counts(each): each for each in side.layouts} for side in (before, after))
    if len(olds) == len(news) == 1:
        pairs = [(before.layouts[0], after.layouts[0])]
        notes = [
            f"Warning: the counts differ: {a}, then {b}." for a in olds for b in news if a != b
        ]
    else:
        pairs = [(olds[counts], news[counts]) for counts in news if counts in olds]
        notes = [
            f"Warning: only one result has {counts}, which is left out."
            for counts in olds | news
            if (counts in olds) != (counts in news)
        ]
    if not pairs:
        raise ValueError(
            f"The results have no counts in common: one has {'; '.join(olds) or 'none'}, and the "
            f"other {'; '.join(news) or 'none'}. Measure again with the same counts."
        )
    tables = [f"{title(after)}, {_counts(new)}\n{_table(old, new)}" for old, new in pairs]
    notes += [f"Warning: {difference}." for difference in _differences(before, after)]
    if any(_NO_SPREAD in table for table in tables):
        notes.append(
            f"The spread is unknown where a result has no quartiles or under {ROUNDS_FOR_SPREAD} "
            "rounds. Measure again, for more seconds."
        )
    return "\n\n".join([*tables, "\n".join(notes)]).rstrip()


def _counts(layout: Arrangement) -> str:
    return f"{layout.num_envs} envs in {layout.workers} workers"


def _table(before: Arrangement, after: Arrangement) -> str:
    rows = [_HEADER]
    for label, (key, spec) in _FIGURES.items():
        for name in after.engines:
            if name not in before.engines or (name, key) == ("limit", "share"):
                continue
            sides = before.engines[name], after.engines[name]
            old, new = (getattr(side, key) for side in sides)
            change = new / old - 1 if old else math.nan
            verdict = _verdict(*(getattr(side, f"{key}_quartiles") for side in sides))
            cells = format(old, spec), format(new, spec), f"{change:+.1%}", verdict
            rows.append((f"{name}, {label}", *cells))
    return aligned(rows)


def _verdict(before: Quartiles, after: Quartiles) -> str:
    if any(map(math.isnan, (*before, *after))):
        return _NO_SPREAD
    apart = after[0] > before[1] or after[1] < before[0]
    return "beyond the spread" if apart else "within the spread"


def _differences(before: Measurement, after: Measurement) -> Iterator[str]:
    olds, news = _conditions(before), _conditions(after)
    for name, old in olds.items():
        if old not in (None, "") and news.get(name) not in (None, "", old):
            yield f"{name} differs: {old}, then {news[name]}"
    for label, side in {"first": before, "second": after}.items():
        if not side.machine.cpu:
            yield f"the {label} result does not name its CPU or versions, which may differ"


def _conditions(result: Measurement) -> dict[str, Any]:
    machine = result.machine
    return {
        "the env": result.env,
        "the frame skip": result.frame_skip,
        "the number of threads": result.threads,
        "env_kwargs": result.env_kwargs,
        "the list of wrappers": result.wrappers,
        "the time spent measuring": result.seconds,
        "the CPU": machine.cpu,
        "the number of cores": machine.cores,
        "the system": machine.system,
        **{f"the version of {name}": version for name, version in machine.versions.items()},
    }
