"""Finding out whether an env can be rendered, and saying what to do if it cannot."""

import os
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

_MODE = "rgb_array"
_MUST_TAKE_THE_MODE = (
    f"Let its class or factory take render_mode={_MODE!r}, list that in "
    "metadata['render_modes'], and return an RGB array from render()."
)
_MUST_RENDER = "Let render() return an RGB array of shape (height, width, 3)."


class CannotRender(RuntimeError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name} cannot be rendered: {reason}")


def working_render_mode(name: str, make_one: Callable[[str | None], Any]) -> str | None:
    """The `render_mode` to build the env with. It is None for a factory that sets its own.

    `make_one` builds a vector env of one env, which is used up: its reset and its warnings
    should not show in the real thing.
    """
    with warnings.catch_warnings(action="ignore"):  # Workers inherit this.
        mode, refusal = None, None
        try:
            envs, mode = make_one(_MODE), _MODE
        except Exception as error:
            if _is_about_opengl(error):
                raise CannotRender(name, _without_opengl()) from error
            refusal = error
        if refusal:
            envs = make_one(None)  # What fails here too has nothing to do with rendering.
        with envs:
            if envs.render_mode == _MODE:
                _render_once(name, envs)
                return mode
            reason = f"its render_mode is {envs.render_mode!r}. {_MUST_TAKE_THE_MODE}"
            if refusal and not _takes_no_mode(refusal):
                reason = _explained(refusal, "building it for pictures", _MUST_TAKE_THE_MODE)
            raise CannotRender(name, reason) from refusal


def _render_once(name: str, envs: Any) -> None:
    is_mujoco = envs.call("has_wrapper_attr", "mujoco_renderer")[0]
    if is_mujoco and envs.num_workers:
        envs.set_attr("silence_destructors", _silence_destructors)
        envs.call("silence_destructors")
    offered = envs.metadata.get("render_modes") or []
    try:
        envs.reset(seed=0)
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        raise CannotRender(name, _explained(error, "reset()", "")) from error
    try:
        frame = envs.render()[0]
    except Exception as error:
        if is_mujoco and not isinstance(error, ImportError):
            reason = f"{_without_opengl()} The error was {_in_one_line(error)}."
        elif isinstance(error, AssertionError) and _MODE not in offered:  # Gymnasium's checker.
            reason = f"its render modes are {[*offered]}. {_MUST_TAKE_THE_MODE}"
        else:
            reason = _explained(error, "render()", _MUST_RENDER)
        raise CannotRender(name, reason) from error
    if not isinstance(frame[-1] if isinstance(frame, list) and frame else frame, np.ndarray):
        found = "None" if frame is None else f"a {type(frame).__name__}"
        raise CannotRender(name, f"render() returned {found}. {_MUST_RENDER}")


def _silence_destructors() -> None:
    """A viewer that got no OpenGL prints a traceback as it is deleted."""
    sys.unraisablehook = lambda unraisable: None


def _explained(error: Exception, doing: str, cure: str) -> str:
    if isinstance(error, ImportError | gymnasium.error.DependencyNotInstalled):
        if "pygame" in str(error):
            return "it needs pygame. Install it with: pip install pygame-ce"
        cure = "Install what is missing."
    return f"{doing} raised {_in_one_line(error)}. {cure}"


def _without_opengl() -> str:
    chosen = os.environ.get("MUJOCO_GL")
    where = f"with MUJOCO_GL={chosen}" if chosen else "here"
    return (
        f"MuJoCo gets no OpenGL {where}. Without a display, set MUJOCO_GL=egl (it needs libegl1) "
        "or MUJOCO_GL=osmesa (it needs libosmesa6)."
    )


def _is_about_opengl(error: Exception) -> bool:
    """Importing MuJoCo already loads the library that MUJOCO_GL names."""
    trace = "".join(traceback.format_exception(error))
    return "mujoco" in trace and (f"{os.sep}OpenGL{os.sep}" in trace or "MUJOCO_GL" in str(error))


def _takes_no_mode(error: Exception) -> bool:
    return isinstance(error, TypeError) and "render_mode" in str(error)


def _in_one_line(error: Exception) -> str:
    text = " ".join(str(error).split()).rstrip(".")
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
