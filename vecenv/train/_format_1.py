"""Reading a run of format 1 as one of format 2, with the very same network."""

import math
from typing import Any

from vecenv._base import literals
from vecenv.train._inputs import SMALLEST_IMAGE_SIDE
from vecenv.train._request import texts_of

_LATER_SETTINGS = {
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


def run(saved: dict[str, Any]) -> dict[str, Any]:
    request = saved["request"]
    return {
        "request": request | {"kwargs": texts_of(literals.parsed(request["kwargs"]))},
        "settings": _LATER_SETTINGS | saved["settings"],
        "inputs": [*map(_input, saved["inputs"])],
        "outputs": [_output(saved["output"])],
        "masks": "",
        "observation_space": None,
        "agents": [],
        "other_networks": [],
    }


def resume_state(state: dict[str, Any]) -> dict[str, Any]:
    """Its recent episodes do not say which env played them, so their means begin anew."""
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
    channels_last = leaf["shape"][-1] < SMALLEST_IMAGE_SIDE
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
