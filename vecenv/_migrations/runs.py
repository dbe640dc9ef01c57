"""Bringing runs of earlier releases up to the present version, with the very same network."""

import math
from typing import Any

from vecenv._core import literals
from vecenv._core.literals import texts_of

_SMALLEST_IMAGE_SIDE = 12
_SETTINGS_OF_VERSION_2 = {
    "preset_env_kwargs": True,
    "atari_preprocessing": False,
    "masks": False,
    "info_keywords": [],
    "worker_timeout": 0,
    "read_as": {},
    "initial_std": math.exp(-0.5),
    "clip_rewards": False,
    "activation": "tanh",
    "anneal_entropy": False,
    "env_threads": 1,
    "self_play": False,
    "opponents": 10,
    "opponent_share": 0.5,
    "opponent_steps": 10_000,
}


_SETTINGS_OF_VERSION_3 = {
    "compile": False,
    "precision": "float32",
    "optimizer": "adam",
    "teams": "spaces",
    "replay": "auto",
    "preset": "",
    "privileged": [],
    "eval_steps": 0,
    "auto_shaping": False,
}
"""These two have the settings that a version added, with the values that earlier runs had."""


def upgraded_run(saved: dict[str, Any], version: int) -> dict[str, Any]:
    """The content of a `run.json`."""
    for upgrade in (_from_version_1, _from_version_2)[version - 1 :]:
        saved = upgrade(saved)
    return saved


def _from_version_2(saved: dict[str, Any]) -> dict[str, Any]:
    request, settings = saved["request"], saved["settings"]
    overrides = dict(request["overrides"])
    if overrides.pop("env_kwargs", None) is not None:
        overrides["preset_env_kwargs"] = False
    wrapped = {"atari_wrappers": settings.get("atari_preprocessing", False)}
    return saved | {
        "request": request | {"overrides": overrides},
        "settings": _SETTINGS_OF_VERSION_3 | wrapped | settings,
    }


def _from_version_1(saved: dict[str, Any]) -> dict[str, Any]:
    request = saved["request"]
    return {
        "request": request | {"kwargs": texts_of(literals.parsed(request["kwargs"]))},
        "settings": _SETTINGS_OF_VERSION_2 | saved["settings"],
        "inputs": [*map(_input, saved["inputs"])],
        "outputs": [_output(saved["output"])],
        "masks": "",
        "observation_space": None,
        "agents": [],
        "other_networks": [],
    }


def upgraded_resume_state(state: dict[str, Any]) -> dict[str, Any]:
    """The content of a `resume.pt`.

    In format 1, recent episodes do not say which env played them, so their means begin anew.
    """
    if "seconds" in state:
        return state
    curve = [
        {"steps": steps, "episodes": 0, "seconds": 0.0, "means": {"return": mean}}
        for steps, mean in state["history"]["curve"]
    ]
    history = {"episodes": [], "ended": 0, "curve": curve}
    return state | {"history": history, "seconds": 0.0, "rollout": None}


def _input(leaf: dict[str, Any]) -> dict[str, Any]:
    if leaf["kind"] != "image":
        return leaf
    channels_last = leaf["shape"][-1] < _SMALLEST_IMAGE_SIDE
    return leaf | {"channels_last": channels_last, "brightest": 255, "padded": False}


def _output(output: dict[str, Any]) -> dict[str, Any]:
    if output["kind"] == "categories":
        return output | {"path": []}
    bounds = [
        (-1, 1) if None in pair else pair
        for pair in zip(output["low"], output["high"], strict=True)
    ]
    centres = [(low + high) / 2 for low, high in bounds]
    return output | {"path": [], "centre": centres, "radius": [(h - low) / 2 for low, h in bounds]}
