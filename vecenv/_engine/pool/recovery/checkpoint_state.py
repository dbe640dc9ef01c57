"""The fields of a checkpoint that hold an env's state."""

import marshal
import pickle
import random
from typing import Any

from vecenv._base.checks import check_seed, typed
from vecenv._data.pickling import dumps
from vecenv._data.records import EnvState, FirstReset
from vecenv._engine.pool.recovery.checkpoint_fields import count, names
from vecenv._engine.worker.generators import checked_bit_generator
from vecenv._migrations import state_migration, version_of


class SharedTable:
    """States of the workers' generators or variables. Many records share one, and name its row."""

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
    for numpy_state, python_state, torch_state in typed("generators", rows, list):
        checked_bit_generator(numpy_state)
        random.Random().setstate(python_state)
        typed("torch's generator", torch_state or b"", bytes)
    return list(rows)


def state_to_fields(
    state: EnvState | None, generators: SharedTable, variables: SharedTable
) -> dict[str, Any] | None:
    if state is None:
        return None
    fields = state._asdict()
    del fields["error"], fields["hash_seed"], fields["migration"]
    return fields | {
        "state_dicts": {name: pickle.loads(each) for name, each in state.state_dicts.items()},
        "first_reset": state.first_reset and tuple(state.first_reset),
        "generators": generators.row_of(state.generators),
        "variables": variables.row_of(state_to_fields(state.variables, generators, variables)),
        "layers": [*state.layers],
        "caches": [*state.caches],
        "simulators": dict(state.simulators),
        "version": version_of(state.migration),
    }


def state_from_fields(
    fields: Any, generators: list[Any], variables: list[Any], adopts: bool
) -> EnvState | None:
    """`adopts`: whether the workers take over the global generators."""
    if fields is None:
        return None
    state_dicts = names("state_dicts", fields["state_dicts"], dict)
    states = _row("generators", fields, generators)
    return EnvState(
        names("attributes", fields["attributes"], dict),
        names("left", fields["left"], list),
        names("sharing", fields["sharing"], list),
        _checksums("digests", fields),
        _checksums("unstored", fields),
        _checksums("set_orders", fields),
        {name: dumps(state) for name, state in state_dicts.items()},
        _first_reset(fields["first_reset"]),
        typed("complete", fields["complete"], bool),
        generators=states if adopts else None,
        uses_globals=typed("uses_globals", fields["uses_globals"], bool),
        simulators=names("simulators", fields["simulators"], dict),
        layers=tuple(names("layers", fields["layers"], list)),
        caches=tuple(names("caches", fields["caches"], list)),
        variables=state_from_fields(_row("variables", fields, variables), [], [], adopts),
        migration=state_migration(fields["version"]),
    )


def _row(name: str, fields: dict[str, Any], table: list[Any]) -> Any:
    return None if fields[name] is None else table[count(name, fields[name], len(table) - 1)]


def _checksums(name: str, fields: dict[str, Any]) -> dict[str, int]:
    return {key: typed(name, value, int) for key, value in names(name, fields[name], dict).items()}


def _first_reset(pair: Any) -> FirstReset | None:
    if pair is None:
        return None
    seed, matters = typed("first_reset", pair, tuple)
    return FirstReset(check_seed(seed), typed("first_reset", matters, bool))
