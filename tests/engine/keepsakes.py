"""Ways for an env to keep a count, which shows only in the rewards of later episodes.

Each is a pair of functions: one makes the keepsake, and one uses it and returns a number.
"""

import argparse
import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import io
import itertools
import mmap
import pathlib
import queue
import random
import sqlite3
import tempfile
import threading
import types
import uuid
import weakref
from typing import Any, NamedTuple

import gymnasium
import numpy as np


@dataclasses.dataclass(slots=True)
class Slotted:
    n: int = 0


@dataclasses.dataclass(frozen=True)
class Frozen:
    n: int = 0


class Pair(NamedTuple):
    n: int
    label: str


class Ring(collections.deque):
    def __init__(self, size):
        super().__init__(maxlen=size)
        self.n = 0


class Tally(collections.defaultdict):
    def __init__(self):
        super().__init__(int)
        self.n = 0


class Score(int):
    pass


class Forgetful:
    """Its own pickles lose the count."""

    n = 0

    def __getstate__(self):
        return {}


class Guarded:
    def __init__(self):
        self.lock, self.n = threading.Lock(), 0


class Closing(Forgetful):
    def __del__(self):
        pass


class Dotted(dict):
    def __init__(self):
        super().__init__(n=0)
        self.__dict__ = self


class Marked(tuple):
    def __init__(self):
        self.n = 0


class Town:
    def __init__(self, name):
        self.name, self.roads = name, {}

    def __hash__(self):
        return hash(self.name)


class Even:
    n = 0


class Odd:
    n = 1


Turn = enum.Enum("Turn", [f"T{n}" for n in range(97)], start=0, module=__name__)


class Keeping(gymnasium.Env):
    """An episode of three steps draws its prize at the reset, and pays it at the end."""

    observation_space, action_space = gymnasium.spaces.Discrete(4), gymnasium.spaces.Discrete(2)
    _restore_point_every_episode = True

    def __init__(self, kinds):
        self.kinds = kinds
        for kind in kinds:
            setattr(self, kind, KINDS[kind].make())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.prize = 0, sum(float(KINDS[kind].use(self, kind)) for kind in self.kinds)
        return 0, {}

    def step(self, action):
        self.t += 1
        return self.t, self.prize * (self.t == 3), self.t == 3, False, {}


class Kind(NamedTuple):
    make: Any
    use: Any


def replaced(make, successor, number):
    def use(env, name):
        setattr(env, name, successor(getattr(env, name)))
        return number(getattr(env, name))

    return Kind(make, use)


def changed(make, change):
    return Kind(make, lambda env, name: change(getattr(env, name)))


def raise_count(value):
    value.n += 1
    return value.n


def counted(make):
    return changed(make, raise_count)


def indexed(make, index=0):
    def count(value):
        value[index] += 1
        return value[index]

    return changed(make, count)


def grown(make, add):
    return changed(make, lambda value: (add(value, len(value)), len(value))[1])


def made_late(make, use):
    def use_late(env, name):
        if getattr(env, name) is None:
            setattr(env, name, make())
        return use(getattr(env, name))

    return Kind(lambda: None, use_late)


def through_a_view(holder):
    if holder.row is None:
        holder.row = holder.table[1, ::-2]
    holder.row += 1
    return holder.table[1, -1]


def overlapping():
    memory = np.zeros(6)
    return [memory[:4], memory[2:]]


def through_the_other(views):
    views[0][3] += 1
    return views[1][1]


def with_a_view_of(make):
    return changed(lambda: types.SimpleNamespace(table=make(), row=None), through_a_view)


def reshape(holder):
    holder[0].resize(1, *holder[0].shape, refcheck=False)
    return holder[1].ndim


def switch_class(value):
    value.__class__ = Even if value.n else Odd
    return value.n


def towns():
    here, there = Town(1), Town(2)
    here.roads[there], there.roads[here] = 0, 0
    return here


def travel(here):
    [there] = here.roads
    there.roads[here] += 1
    return there.roads[here]


def raise_item(dotted):
    dotted["n"] += 1
    return dotted.n


def raise_field(rows):
    rows[1]["n"] += 1
    return rows[0]["n"][0]


def table_and_row():
    table = np.zeros(2, [("n", "i4")])
    return [table, table[0]]


def list_and_its_append():
    held = []
    return {"list": held, "grow": lambda: held.append(0) or len(held)}


def let_go_and_grow(holder):
    holder.pop("list", None)
    return holder["grow"]()


def point_on(held):
    held[0] = weakref.ref(held[held[0]().name + 1 if held[0] else 1])
    return held[0]().name


def use_up_once(env, name):
    env.uses = getattr(env, "uses", 0) + 1
    if env.uses == 2:
        delattr(env, name)
    return hasattr(env, name)


def in_memory_order(table):
    table += 1
    return table.ravel("K")[1]


def shared_list():
    shared = []
    return {"written": shared, "read": shared}


def closure():
    calls = 0

    def count():
        nonlocal calls
        calls += 1
        return calls

    return count


def levels():
    yield from range(1, 1000)


def temporary_file():
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    file.write(bytes(range(200)))
    file.seek(0)
    return file


def database():
    connection = sqlite3.connect(":memory:")
    connection.execute("create table visits(n)")
    return connection


def on_its_class(env, name):
    type(env).on_its_class = type(env).__dict__.get("on_its_class", 0) + 1
    return type(env).on_its_class


DAY = datetime.timedelta(days=1)
PLAIN = {
    **{name: replaced(int, lambda n: n + 1, int) for name in ("t_start", "episode_start_time")},
    "metadata": indexed(lambda: {"level": 0}, "level"),
    "slots": counted(Slotted),
    "late_slots": made_late(Slotted, raise_count),
    "frozen": replaced(Frozen, lambda old: Frozen(old.n + 1), lambda value: value.n),
    "named_tuple": replaced(lambda: Pair(0, ""), lambda old: Pair(old.n + 1, ""), lambda v: v.n),
    "deque_subclass": counted(lambda: Ring(2)),
    "defaultdict_subclass": counted(Tally),
    "int_subclass": replaced(Score, lambda old: Score(old + 1), lambda v: v * (type(v) is Score)),
    "own_getstate": counted(Forgetful),
    "beside_a_lock": counted(Guarded),
    "namespace": counted(lambda: types.SimpleNamespace(n=0)),
    "arguments": counted(lambda: argparse.Namespace(n=0)),
    "enum": replaced(lambda: Turn.T0, lambda old: Turn(old.value + 1), lambda turn: turn.value),
    "counter": indexed(collections.Counter),
    "own_default": indexed(lambda: collections.defaultdict(lambda: 5)),
    "user_dict": indexed(lambda: collections.UserDict({0: 0})),
    "chain_map": indexed(lambda: collections.ChainMap({}, {0: 0})),
    "bytearray": indexed(lambda: bytearray(1)),
    "array_module": indexed(lambda: array.array("i", [0])),
    "small_set": grown(set, set.add),
    "shared_list": changed(shared_list, lambda d: (d["written"].append(0), len(d["read"]))[1]),
    "date": replaced(lambda: datetime.date(2020, 1, 1), lambda d: d + DAY, lambda d: d.toordinal()),
    "moment": replaced(
        lambda: datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC),
        lambda moment: moment + DAY,
        lambda moment: moment.timestamp(),
    ),
    "decimal": replaced(decimal.Decimal, lambda old: old + decimal.Decimal("0.1"), float),
    "fraction": replaced(fractions.Fraction, lambda old: old + fractions.Fraction(1, 3), float),
    "complex": replaced(complex, lambda old: old + 1j, abs),
    "range": replaced(lambda: range(0), lambda old: range(len(old) + 1), len),
    "path": replaced(pathlib.Path, lambda old: old / "a", lambda path: len(path.parts)),
    "uuid": replaced(lambda: uuid.UUID(int=0), lambda old: uuid.UUID(int=old.int + 1), int),
    "structured": changed(
        lambda: np.zeros(2, [("n", "i4"), ("at", "f8", 2)]),
        lambda rows: np.add(rows["n"], 1, out=rows["n"])[0],
    ),
    "numpy_date": replaced(
        lambda: np.datetime64("2020-01-01"), lambda d: d + 1, lambda d: d.view(int)
    ),
    "object_array": indexed(lambda: np.array([0, "a"], object)),
    "fortran_order": made_late(lambda: np.arange(6.0).reshape(2, 3).copy("F"), in_memory_order),
    "late_view": with_a_view_of(lambda: np.zeros((3, 4))),
    "view_of_a_reshaped_array": with_a_view_of(lambda: np.zeros(12).reshape(3, 4)),
    "shape_changed_in_place": changed(lambda: [np.zeros(2)] * 2, reshape),
    "class_changed_in_place": changed(Even, switch_class),
    "its_own_vars": made_late(Dotted, raise_item),
    "tuple_with_attributes": counted(Marked),
    "keys_in_a_cycle": made_late(towns, travel),
    "deleted_generator": Kind(levels, use_up_once),
    "weak_proxy": changed(
        lambda: [own := Even(), weakref.proxy(own)], lambda held: raise_count(held[1])
    ),
    "overlapping_views": made_late(overlapping, through_the_other),
    "spawning": changed(lambda: np.random.default_rng(0), lambda rng: rng.spawn(1)[0].random()),
    "spawning_from_np_random": Kind(int, lambda env, _: env.np_random.spawn(1)[0].random()),
    "seed_sequence": changed(
        lambda: np.random.SeedSequence(0), lambda seeds: seeds.spawn(1)[0].generate_state(1)[0]
    ),
    "python_random": changed(lambda: random.Random(0), lambda own: own.gauss()),
    "remade_iterator": replaced(lambda: None, lambda _: iter(range(9)), next),
    "remade_generator": replaced(lambda: None, lambda _: levels(), next),
    "on_its_class": Kind(int, on_its_class),
    "unused_lock": changed(threading.Lock, lambda lock: lock.locked()),
    "unused_iterator": changed(itertools.count, lambda _: 0),
}
"""These come back, and nothing is said."""

FOREIGN = {
    "count": changed(itertools.count, next),
    "cycle": changed(lambda: itertools.cycle(range(97)), next),
    "list_iterator": changed(lambda: iter([*range(999)]), next),
    "generator": changed(levels, next),
    "late_generator": made_late(levels, next),
    "closure": changed(closure, lambda count: count()),
    "bound_method": changed(lambda: itertools.count().__next__, lambda count: count()),
    "partial": changed(lambda: functools.partial(next, itertools.count()), lambda count: count()),
    "iterator_in_a_dict": changed(lambda: {"levels": levels()}, lambda d: next(d["levels"])),
    "appended_iterators": grown(list, lambda held, n: held.append(iter([n]))),
    "text_stream": changed(io.StringIO, lambda stream: stream.write("a") + stream.tell()),
    "queue": changed(queue.Queue, lambda waiting: (waiting.put(0), waiting.qsize())[1]),
    "thread_local": changed(
        threading.local, lambda own: vars(own).setdefault(len(vars(own)), len(vars(own)))
    ),
    "mapping": indexed(lambda: mmap.mmap(-1, 1)),
    "temporary_file": changed(temporary_file, lambda file: file.read(1)[0]),
    "database": changed(database, lambda db: db.execute("insert into visits values (0)").lastrowid),
    "masked_array": indexed(lambda: np.ma.zeros(2)),
    "hidden_from_pickle": counted(Closing),
    "weak_reference_moved": changed(lambda: [None, *map(Town, range(1, 97))], point_on),
    "row_of_a_table": made_late(table_and_row, raise_field),
    "view_of_objects": with_a_view_of(lambda: np.zeros((3, 4), object)),
    "left_to_a_closure": changed(list_and_its_append, let_go_and_grow),
    "beside_a_simulator": made_late(
        lambda: types.SimpleNamespace(n=0, body=type("Body", (), {"__module__": "Box2D"})()),
        raise_count,
    ),
    "huge_array": indexed(lambda: np.zeros(2_200_000)),
    "long_list": indexed(lambda: [0] * 100_001),
    "bounds_of_a_space": changed(
        lambda: gymnasium.spaces.Box(0, 1, (1,)), lambda box: np.add(box.high, 1, out=box.high)[0]
    ),
    "drawn_by_the_constructor": changed(lambda: random.SystemRandom().random(), float),
}
"""These may be lost, and must then be named."""

KINDS = PLAIN | FOREIGN
