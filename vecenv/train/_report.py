"""How a run is going: its recent episodes, the progress line, TensorBoard and the curve."""

import shutil
import sys
import time
from typing import Any

import numpy as np

from vecenv import EpisodeStats
from vecenv.train._run import Run
from vecenv.train._score import other_extras, own_returns

_RECENT_EPISODES = 100
_POINTS_ON_CURVE = 1000


class History:
    """Plain lists, which a save holds as they are."""

    def __init__(self) -> None:
        self.recent: dict[str, list[float]] = {"return": [], "length": []}
        self.curve: list[list[float]] = []
        """Steps, and the recent mean return at that point."""

    def add(self, stats: EpisodeStats, steps: int, all_steps: int) -> None:
        # Workers report in any order.
        order = np.argsort(stats.env_ids, kind="stable")
        figures = {"return": own_returns(stats.returns, stats.extras), "length": stats.lengths}
        for name, values in (figures | other_extras(stats.extras)).items():
            kept = self.recent.get(name, []) + values[order].tolist()
            self.recent[name] = kept[-max(_RECENT_EPISODES, len(order)) :]
        is_due = not self.curve or steps - self.curve[-1][0] >= all_steps / _POINTS_ON_CURVE
        if stats.episodes and is_due:
            self.curve.append([steps, self.means()["return"]])

    def means(self) -> dict[str, float]:
        return {name: sum(values) / len(values) for name, values in self.recent.items() if values}

    @property
    def is_settled(self) -> bool:
        """Whether there are enough episodes that a high mean is no luck."""
        return len(self.recent["return"]) >= _RECENT_EPISODES


class Progress:
    """One line that is rewritten in a terminal, and a line now and then in a log."""

    def __init__(self, run: Run, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # Policies need not load it.

        # After a kill, the events since the last save are dropped.
        self._events = SummaryWriter(str(run.folder / "tensorboard"), purge_step=first_step + 1)
        self._total, self._first_step = run.settings.steps, first_step
        self._began = time.monotonic()
        self._is_terminal = sys.stderr.isatty()
        self._line, self._shown_at, self._is_shown = "", -np.inf, True

    def show(self, steps: int, means: dict[str, float], losses: dict[str, float]) -> None:
        now = time.monotonic()
        rate = (steps - self._first_step) / (now - self._began)
        groups = {"episode": means, "train": {**losses, "steps_per_second": rate}}
        for group, figures in groups.items():
            for name, value in figures.items():
                self._events.add_scalar(f"{group}/{name}", value, steps)
        figures_text = "".join(f"  {name} {value:.4g}" for name, value in means.items())
        self._line = f"{steps:,}/{self._total:,} steps  {rate:,.0f} steps/s{figures_text}"
        self._is_shown = False
        if now - self._shown_at >= (0.25 if self._is_terminal else 10):
            self._print()

    def close(self) -> None:
        if not self._is_shown:
            self._print()
        if self._is_terminal:
            print(file=sys.stderr)
        self._events.close()

    def _print(self) -> None:
        fitting = self._line[: shutil.get_terminal_size().columns - 1]
        text = f"\r{fitting}\x1b[K" if self._is_terminal else f"{self._line}\n"
        print(text, end="", file=sys.stderr, flush=True)
        self._shown_at, self._is_shown = time.monotonic(), True


def draw_curve(run: Run, curve: list[list[float]], random_return: float) -> None:
    """From the saved history, since after a kill the monitor files hold some episodes twice."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes: Any = figure.add_subplot(xlabel="Agent steps", ylabel="Return")
    axes.plot(*zip(*curve, strict=True), label=f"Mean of {_RECENT_EPISODES} training episodes")
    axes.axhline(random_return, color="gray", linestyle="--", label="Random play")
    axes.set_title(run.request.env, parse_math=False)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend()
    figure.savefig(run.folder / "curve.png", dpi=130)
