"""Knowing of the vector wrappers around envs, whose own state a restore would not bring back."""

import functools
import gc
import sys
import traceback
import weakref
from collections.abc import Iterable
from typing import Any

from gymnasium.vector import VectorWrapper

from vecenv._base.errors import VecEnvError

_SB3 = "stable_baselines3.common.vec_env.base_vec_env"
_TRANSPARENT = frozenset(
    {"ClipAction", "RescaleAction", "TransformAction", "ClipReward", "TransformReward"}
    | {"DictInfoToList", "HumanRendering", "NumpyToTorch", "TorchVecEnv", "VideoRecorder"}
    | {"VecCheckNan", "VecVideoRecorder"}
)
"""They keep nothing from step to step that results depend on, and observe what the envs do."""
_THEIR_PACKAGES = ("gymnasium.", "stable_baselines3.", "vecenv.")


class VectorWrappers:
    """A wrapper does not announce itself. So all objects are searched before the first restore,
    and later wrappers are met among the callers of `reset`.
    """

    def __init__(self) -> None:
        self._known = weakref.WeakValueDictionary[int, Any]()
        self._has_searched = False

    def note_callers(self) -> None:
        if self._has_searched:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
            resets = (frame for frame in frames if frame.f_code.co_name == "reset")
            self._note([frame.f_locals.get("self") for frame in resets])

    def check(self, envs: Any) -> None:
        """Raise unless a restore of `envs` would be whole."""
        if not self._has_searched:
            self._note(gc.get_objects())
            self._has_searched = True
        if self._names_around(envs):
            gc.collect()  # One that nobody holds any more does not count.
        if names := self._names_around(envs):
            raise VecEnvError(
                f"These envs are inside the vector wrapper {', '.join(names)}, which a restore "
                "would go past: its state would stay, and it would not see the observations. Wrap "
                "each env instead, as with make(..., wrappers=[...]). Nothing was changed."
            )

    def _note(self, objects: Iterable[Any]) -> None:
        bases = VectorWrapper, getattr(sys.modules.get(_SB3), "VecEnvWrapper", VectorWrapper)
        # Not `issubclass`, with which SB3's abstract class would hash and cache every type.
        is_gymnasiums, is_sb3s = (functools.partial(type.__subclasscheck__, x) for x in bases)
        wrappers = (each for each in objects if is_gymnasiums(type(each)) or is_sb3s(type(each)))
        self._known.update({id(each): each for each in wrappers})

    def _names_around(self, envs: Any) -> list[str]:
        kinds = {type(each) for each in self._known.values() if _wraps(each, envs)}
        return sorted(
            kind.__name__
            for kind in kinds
            if not (kind.__name__ in _TRANSPARENT and kind.__module__.startswith(_THEIR_PACKAGES))
        )


def _wraps(wrapper: Any, envs: Any) -> bool:
    while wrapper is not None and wrapper is not envs:
        attributes = getattr(wrapper, "__dict__", {})
        wrapper = attributes.get("venv", attributes.get("env"))
    return wrapper is envs
