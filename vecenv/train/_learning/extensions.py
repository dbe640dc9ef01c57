"""`Extension`, and calling a network's extensions with their results checked."""

import contextlib
import copy
import dataclasses
import functools
import numbers
import operator
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from vecenv.sampling import Minibatch, Rollout
from vecenv.torch import to_numpy, to_torch
from vecenv.train._networks.attributes import ChangedAttributes
from vecenv.train._runs.report import say
from vecenv.train._setup.wrappers import VARIABLES, own_part

_METHODS = ("rewards", "losses", "between_rollouts")


class Extension(nn.Module):
    """Changes what is learnt: by other rewards, further losses or a curriculum.

    Override any of the three methods, and pass the class to `train` in `extensions`. Its parameters
    are trained. They and its other attributes are saved and resumed with the run.

    Args:
        observation_space: Of one env or agent, with the privileged parts.
        action_space: Likewise.
        features: The width of the features that `losses` gets.
    """

    game_variables: ClassVar[Sequence[str]] = ()
    """Names of Doom's variables, which the policy does not see. With "HEALTH", the `extras` of
    rollouts and batches have "HEALTH" from before each step, and "next_HEALTH" from after it."""
    device = torch.device("cpu")
    """Where the trainer has put the extension, once it is built."""

    def __init__(
        self,
        observation_space: Space[Any] | None = None,
        action_space: Space[Any] | None = None,
        features: int | None = None,
    ) -> None:
        super().__init__()

    def rewards(self, rollout: Rollout) -> Any:
        """The rewards to learn from, in place of `rollout.rewards`. It runs without gradients.

        Args:
            rollout: Of NumPy arrays. Its rewards are those that the extension before has returned.

        Returns:
            An array or a tensor of shape (steps, envs).
        """
        return rollout.rewards

    def losses(self, batch: Minibatch, features: Tensor) -> Mapping[str, Tensor]:
        """Terms to add to the loss of one gradient step.

        Args:
            batch: Transitions as tensors, one in each row.
            features: Of shape (rows, features), as the actor's head sees them.

        Returns:
            Scalar tensors, by the names under which they are logged.
        """
        return {}

    def between_rollouts(self, envs: Any, figures: dict[str, float]) -> None:
        """Called after each rollout, while the envs are at rest.

        Args:
            envs: The training envs, for `set_attr`, `call` and `reset_task`.
            figures: `steps`, the means of recent episodes and the latest update's losses, named
                as in TensorBoard. Each is missing until it is first known.
        """


ExtensionFactory = Callable[[Space[Any], Space[Any], int], Extension]


@dataclass(frozen=True, eq=False, repr=False)
class _TensorBatch(Minibatch):
    _arrays: Minibatch
    _device: str

    @functools.cached_property
    def next_observations(self) -> Any:
        return _tensors(own_part(self._arrays.next_observations), self._device)


def _tensors(arrays: Any, device: str) -> Any:
    """Floats become float32, as a module's weights are."""
    if isinstance(arrays, dict):
        return {key: _tensors(part, device) for key, part in arrays.items()}
    if isinstance(arrays, tuple):
        return tuple(_tensors(part, device) for part in arrays)
    return to_torch(arrays.astype(np.float32) if arrays.dtype == np.float64 else arrays, device)


class Extensions:
    """The extensions of one network, in the order in which they were given."""

    def __init__(
        self,
        factories: Sequence[ExtensionFactory] = (),
        arguments: tuple[Any, ...] = (),
        device: str = "cpu",
        game_variables: Sequence[str] = (),
    ) -> None:
        self._game_variables = game_variables
        self.by_name: dict[str, Extension] = {}
        self._device, self._said_to_be_lost = device, set[str]()
        for factory in factories:
            extension = _built(factory, copy.deepcopy(arguments)).to(device).eval()
            vars(extension)["device"] = torch.device(device)
            name = type(extension).__name__
            if not set(np.ravel(extension.game_variables)) <= set(game_variables):
                raise TypeError(
                    f"The envs start before the extension {name} is built. Set game_variables on "
                    "its class, and pass that class or a functools.partial of it."
                )
            self.by_name[f"{name}{len(self.by_name) + 1}" if name in self.by_name else name] = (
                extension
            )
        self._attributes = {name: ChangedAttributes(x, device) for name, x in self.by_name.items()}

    def having(self, method: str) -> dict[str, Extension]:
        return {name: each for name, each in self.by_name.items() if _overrides(each, method)}

    def with_game_variables(self, rollout: Rollout) -> Rollout:
        """The rollout with the game variables in its `extras`.

        The envs' wrapper has put them in the observations.
        """
        if not self._game_variables:
            return rollout
        variables = rollout.with_observations(operator.itemgetter(VARIABLES))
        both = {"": variables.observations, "next_": variables.next_observations}
        extras = {
            prefix + name: values[..., column]
            for prefix, values in both.items()
            for column, name in enumerate(self._game_variables)
        }
        return replace(rollout, extras=rollout.extras | extras)

    def rewards(self, rollout: Rollout) -> tuple[np.ndarray, dict[str, float]]:
        """The rewards to learn from, and how much each extension has added to a step's."""
        rewards, valid, figures = rollout.rewards, rollout.valid, {}
        for name, extension in self.having("rewards").items():
            shown = replace(rollout.with_observations(own_part), rewards=rewards.copy())
            with _naming(name, "rewards"), torch.no_grad():
                result = extension.rewards(shown)
            rewards, before = _checked_rewards(name, result, shown, rewards), rewards
            if before.shape == rewards.shape:
                figures[f"{name}_reward"] = float((rewards - before)[valid].mean())
        return rewards, figures

    def losses(self, arrays: Minibatch, features: Tensor) -> dict[tuple[str, str], Tensor]:
        """All extensions' losses, by the extension's name and the loss's."""
        fields = {each.name: getattr(arrays, each.name) for each in dataclasses.fields(arrays)}
        rollout, fields["observations"] = fields.pop("_rollout"), own_part(arrays.observations)
        tensors = _tensors(fields, self._device)
        batch = _TensorBatch(**tensors, _rollout=rollout, _arrays=arrays, _device=self._device)
        losses: dict[tuple[str, str], Tensor] = {}
        for name, extension in self.having("losses").items():
            with _naming(name, "losses"):
                result = extension.train().losses(batch, features)
            extension.eval()
            losses |= {(name, key): x for key, x in _checked_losses(name, result, features).items()}
        return losses

    def between_rollouts(self, envs: Any, figures: dict[str, float]) -> None:
        for name, extension in self.having("between_rollouts").items():
            with _naming(name, "between_rollouts"):
                extension.between_rollouts(envs, dict(figures))

    def state_dict(self) -> list[dict[str, Any]]:
        states = []
        for name, extension in self.by_name.items():
            attributes, lost = self._attributes[name].save()
            if news := sorted({f"{name}.{path}" for path in lost} - self._said_to_be_lost):
                self._said_to_be_lost.update(news)
                say(
                    f"{' and '.join(news)} cannot be saved, so a resume would lack what has "
                    "changed there. If that matters, keep it in containers, arrays or tensors."
                )
            states.append({"weights": extension.state_dict(), "attributes": attributes})
        return states

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for (name, extension), state in zip(self.by_name.items(), states, strict=True):
            try:
                extension.load_state_dict(state["weights"])
            except RuntimeError as error:
                raise ValueError(
                    f"The extension {name} has other parameters than when the run was saved. Put "
                    "its code back as it was, or start a new run with --init."
                ) from error
            self._attributes[name].restore(state["attributes"])


def _built(factory: ExtensionFactory, arguments: tuple[Any, ...]) -> Extension:
    if isinstance(factory, nn.Module):
        raise TypeError(
            f"extensions holds a built {type(factory).__name__}. Pass its class, or a "
            "functools.partial of it with your own arguments."
        )
    name = getattr(getattr(factory, "func", factory), "__name__", repr(factory))
    with _naming(name, "__init__(observation_space, action_space, features)"):
        extension = factory(*arguments)
    if not isinstance(extension, Extension):
        raise TypeError(f"{name} is no extension. Derive it from vecenv.train.Extension.")
    if not any(_overrides(extension, method) for method in _METHODS):
        raise TypeError(
            f"The extension {name} would do nothing. Give it one of the methods "
            f"{', '.join(_METHODS)}."
        )
    return extension


def _overrides(extension: Extension, method: str) -> bool:
    return getattr(type(extension), method) is not getattr(Extension, method)


@contextlib.contextmanager
def _naming(name: str, method: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
        location = f", at line {frames[0].lineno} of {frames[0].filename}" if frames else ""
        error.add_note(f"Raised by the extension {name}, in {method}{location}.")
        raise


def _checked_rewards(name: str, result: Any, rollout: Rollout, before: np.ndarray) -> np.ndarray:
    valid = rollout.valid
    is_array = isinstance(result, np.ndarray | Tensor)
    if not is_array or tuple(result.shape) != valid.shape:
        given = f"shape {tuple(result.shape)}" if is_array else f"a {type(result).__name__}"
        raise ValueError(
            f"The extension {name} returned {given} from rewards. Return an array or a tensor of "
            f"the rollout's (steps, envs), {valid.shape}."
        )
    rewards = np.where(valid, to_numpy(result), 0).astype(np.float64)
    if np.isfinite(before[valid]).all() and (bad := np.argwhere(~np.isfinite(rewards))).size:
        raise ValueError(
            f"The extension {name} returned NaN or infinite rewards, first at step {bad[0][0]} of "
            f"env {bad[0][1]}. Look for a division by zero, or the logarithm of zero."
        )
    return rewards


def _checked_losses(name: str, result: Any, features: Tensor) -> dict[str, Tensor]:
    if not isinstance(result, Mapping):
        raise TypeError(
            f"The extension {name} returned a {type(result).__name__} from losses. Return a dict "
            "from names to scalar tensors."
        )
    for key, loss in result.items():
        if not (isinstance(loss, numbers.Real) or (isinstance(loss, Tensor) and not loss.ndim)):
            shape = getattr(loss, "shape", None)
            given = f"a {type(loss).__name__}" + (f" of shape {tuple(shape)}" if shape else "")
            raise ValueError(
                f"The extension {name} returned {given} as its loss {key!r}. Return a scalar "
                "tensor, such as its .mean()."
            )
    return {
        str(key): torch.as_tensor(loss).to(features.device, features.dtype)
        for key, loss in result.items()
    }
