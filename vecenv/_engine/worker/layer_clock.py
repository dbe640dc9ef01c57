"""Splitting the time of envs' steps among their wrappers, for `profile(wrappers=True)`."""

import functools
import inspect
from collections.abc import Callable
from time import perf_counter
from typing import Any

from vecenv._engine.worker.env import ManagedEnv, layers_of
from vecenv._engine.worker.skipping import FrameSkip

_clocks: dict[int, "LayerClock"] = {}
"""By the id of each layer that is being timed."""
_originals: dict[Any, Callable[..., Any]] = {}
"""The `step` of each class that has a stand-in."""


class LayerClock:
    """Times one env's steps until `stop`.

    Methods are replaced in their classes. In the layers themselves, the stand-ins would become a
    part of every snapshot and every copy.
    """

    def __init__(self, env: ManagedEnv) -> None:
        self._layers = layers_of(env.wrapped)
        self.seconds = dict.fromkeys(map(_name, self._layers), 0.0)
        """In each layer's own code, from the outermost one in."""
        self._env, self._untimed = env, env.env_step
        self._in_inner_layers = 0.0
        self.is_in_a_step = False
        for layer in self._layers[1:]:
            _clocks[id(layer)] = self
            classes: tuple[Any, ...] = type(layer).__mro__
            for kind in classes:
                if inspect.isfunction(vars(kind).get("step")) and kind not in _originals:
                    _originals[kind] = kind.step
                    kind.step = _stand_in(kind.step)
        self._use(self._step)

    def stop(self) -> None:
        self._use(self._untimed)
        for layer in self._layers:
            _clocks.pop(id(layer), None)
        while _originals and not _clocks:
            kind, original = _originals.popitem()
            kind.step = original

    def timed(self, layer: Any, call: Callable[[], Any]) -> Any:
        before, began = self._in_inner_layers, perf_counter()
        result = call()
        whole = perf_counter() - began
        self.seconds[_name(layer)] += whole - (self._in_inner_layers - before)
        self._in_inner_layers = before + whole
        return result

    def _use(self, step: Callable[[Any], Any]) -> None:
        if not self._env.abandoned:
            self._env.step = step
        self._env.env_step = step

    def _step(self, action: Any) -> Any:
        try:
            self.is_in_a_step = True
            return self.timed(self._layers[0], functools.partial(self._untimed, action))
        finally:
            self.is_in_a_step = False


def _stand_in(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def stand_in(layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        call = functools.partial(method, layer, *arguments, **keywords)
        clock = _clocks.get(id(layer))
        return clock.timed(layer, call) if clock and clock.is_in_a_step else call()

    return stand_in


def _name(layer: Any) -> str:
    """The engine's frame skip counts for what it steps, which may skip in a call of its own."""
    return type(layer.env if type(layer) is FrameSkip else layer).__name__
