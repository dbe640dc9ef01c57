"""PPO and A2C behind `vecenv train`, written on vecenv's public API alone."""

# ruff: noqa: E402
import importlib.util

for _package in ("torch", "tensorboard", "matplotlib"):
    if not importlib.util.find_spec(_package):
        raise ModuleNotFoundError(
            f"Training needs {_package}. Install it with: pip install 'vecenv[train]'",
            name=_package,
        )

from vecenv.train._loop import train as train
from vecenv.train._report import draw_curve as draw_curve
from vecenv.train._run import Run as Run
from vecenv.train._run import load_policy
from vecenv.train._score import Score as Score
from vecenv.train._score import random_policy as random_policy
from vecenv.train._score import score as score
from vecenv.train._score import seed_actions as seed_actions
from vecenv.train._settings import Request as Request
from vecenv.train._settings import Settings as Settings

# The other names serve the `vecenv` command, and are not public.
__all__ = ["load_policy"]
