"""`train`: reading its arguments, and starting a new run's envs while torch is imported."""

import contextlib
import functools
import gc
import importlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vecenv._core import names
from vecenv._core.imports import importing_while_workers_start
from vecenv._core.literals import texts_of
from vecenv.train._order import Order, new_envs
from vecenv.train._runs.folder import RunFolder
from vecenv.train._runs.score import Score
from vecenv.train._setup.request import (
    EnvSource,
    RunRequest,
    check_distinct,
    fingerprints_of,
    listed,
    name_of,
    scenario_fingerprints,
    tasks_in,
)
from vecenv.train._setup.settings import checked_overrides

if TYPE_CHECKING:
    from vecenv.train._learning.extensions import ExtensionFactory
    from vecenv.train._learning.loop import OnUpdate
    from vecenv.train._networks.encoders import Network


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns.

    Attributes:
        steps: How many agent steps the run has had.
        score: That of its latest weights, on fresh episodes.
    """

    steps: int
    score: Score


def train(
    env: Any,
    out: str | os.PathLike[str],
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Iterable[Any] = (),
    network: "Network | str | None" = None,
    init: str | os.PathLike[str] | None = None,
    on_update: "OnUpdate | None" = None,
    test: Any = None,
    extensions: "Iterable[ExtensionFactory | str]" = (),
    **settings: Any,
) -> TrainResult:
    """Train an agent with PPO or A2C, and score it. The same call resumes a stopped run.

    Args:
        env: Whatever `vecenv.make` takes, or "module:factory". It may be a PettingZoo env. Text may
            have options after commas. A list, or a dict by name, gives several tasks.
        out: The run's folder.
        env_kwargs: Options of each env, on top of the preset's.
        wrappers: Functions from env to env, innermost first.
        network: Makes a torch module from the observation space. That turns a batch of
            observations into (rows, features), and the trainer adds the GRU and the heads.
        init: Another run, whose weights and statistics this one starts from.
        on_update: Called with a dict of figures after each update. True saves and stops.
        test: Tasks that are scored and never trained on, given as `env` is.
        extensions: Subclasses of `Extension`, partials of them, or their "module:Class".
        settings: Such as `steps`, `seed` and `privileged`. docs/training.md lists them.

    Returns:
        The steps that the run has had, and its score.

    Raises:
        ValueError: A setting is unknown or out of range, or the env's spaces are not supported.
        FileExistsError: The folder holds another run. Nothing is overwritten.
    """
    if on_update is not None and not callable(on_update):
        raise TypeError(f"on_update must be a function of one dict, not {on_update!r}.")
    wrappers, extensions = listed(wrappers, "wrappers"), listed(extensions, "extensions")
    tasks, tests = tasks_in(env, "env"), tasks_in([] if test is None else test, "test")
    check_distinct([task for task, _ in tasks], [task for task, _ in tests])
    overrides, kwargs = checked_overrides(settings), dict(env_kwargs or {})
    sources = [
        EnvSource.of(task, own, kwargs, wrappers, number if number < len(tasks) else None)
        for number, (task, own) in enumerate([*tasks, *tests])
    ]
    arguments = {
        **{f"env[{task.name!r}]" if len(tasks) > 1 else "env": own for task, own in tasks},
        **{f"test[{task.name!r}]": own for task, own in tests},
        **{f"wrappers[{at}]": each for at, each in enumerate(wrappers)},
        **{f"extensions[{at}]": each for at, each in enumerate(extensions)},
        **({} if network is None else {"network": network}),
    }
    request = RunRequest(
        [task for task, _ in tasks],
        texts_of(kwargs),
        [*map(name_of, wrappers)],
        overrides,
        name_of(network) if network is not None else "",
        os.path.abspath(init) if init else "",
        [task for task, _ in tests],
        [*map(_name_of_extension, extensions)],
        fingerprints_of(arguments, kwargs) | scenario_fingerprints([task for task, _ in tasks]),
    )
    order = Order(
        RunFolder(out),
        request,
        sources,
        names.resolve_network(network) if isinstance(network, str) else network,
        [names.resolve_extension(each) if isinstance(each, str) else each for each in extensions],
    )
    with order.folder.claimed(), contextlib.ExitStack() as stack:
        started = None
        if not (init or order.folder.has("run.json")):
            with importing_while_workers_start(_import_training):
                started = new_envs(order, stack)
        _import_training()
        from vecenv.train._training import carry_out

        return TrainResult(*carry_out(order, started, stack, on_update))


def _name_of_extension(extension: Any) -> str:
    """A partial's shows its keywords, by which a table of results tells its runs from others."""
    if not isinstance(extension, functools.partial):
        return name_of(extension)
    keywords = ", ".join(f"{name}={text}" for name, text in texts_of(extension.keywords).items())
    return f"{name_of(extension).removesuffix('>')}({keywords})>"


def _import_training() -> None:
    """The rest of the trainer, and with it torch."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():  # Each collection would walk all of torch's objects, which live on.
            gc.disable()
            stack.callback(gc.enable)
        importlib.import_module("vecenv.train._training")
        with contextlib.suppress(ImportError):  # Compiling says what it lacks.
            importlib.import_module("onnx")
        if gc.get_freeze_count():  # The program freezes what lives on, as the command does.
            gc.freeze()
