"""The latest steps of all envs, before the journal sorts them into the envs' histories."""

import numpy as np

_MOST_ROWS = 1024
_MOST_BYTES_PER_WORKER = 4 << 20


class RecentSteps:
    """A row for each accepted step, so that one costs a few array writes however many envs took it.

    Actions are replayed in the caller's dtypes, so all rows must have the same ones.
    """

    def __init__(self, reward_shape: tuple[int, ...], bytes_per_worker: int) -> None:
        """`reward_shape` is that of a whole batch."""
        self.rows = 0
        self._capacity = max(min(_MOST_BYTES_PER_WORKER // (bytes_per_worker + 1), _MOST_ROWS), 1)
        self._rewards = np.empty((self._capacity, *reward_shape))
        self._idle = np.zeros(self._rewards.shape[:2], bool)
        self._columns: list[np.ndarray] = []
        self._characters: list[str] = []

    def takes(self, actions: list[np.ndarray]) -> bool:
        return self.rows < self._capacity and self._characters == [c.dtype.char for c in actions]

    def adapt_to(self, actions: list[np.ndarray]) -> None:
        """While there are no rows."""
        if not self.takes(actions):
            self._characters = [column.dtype.char for column in actions]
            self._columns = [np.empty(self._idle.shape + c.shape[1:], c.dtype) for c in actions]

    def add_all(self, actions: list[np.ndarray], rewards: np.ndarray) -> None:
        row = self.rows
        for kept, column in zip(self._columns, actions):  # noqa: B905
            kept[row] = column
        self._rewards[row] = rewards
        self.rows = row + 1

    def add_some(self, env_ids: list[int], actions: list[np.ndarray], rewards: np.ndarray) -> None:
        """`actions` are those of these envs, and `rewards` those of all."""
        row, chosen = self.rows, np.array(env_ids)
        for kept, column in zip(self._columns, actions):  # noqa: B905
            kept[row][chosen] = column
        self._rewards[row], idle = rewards, self._idle[row]
        idle[:], idle[chosen] = True, False
        self.rows = row + 1

    def actions_of(self, env_id: int, first_row: int) -> list[np.ndarray]:
        return [self._steps_in(column, env_id, first_row) for column in self._columns]

    def rewards_of(self, env_id: int, first_row: int) -> np.ndarray:
        return self._steps_in(self._rewards, env_id, first_row)

    def clear(self) -> None:
        self._idle[: self.rows] = False
        self.rows = 0

    def _steps_in(self, column: np.ndarray, env_id: int, first_row: int) -> np.ndarray:
        cells = slice(first_row, self.rows), env_id
        return column[cells][~self._idle[cells]]
