"""Splitting the time of envs' steps among their wrappers, for `profile(wrappers=True)`."""

from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import gymnasium

from vecenv._engine.worker.env import ManagedEnv

_METHODS = ("step", "_step_repeated")


class LayerClock:
    """Times one env's steps until `stop`.

    The layers' methods are replaced only for as long as a step lasts, so that no snapshot or
    restore point sees anything of it.
    """

    def __init__(self, env: ManagedEnv) -> None:
        layers = [*_layers(env.wrapped)]
        self.seconds = dict.fromkeys(map(_name, layers), 0.0)
        """In each layer's own code, from the outermost one in."""
        self._env, self._untimed = env, env.env_step
        self._in_inner_layers = 0.0
        self._outermost = self._timed(_name(layers[0]), self._untimed)
        self._stand_ins = [
            (vars(layer), method, self._timed(_name(layer), getattr(layer, method)))
            for layer in layers[1:]
            for method in _METHODS
            if hasattr(type(layer), method) and method not in getattr(layer, "__dict__", _METHODS)
        ]
        self._use(self._step)

    def stop(self) -> None:
        self._use(self._untimed)

    def _use(self, step: Callable[[Any], Any]) -> None:
        if not self._env.abandoned:
            self._env.step = step
        self._env.env_step = step

    def _step(self, action: Any) -> Any:
        try:
            for attributes, method, timed in self._stand_ins:
                attributes[method] = timed
            return self._outermost(action)
        finally:
            for attributes, method, _ in self._stand_ins:
                attributes.pop(method, None)

    def _timed(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            before, began = self._in_inner_layers, perf_counter()
            result = method(*arguments, **keywords)
            whole = perf_counter() - began
            self.seconds[name] += whole - (self._in_inner_layers - before)
            self._in_inner_layers = before + whole
            return result

        return timed


def _layers(env: Any) -> Iterator[Any]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
    yield env
    yield from env._inner_layers() if hasattr(type(env), "_inner_layers") else ()


def _name(layer: Any) -> str:
    return type(layer).__name__
