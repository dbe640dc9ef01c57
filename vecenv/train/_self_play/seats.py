"""The policy that deals out self-play's seats. Workers import it, so it needs no torch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vecenv.sampling import PolicyOutput


class Seats:
    """A policy for a `TeamPolicy`'s rows, of which `latest` plays those that are `learning`."""

    def __init__(self, latest: Any, earlier: Any, learning: np.ndarray) -> None:
        self._policies, self._learning = (latest, earlier), learning

    def set_weights(self, weights: tuple[Any, Any]) -> None:
        for policy, own in zip(self._policies, weights, strict=True):
            policy.set_weights(own)

    def act(self, observations: Any, rows: np.ndarray, episode_starts: np.ndarray) -> PolicyOutput:
        return self._dealt_out(rows, observations)

    def _inner_initial_state(self) -> Callable[[int], Any] | None:
        return self._policies[0]._inner_initial_state()

    def _act_with_state(self, observations: Any, rows: np.ndarray, starts: Any, state: Any) -> Any:
        return self._dealt_out(rows, observations, state)

    def _dealt_out(self, rows: np.ndarray, *inputs: Any) -> Any:
        shares = [np.flatnonzero(self._learning[rows]), np.flatnonzero(~self._learning[rows])]
        outputs = [
            policy(*[_rows_of(part, share) for part in inputs])
            for policy, share in zip(self._policies, shares, strict=True)
            if len(share)
        ]
        return _joined(outputs, np.argsort(np.concatenate(shares)))


def _rows_of(batch: Any, share: np.ndarray) -> Any:
    if isinstance(batch, dict):
        return {key: _rows_of(part, share) for key, part in batch.items()}
    if not isinstance(batch, tuple):
        return batch[share]
    if isinstance(batch[0], str):  # A batch of text is a tuple too.
        return tuple(batch[row] for row in share)
    return tuple(_rows_of(part, share) for part in batch)


def _joined(parts: list[Any], order: np.ndarray) -> Any:
    first = parts[0]
    if isinstance(first, dict):
        return {key: _joined([part[key] for part in parts], order) for key in first}
    if isinstance(first, tuple):
        joined = [_joined([*same], order) for same in zip(*parts, strict=True)]
        return getattr(first, "_make", tuple)(joined)
    return np.concatenate(parts)[order]
