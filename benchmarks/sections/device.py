"""A stand-in for a GPU: training while a network sleeps, as a device's caller would."""

import contextlib
import io
import time
from statistics import median
from typing import Any

from benchmarks.section import Job, Options, Rows, number, table

_ENV = "doom/defend_the_center"
_WARM_UPDATES, _TIMED_UPDATES, _ROUNDS = 2, 6, 3
_POLICIES = {
    # Its default sampling, and its seconds for each row that it plays and that it learns from.
    "Small": ("workers", 20e-6, 50e-6),
    "Large": ("overlap", 100e-6, 150e-6),
}


def jobs(options: Options) -> list[Job]:
    return [measure]


def measure(options: Options) -> Rows:
    rows = {}
    for name, (sampling, *costs) in _POLICIES.items():
        rounds = [
            [_steps_per_second(f"{name}-{way}-{at}", way, *costs) for way in ("central", sampling)]
            for at in range(_ROUNDS)
        ]
        in_turns, at_once = map(median, zip(*rounds, strict=True))
        gain = median(new / old for old, new in rounds)
        rows[name] = {"sampling": sampling, "in_turns": in_turns, "at_once": at_once, "gain": gain}
    return rows


def _steps_per_second(run: str, sampling: str, playing: float, learning: float) -> float:
    import torch
    from torch import Tensor, nn

    from vecenv.train import train

    class Sleeper(nn.Module):
        """It computes next to nothing. A compiled copy, which plays on the CPU, does not sleep."""

        def __init__(self, observation_space: Any) -> None:
            super().__init__()

        def forward(self, screens: Tensor) -> Tensor:
            if not torch.jit.is_tracing():
                time.sleep(len(screens) * (learning if self.training else playing))
            return screens[:, 0, 0, :8].float() / 255

    updates: list[tuple[float, int]] = []

    def note(figures: dict[str, Any]) -> bool:
        updates.append((time.perf_counter(), figures["steps"]))
        return len(updates) == _WARM_UPDATES + _TIMED_UPDATES

    settings = {"optimizer": "adam", "hidden_size": 16, "score_episodes": 1, "video_seconds": 0}
    settings |= {"sampling": sampling, "compile": sampling == "workers"}
    with contextlib.redirect_stderr(io.StringIO()):
        train(_ENV, run, network=Sleeper, on_update=note, **settings)
    (began, first), (ended, last) = updates[_WARM_UPDATES - 1], updates[-1]
    return (last - first) / (ended - began)


def report(rows: Rows) -> str:
    lines = [
        [name, number(r["in_turns"]), r["sampling"], number(r["at_once"]), f"{r['gain']:.2f} x"]
        for name, r in rows.items()
    ]
    return table(["Policy", "Steps/s in turns", "Default", "Steps/s", "Gain"], lines)
