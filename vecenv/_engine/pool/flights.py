"""The envs that `send` started and `recv` has not returned yet."""

from collections.abc import Sequence
from typing import Any

from vecenv._engine.protocol.infos import InfoPack, Piece, join_pieces, split_packs

_SECONDS_PER_REPLY = 0.003
_TIME_EVERY = 16


class Flights:
    def __init__(self, shares: list[range]) -> None:
        self.env_ids: set[int] = set()
        self.landed: list[int] = []
        """Envs whose results wait for `recv`, in order of arrival."""
        self.infos: dict[int, Piece] = {}
        self.ends: dict[int, tuple[Any, ...]] = {}
        self.worker_of = [worker for worker, share in enumerate(shares) for _ in share]
        self._step_seconds = [0.0] * len(shares)
        self._sizes = [1] * len(shares)
        self._sends = 0

    def plan(self, env_ids: Sequence[int]) -> list[tuple[int, list[int], list[int]]]:
        """Split a `send` into commands: (worker, envs, their positions in `env_ids`).

        Each command is answered on its own. Slow envs get one each, so that none waits for its
        neighbour. Fast ones share a command, which would otherwise cost more than their step.
        """
        commands = []
        latest: dict[int, tuple[int, list[int], list[int]]] = {}
        for position, env_id in enumerate(env_ids):
            worker = self.worker_of[env_id]
            planned = latest.get(worker)
            if planned and len(planned[1]) < self._sizes[worker]:
                planned[1].append(env_id)
                planned[2].append(position)
            else:
                latest[worker] = planned = (worker, [env_id], [position])
                commands.append(planned)
        return commands

    def wants_times(self) -> bool:
        """Whether this `send` should ask how long its steps take, which lengthens the replies."""
        self._sends += 1
        return self._sends % _TIME_EVERY == 0 or 0.0 in self._step_seconds

    def keep(
        self, env_ids: list[int], infos: list[InfoPack], ends: list[tuple[Any, ...]], seconds: float
    ) -> None:
        """Hold on to what a reply said of these envs."""
        if seconds:
            worker, each = self.worker_of[env_ids[0]], seconds / len(env_ids)
            mean = 0.9 * (self._step_seconds[worker] or each) + 0.1 * each
            self._step_seconds[worker] = mean
            self._sizes[worker] = max(int(_SECONDS_PER_REPLY / mean), 1)
        if infos:
            self.infos.update(split_packs(infos))
        for end in ends:
            self.ends[end[0]] = end

    def take(self, count: int) -> tuple[list[int], list[InfoPack], list[tuple[Any, ...]]]:
        """The first `count` envs to land, with their infos and ends numbered by row."""
        env_ids = self.landed[:count]
        del self.landed[:count]
        self.env_ids.difference_update(env_ids)
        infos, ends = [], []
        if self.infos or self.ends:
            for row, env_id in enumerate(env_ids):
                if env_id in self.infos:
                    infos.append((row, self.infos.pop(env_id)))
                if env_id in self.ends:
                    ends.append((row, *self.ends.pop(env_id)[1:]))
        return env_ids, [join_pieces(infos)] if infos else [], ends

    def clear(self) -> None:
        for collection in (self.env_ids, self.landed, self.infos, self.ends):
            collection.clear()
