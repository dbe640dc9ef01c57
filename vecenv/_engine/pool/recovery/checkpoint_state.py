"""The fields of a checkpoint that hold what envs carry between episodes."""

import marshal
import pickle
import random
from typing import Any

from vecenv._data.pickling import dumps
from vecenv._data.records import EnvState
from vecenv._engine.pool.recovery.checkpoint_fields import count, names, typed
from vecenv._engine.worker.generators import checked_bit_generator


class GeneratorTable:
    """The states of the workers' global generators. Many records share one, and name its row."""

    def __init__(self) -> None:
        self.rows: list[Any] = []
        self._numbers: dict[bytes, int] = {}

    def row_of(self, states: Any) -> int | None:
        if states is None:
            return None
        number = self._numbers.setdefault(marshal.dumps(states, 2), len(self.rows))
        if number == len(self.rows):
            self.rows.append(states)
        return number


def checked_generators(rows: Any) -> list[Any]:
    for numpy_state, python_state in typed("generators", rows, list):
        checked_bit_generator(numpy_state)
        random.Random().setstate(python_state)
    return list(rows)


def state_to_fields(carried: EnvState | None, generators: GeneratorTable) -> dict[str, Any] | None:
    return carried and {
        "attributes": carried.attributes,
        "left": carried.left,
        "sharing": carried.sharing,
        "digests": carried.digests,
        "state_dicts": {name: pickle.loads(state) for name, state in carried.state_dicts.items()},
        "started": carried.started,
        "whole": carried.whole,
        "generators": generators.row_of(carried.generators),
        "drawn": carried.drawn,
    }


def state_from_fields(fields: Any, generators: list[Any], adopts: bool) -> EnvState | None:
    """`adopts`: whether the workers take over the global generators."""
    if fields is None:
        return None
    state_dicts = names("state_dicts", fields["state_dicts"], dict)
    row = fields["generators"]
    states = None if row is None else generators[count("generators", row, len(generators) - 1)]
    return EnvState(
        names("attributes", fields["attributes"], dict),
        names("left", fields["left"], list),
        names("sharing", fields["sharing"], list),
        names("digests", fields["digests"], dict),
        {name: dumps(state) for name, state in state_dicts.items()},
        typed("started", fields["started"], bool),
        typed("whole", fields["whole"], bool),
        generators=states if adopts else None,
        drawn=typed("drawn", fields["drawn"], bool),
    )
