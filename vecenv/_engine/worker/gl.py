"""Gymnasium's MuJoCo viewers draw in whichever GL context is current, and so in another env's."""

import functools
import sys
from typing import Any


def separate_gl_contexts() -> None:
    """Make each viewer switch to its own context first. This never imports MuJoCo."""
    rendering: Any = sys.modules.get("gymnasium.envs.mujoco.mujoco_rendering")
    for viewer in (rendering.OffScreenViewer, rendering.WindowViewer) if rendering else ():
        if not hasattr(viewer.render, "_switches_context"):
            viewer.render = _in_own_context(viewer.render)


def _in_own_context(render: Any) -> Any:
    @functools.wraps(render)
    def switch_and_render(viewer: Any, *args: Any, **kwargs: Any) -> Any:
        viewer.make_context_current()
        return render(viewer, *args, **kwargs)

    switch_and_render._switches_context = True  # type: ignore[attr-defined]
    return switch_and_render
