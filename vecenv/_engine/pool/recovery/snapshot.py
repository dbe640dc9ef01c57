"""`Snapshot`: one env's record, in a form of which thousands can be held."""

import io
import pickle
import weakref
from dataclasses import dataclass
from typing import Any

from vecenv._data.pickling import dumps
from vecenv._data.records import EnvRecord, EnvState, Event
from vecenv._data.trees import snapshot as copy_of

_WORTH_SHARING_BYTES = 200


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Snapshot:
    """One env at one moment, from `envs.snapshot()`. docs/snapshots.md has the details."""

    _kind: dict[str, Any]
    """What envs must agree in to take it."""
    _record: EnvRecord
    """Without its state and its events."""
    _state: "PackedState"
    _observation: Any

    @property
    def observation(self) -> Any:
        """What the env had last returned."""
        return copy_of(self._observation)

    @property
    def episode_return(self) -> Any:
        """The episode's rewards so far."""
        assert self._record.history
        return copy_of(self._record.history.total_reward)

    @property
    def episode_length(self) -> int:
        """The episode's steps so far."""
        assert self._record.history
        return self._record.history.length

    @property
    def _is_at_episode_end(self) -> bool:
        assert self._record.history
        return self._record.history.finished

    def __repr__(self) -> str:
        way = "replayed" if self._record.is_replayed_snapshot else "copied"
        return (
            f"Snapshot({self._kind['env']}, {way}, episode_length={self.episode_length}, "
            f"episode_return={self.episode_return})"
        )


class EventChain:
    """The events of a replay. Snapshots of one episode share those that they have in common."""

    __slots__ = ("_earlier", "_own", "length")

    def __init__(self, own: list[Event], earlier: "EventChain | None" = None) -> None:
        self._own, self._earlier = tuple(own), earlier
        self.length: int = len(own) + (earlier.length if earlier else 0)

    def listed(self) -> list[Event]:
        parts, link = [], self
        while link._earlier:
            parts.append(link._own)
            link = link._earlier
        return [event for part in (link._own, *reversed(parts)) for event in part]

    def __reduce__(self) -> Any:
        return EventChain, (self.listed(),)  # Link by link, a long one would overflow the stack.


class PackedState:
    """An `EnvState` as bytes. Its larger values are kept once for all states that have them."""

    __slots__ = ("_pieces", "_rest", "events")

    def __init__(self, state: EnvState, events: EventChain | None) -> None:
        self.events = events
        """Those of a replay that leads to it."""
        parts = [part for taken in state.simulators.values() for part in taken]
        parts += [*state.attributes.values(), *state.state_dicts.values()]
        pickles = {
            id(part): dumps(part)
            for part in (*parts, state.digests, state.generators, state.variables)
        }
        large = [key for key, data in pickles.items() if len(data) >= _WORTH_SHARING_BYTES]
        self._pieces = tuple(_piece(pickles[key]) for key in large)
        places = {key: place for place, key in enumerate(large)}
        pickler: Any = _WithStandIns(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.places = places
        pickler.dump(state)
        self._rest = file.getvalue()

    def unpacked(self, values: dict[Any, Any]) -> EnvState:
        """States that are given the same `values` have their equal pieces in common."""
        for piece in self._pieces:
            if piece not in values:
                values[piece] = pickle.loads(piece.data)
        unpickler: Any = _FromPieces(io.BytesIO(self._rest))
        unpickler.values = [values[piece] for piece in self._pieces]
        return unpickler.load()


class _WithStandIns(pickle.Pickler):
    places: dict[int, int]

    def persistent_id(self, value: Any) -> int | None:
        return self.places.get(id(value))


class _FromPieces(pickle.Unpickler):
    values: list[Any]

    def persistent_load(self, place: int) -> Any:
        return self.values[place]


class _Piece:
    __slots__ = ("__weakref__", "data")

    def __init__(self, data: bytes) -> None:
        self.data = data

    def __reduce__(self) -> Any:
        return _piece, (self.data,)


_pieces = weakref.WeakValueDictionary[bytes, _Piece]()


def _piece(data: bytes) -> _Piece:
    return _pieces.setdefault(data, _Piece(data))
