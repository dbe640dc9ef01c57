"""PPO and A2C on any envs. `vecenv train` is a layer over it."""

import importlib.util
from typing import TYPE_CHECKING

from vecenv._core.imports import loading_on_first_use

for _package in ("torch", "tensorboard", "matplotlib"):
    if not importlib.util.find_spec(_package):
        raise ModuleNotFoundError(
            f"Training needs {_package}. Install it with: pip install 'vecenv[train]'",
            name=_package,
        )

if TYPE_CHECKING:
    from vecenv.train._export import export_policy as export_policy
    from vecenv.train._learning.extensions import Extension
    from vecenv.train._play import TrainedAgent as TrainedAgent
    from vecenv.train._play import load_envs, load_policy
    from vecenv.train._runs.score import Score
    from vecenv.train._runs.score import in_digits as in_digits
    from vecenv.train._runs.score import json_without_nan as json_without_nan
    from vecenv.train._runs.score import score_lines as score_lines
    from vecenv.train._runs.score import score_to_json as score_to_json
    from vecenv.train._setup.settings import checked_overrides as checked_overrides
    from vecenv.train._setup.settings import settings_help as settings_help
    from vecenv.train._train import TrainResult, train

__all__ = ["Extension", "Score", "TrainResult", "load_envs", "load_policy", "train"]

# Workers import this package for its wrappers, and should not pay for torch. The names that are
# not in `__all__` serve the `vecenv` command, and are not public.
_HOMES = {
    "Extension": "_learning.extensions",
    "TrainedAgent": "_play",
    "Score": "_runs.score",
    "TrainResult": "_train",
    "checked_overrides": "_setup.settings",
    "export_policy": "_export",
    "in_digits": "_runs.score",
    "json_without_nan": "_runs.score",
    "load_envs": "_play",
    "load_policy": "_play",
    "score_lines": "_runs.score",
    "score_to_json": "_runs.score",
    "settings_help": "_setup.settings",
    "train": "_train",
}
__getattr__ = loading_on_first_use(__name__, _HOMES)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
