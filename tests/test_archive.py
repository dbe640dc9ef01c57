"""A checkpoint or episode loads as it was saved, or is refused by name and at little cost."""

import dataclasses
import io
import json
import random
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest

import vecenv
from tests.envs import cartpole, play
from tests.support import ROOT, assert_same
from vecenv._core import archive
from vecenv._core.archive import read_archive, write_archive
from vecenv.sampling import Episode

EPISODE = ROOT / "tests/sampling/counter-format-1.episode"
ODD = [
    None,
    True,
    -1,
    0,
    2**70,
    10**400,
    1.5,
    "",
    "seed",
    b"x",
    [],
    [[]],
    [None] * 2,
    {},
    (),
    (1, 2),
]
ODD += [{1: 2}, np.array(3), np.array(["a"]), np.zeros((2, 0)), np.zeros(3), np.float32(1)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "odd.file"


def npy(shape, descr, data=b""):
    file = io.BytesIO()
    header = {"shape": shape, "descr": descr, "fortran_order": False}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue() + data


def zipped(value='{"array": 0}', array=b"", method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        text = f'{{"format": "vecenv test", "version": 1, "content": {{"x": {value}}}}}'
        archive.writestr("content.json", text)
        archive.writestr("0.npy", array)
    return file.getvalue()


def declaring(data, field, size):
    """The zip, with another size in the directory's entry of content.json."""
    at = data.index(b"PK\1\2") + {"compressed": 20, "expanded": 24}[field]
    return data[:at] + struct.pack("<I", size) + data[at + 4 :]


MEGABYTE = npy((1 << 20,), "u1", bytes(1 << 20))
HOSTILE = {
    "used twice": lambda: zipped(json.dumps([{"array": 0}] * 1000), MEGABYTE),
    "more than 300 times": lambda: zipped("[" + "[]," * 1_000_000 + "0]"),
    "another method": lambda: zipped("0", method=zipfile.ZIP_BZIP2),
    "more bytes than the file": lambda: declaring(zipped("0"), "compressed", 1 << 30),
    "CRC": lambda: declaring(zipped(" " * (20 << 20)), "expanded", 60),
    "has 128 bytes": lambda: zipped(array=npy((1 << 40,), "f8")),
    "has 130 bytes": lambda: zipped(array=npy((1,), "u1", b"ab")),
    "shape .1099511627776,": lambda: zipped(array=npy((1 << 40,), "V0")),
    "shape .1099511627776, 0": lambda: zipped(array=npy((1 << 40, 0), "f8")),
    "shape .-1, -1": lambda: zipped(array=npy((-1, -1), "u1", b"a")),
    "shape .0, 99999999999": lambda: zipped('{"objects": [[0, 99999999999], []]}'),
    "array header": lambda: zipped(array=b"\x93NUMPY\2\0\xff\xff\xff\xff" + bytes(20 << 20)),
    "nested": lambda: zipped("[" * 100_000, method=zipfile.ZIP_STORED),
    "digits": lambda: zipped("7" * 100_000, method=zipfile.ZIP_STORED),
    "'float' is malformed": lambda: zipped(json.dumps({"float": 10**400})),
    "'scalar' is malformed": lambda: zipped('{"scalar": 0}', npy((1,), "u1", b"a")),
}


@pytest.mark.parametrize("reason", HOSTILE)
def test_a_small_file_takes_little_memory(path, reason):
    path.write_bytes(HOSTILE[reason]())
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=rf"odd\.file.*{reason}"):
            read_archive(path, "test", 1)
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_what_comes_near_a_limit_still_loads(path):
    content = {
        "frames": np.zeros((8, 480, 640, 3), np.uint8),
        "dull": ["a" * 4_000_000, [None] * 50_000],
        "brackets": '\\"[' * 300 + "1" * 5000,
        "deep": nested(198),
        "large": 10**4299,
        "empty": np.empty((200_000, 0, 640)),
        "fields": np.zeros(2, [("地", "f4")]),
    }
    write_archive(path, "test", 1, content)
    loaded = read_archive(path, "test", 1)
    for name, value in content.items():
        same = loaded[name] == value
        assert same.all() if isinstance(value, np.ndarray) else same


@pytest.mark.parametrize(
    "make",
    [
        lambda: nested(199),
        lambda: 10**4300,
        lambda: np.empty((1 << 40, 0)),
        lambda: np.zeros(1, [(f"field{i}", "u1") for i in range(1000)]),
        lambda: np.zeros(1 << 21, np.uint8),
    ],
)
def test_saving_refuses_what_loading_would(path, make, monkeypatch):
    monkeypatch.setattr(archive, "_MOST_BYTES", 1 << 20)
    with pytest.raises(ValueError, match=r"Cannot save .*odd\.file"):
        write_archive(path, "test", 1, {"x": make()})
    assert not [*path.parent.glob("*odd.file*")]


@pytest.mark.parametrize(
    "change",
    [
        {"rewards": "abc"},
        {"rewards": np.empty((1 << 30, 0))},
        {"terminated": np.zeros(2, bool)},
        {"observations": {"a": 1}},
        {"actions": np.zeros(9)},
        {"infos": []},
        {"frames": 1},
        {"env_id": "0"},
        {"seed": 1.5},
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_episode_with_a_wrong_field_is_neither_saved_nor_loaded(path, change):
    episode = dataclasses.replace(Episode.load(EPISODE), **change)
    with pytest.raises(ValueError, match=r"Cannot save .*odd\.file"):
        episode.save(path)
    write_archive(path, "episode", 1, vars(episode))
    with pytest.raises(ValueError, match=rf"odd\.file.*{next(iter(change))}"):
        Episode.load(path)


@pytest.fixture
def saved(path):
    """An env, and the content of its checkpoint from an episode that began without a seed."""
    with vecenv.VecEnv([cartpole], num_workers=0, journal=True) as envs:
        envs.set_attr("gravity", 9.0)
        play(envs, 1)
        envs.reset()
        play(envs, 2, reset=False)
        envs.save_state(path)
        yield envs, read_archive(path, "checkpoint", 4)


TWISTER = np.random.MT19937(0).state


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("seed", "7"),
        ("seed", -1),
        ("generator", 5),
        ("generator", ({"bit_generator": "seed"}, 0)),
        ("generator", ({"bit_generator": "PCG64", "state": {}}, 0)),
        ("generator", (TWISTER, "0")),
        ("generator", ({**TWISTER, "state": {**TWISTER["state"], "pos": 1 << 30}}, 0)),
        ("finished", "no"),
        ("length", 10**30),
        ("length", 3),
        ("events", {}),
        ("earlier", -1),
        ("called", 1),
        ("state", []),
        ("state", {"attributes": {}}),
        ("next_episode", 10**30),
        ("root_seed", 1.5),
        ("attributes", [{5: (1, False)}]),
        ("attributes", [{"gravity": (1, "no")}]),
        ("attributes", [{"gravity": "ab"}]),
    ],
)
def test_a_checkpoint_with_a_wrong_field_is_refused(path, saved, name, value):
    envs, content = saved
    (record,) = content["envs"]
    (record if name in record else record["episode"])[name] = value
    write_archive(path, "checkpoint", 4, content)
    with pytest.raises(ValueError, match=r"odd\.file is cut short, damaged"):
        envs.load_state(path)


def random_value(rng, depth=3):
    kind = rng.randrange(5) if depth else 4
    if kind == 4:
        return rng.choice(ODD)
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return [list, tuple, lambda v: dict(enumerate(v)), lambda v: np.fromiter(v, object)][kind](
        items
    )


def spoiled(rng, value):
    """A copy in which one part, at any depth, is something else."""
    if not (isinstance(value, dict | list | tuple) and value) or rng.random() < 0.1:
        return rng.choice(ODD)
    if isinstance(value, dict):
        key = rng.choice(list(value))
        return {**value, key: spoiled(rng, value[key])}
    at = rng.randrange(len(value))
    return type(value)([*value[:at], spoiled(rng, value[at]), *value[at + 1 :]])


def loads(load, path):
    try:
        load(path)
    except ValueError as error:
        assert path.name in str(error)
        return False
    return True


def test_random_values_come_back(path):
    rng = random.Random(0)
    content = {str(number): random_value(rng) for number in range(200)}
    write_archive(path, "test", 1, content)
    assert repr(read_archive(path, "test", 1)) == repr(content)


def test_random_damage_under_a_right_crc_loads_or_is_refused_by_name(path):
    with zipfile.ZipFile(EPISODE) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    rng, outcomes = random.Random(0), set()
    for _ in range(300):
        name = rng.choice(["content.json", rng.choice(list(members))])
        data = bytearray(members[name])
        at = rng.randrange(len(data) if name == "content.json" else 80)
        data[at : at + rng.randrange(3)] = rng.choice(
            [b"", b"9" * 12, b"-", b"[", b"(", b"'", b"0"]
        )
        with zipfile.ZipFile(path, "w") as archive:
            for member, whole in members.items():
                archive.writestr(member, bytes(data) if member == name else whole)
        outcomes.add(loads(lambda path: repr(Episode.load(path)), path))
    assert outcomes == {True, False}


def test_random_fields_of_a_checkpoint_replay_or_are_refused_by_name(path, saved):
    envs, content = saved
    rng, record = random.Random(0), content["envs"][0]
    expected = envs.load_state(path)[0]
    # The env alone can judge its options.
    kept = {"options": None}
    for _ in range(100):
        episode = spoiled(rng, record["episode"])
        episode = episode | kept if isinstance(episode, dict) else episode
        write_archive(path, "checkpoint", 4, content | {"envs": [record | {"episode": episode}]})
        try:
            observations, _ = envs.load_state(path)
        except (ValueError, vecenv.VecEnvError) as error:
            assert path.name in str(error)
        except AssertionError as error:  # CartPole's verdict on an action.
            assert "invalid" in str(error) and path.name in error.__notes__[-1]
        else:
            assert_same(observations, expected)
