"""What a checkpoint holds of an env's state, and what is said when that is not enough."""

import collections
import dataclasses
import enum
import functools
import itertools
import random
import socket
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.envs import play
from tests.lasting import Curriculum, Gambler, Hidden, Short
from tests.support import assert_same
from vecenv._core.archive import read_archive, write_archive

Mood = enum.Enum("Mood", ["CALM", "WILD"])
Visit = collections.namedtuple("Visit", ["place", "weight"])


@dataclasses.dataclass
class Ledger:
    entries: list


class Hoarder(Short):
    """Keeps one of each kind of value that the format has. The kept files are of it."""

    def __init__(self):
        self.table = np.zeros((2, 3), np.float32)
        self.row = self.table[1]
        self.rule, self.own = max, random.Random(1)
        self.legacy = np.random.RandomState(2)
        self.counts, self.seen = collections.Counter(), set()
        self.by_action = collections.defaultdict(list)
        self.recent = collections.deque(maxlen=2)
        self.ledger, self.mood, self.fresh = None, Mood.CALM, True

    def pay(self, action):
        action = int(action)
        vars(self).pop("fresh", None)
        draws = self.own.random() + self.legacy.normal() + np.random.random()
        self.row[action] += np.float32(draws)  # NumPy 1 would add in float64.
        self.counts[action] += 1
        self.seen.add(frozenset({action, "x"}))
        self.by_action[action].append(np.float16(self.np_random.random()))
        self.recent.append(Visit((action, b"\xff"), float("inf")))
        self.mood = Mood.WILD if self.mood is Mood.CALM else Mood.CALM
        if self.ledger is None:
            self.ledger = Ledger([])
            self.entries = self.ledger.entries
        self.entries.append(collections.OrderedDict(env=self, action=action))
        return self.table.sum() + np.float32(len(self.ledger.entries))

    def hoard(self):
        assert all(entry["env"] is self for entry in self.ledger.entries)
        plain = self.table, self.counts, self.by_action, self.recent, self.mood
        return repr([*plain, sorted(map(len, self.seen)), self.rule, hasattr(self, "fresh")])


class Tally(gymnasium.RewardWrapper):
    """Its count is in a closure, where only `state_dict` finds it."""

    def __init__(self, env):
        super().__init__(env)
        self.count = itertools.count().__next__

    def reward(self, reward):
        return reward + self.count()

    def state_dict(self):
        self.load_state_dict(state := {"next": np.array([self.count()])})
        return state

    def load_state_dict(self, state):
        self.count = itertools.count(int(state["next"][0])).__next__


def hoarder():
    return Tally(Hoarder())


def make(factory, num_envs=1, **keywords):
    defaults = {"num_workers": 1, "context": "fork", "journal": True}
    return vecenv.VecEnv([factory] * num_envs, **defaults | keywords)


def saved(factory, path, num_envs=1, **keywords):
    with make(factory, num_envs, **keywords) as envs:
        play(envs, 27)
        envs.save_state(path)
    return path


@pytest.mark.parametrize("kept", [None, 2, 3], ids=["new file", "kept format 2", "kept format 3"])
def test_every_kind_of_plain_value_comes_back(kept, tmp_path):
    path = Path(__file__).parent / f"hoarder-format-{kept}.checkpoint"
    path = path if kept else saved(hoarder, tmp_path / "state")
    with make(hoarder) as envs:
        play(envs, 27)
        expected = envs.call("hoard"), play(envs, 30, reset=False), envs.call("hoard")
    with make(hoarder) as envs:
        for _ in ("new envs", "used envs"):
            envs.load_state(path)
            hoard = envs.call("hoard")
            assert_same((hoard, play(envs, 30, reset=False), envs.call("hoard")), expected)


class Nesting(Short):
    """Has what version 2 skipped, or labelled otherwise. A kept file is of it."""

    def __init__(self):
        self.inner = [gymnasium.make("CartPole-v1"), gymnasium.make("MountainCar-v0")]
        self.unstored = [shared := [], 1j]
        self.parts = [shared, float, collections.defaultdict(lambda: 3), abs, round]

    def reset(self, **keywords):
        result = super().reset(**keywords)
        self.t_start = int(self.np_random.integers(99))
        self.draw = functools.partial(np.random.Generator.random, self.np_random)
        for env in self.inner:
            env.reset(seed=self.t_start)
        return result

    def pay(self, action):
        _, kind, counts, size, _ = self.parts
        counts[len(counts)] += 1
        inner = [env.step(0)[0][0] + len(env.unwrapped.spec.id) for env in self.inner]
        drawn = self.draw() + 2 * self.np_random.random()
        return size(kind(-len(counts))) + self.t_start + drawn + round(float(max(inner)), 3)


def test_a_file_of_version_2_finds_the_objects_that_it_means():
    with make(Nesting) as envs:
        play(envs, 27)
        expected = play(envs, 30, reset=False)
    with make(Nesting) as envs:
        for _ in ("new envs", "used envs"):
            envs.load_state(Path(__file__).parent / "nesting-format-2.checkpoint")
            assert_same(play(envs, 30, reset=False), expected)


def test_settings_stay_those_of_the_factory_and_are_named(tmp_path, caplog):
    def labelled(label):
        env = Curriculum()
        env.label = label
        return env

    path = saved(lambda: labelled("old"), tmp_path / "state")
    with make(lambda: labelled("new")) as envs:
        envs.load_state(path)
        assert envs.get_attr("label") == ("new",) and envs.get_attr("level")[0] >= 4
    assert "made with another Curriculum.label" in caplog.text


class Clocked(Short):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, time.perf_counter(), *rest


@pytest.mark.parametrize(
    ("factory", "advice"),
    [(Hidden, r"in Hidden\.count.*state_dict\(\)"), (Clocked, r"the clock.*state_dict\(\)")],
)
def test_verify_names_the_cause_and_changes_nothing(factory, advice, tmp_path):
    (tmp_path / "state").write_text("earlier")
    with make(factory) as envs:
        seen = play(envs, 18)[-1][0]
        with pytest.raises(vecenv.VecEnvError, match=f"would not load.*{advice}") as caught:
            envs.save_state(tmp_path / "state", verify=True)
        assert caught.value.env_ids == (0,)
        assert envs.step([0])[0] == seen + 1
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_envs_that_exist_only_once_cannot_be_verified(tmp_path):
    def listening():
        env = Curriculum()
        env.socket = socket.socket(socket.AF_UNIX)
        env.socket.bind("socket")
        return env

    with make(listening) as envs:
        play(envs, 3)
        with pytest.raises(vecenv.VecEnvError, match=r"no second set.*without verify=True"):
            envs.save_state(tmp_path / "state", verify=True)
    assert not list(tmp_path.iterdir())


def test_global_generators_need_the_same_workers(tmp_path):
    path = saved(Gambler, tmp_path / "state", 2)
    refusal = pytest.raises(vecenv.VecEnvError, match="only with num_workers=1")
    with make(Gambler, 2, num_workers=2) as envs, refusal:
        envs.load_state(path)


def test_an_env_that_was_made_differently_is_told_which_setting(tmp_path):
    path = saved(lambda: gymnasium.make("Pendulum-v1"), tmp_path / "state")
    refusal = pytest.raises(vecenv.VecEnvError, match=r"made with another PendulumEnv\.g\b")
    with make(lambda: gymnasium.make("Pendulum-v1", g=3.0)) as envs, refusal:
        envs.load_state(path)


def test_a_call_that_changed_a_simulator_is_named(tmp_path):
    class Skipping(Short):
        def reset(self, **keywords):
            self.ticks = itertools.count()
            return super().reset(**keywords)

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, self.tick(), *rest

        def tick(self):
            return next(self.ticks)

    with make(Skipping) as envs:
        play(envs, 2)
        envs.call("tick")
        envs.step([0])
        with pytest.raises(vecenv.VecEnvError, match=r"a `call` may have changed it.*set_attr"):
            envs.save_state(tmp_path / "state", verify=True)


def test_a_state_dict_needs_its_layer(tmp_path):
    path = saved(lambda: Tally(Short()), tmp_path / "state")
    with make(Short) as envs, pytest.raises(vecenv.VecEnvError, match="no Tally with a load_state"):
        envs.load_state(path)


@pytest.mark.parametrize(
    ("state", "error", "message"),
    [
        (lambda: 1 / 0, vecenv.VecEnvError, r"state_dict\(\) failed.*ZeroDivisionError"),
        (lambda: {"rule": max}, TypeError, "'rule'"),
    ],
)
def test_a_bad_state_dict_stops_only_the_save(state, error, message, tmp_path):
    class Faulty(Tally):
        def state_dict(self):
            return state()

    with make(lambda: Faulty(Short()), max_restarts=1) as envs:
        play(envs, 20)
        with pytest.raises(error, match=f"Cannot save.*{message}"):
            envs.save_state(tmp_path / "state")
        assert envs.step([0])[0].tolist() == [[5]] and envs.restart_count == 0


@pytest.mark.parametrize(
    "tree",
    [
        ["object", "+a", "subprocess.Popen", [], [], [], ["true"], ["args"]],
        ["object", "+a", "this.Unimported", [], [], [], [], []],
        ["object", "+a", "gymnasium.vector.async_vector_env.AsyncVectorEnv", [], [], [], [], []],
        ["object", "+a", "bytearray", [1 << 40], [], [], [], []],
        ["object", None, "os.stat_result", [["tuple", []]], [], [], [], []],
        ["object", "+a", "defaultdict", [["class", "builtins.exit"]], [], [], [], []],
        ["enum", "builtins.print", "text"],
        ["enum", f"{__name__}.Ledger", []],
        ["array", "+a", "|O", [1], [0], bytes(8)],
        ["array", "+a", [("a", "|O")], [1], [0], bytes(8)],
        ["array", "+a", "<f4", [1 << 40], [0], bytes(8)],
        ["view", "+a", ["array", "+b", "<f4", [2], [0], bytes(8)], "<f4", [2], 0, [1 << 30]],
        ["view", "+a", ["array", "+b", "O", [1], [0], [None]], "<i8", [1], 0, [8]],
        ["generator", "+a", {"bit_generator": "seed"}, None],
        ["generator", "+a", None, [0, [], 1 << 40, 0]],
        ["emulator", "Curriculum", b""],
        ["same", "nowhere"],
        ["call", "exit"],
        {"not": "a tree"},
    ],
    ids=lambda tree: repr(tree)[:40],
)
def test_a_file_makes_only_plain_values(tree, tmp_path):
    path = saved(Curriculum, tmp_path / "state", num_workers=0)
    content = read_archive(path, "checkpoint", 4)
    content["envs"][0]["state"]["attributes"]["Curriculum.level"] = tree
    write_archive(path, "checkpoint", 4, content)
    with make(Curriculum, num_workers=0) as envs, make(Curriculum, num_workers=0) as other:
        play(envs, 10), play(other, 10)
        with pytest.raises(vecenv.VecEnvError, match=r"stored Curriculum\.level does not fit"):
            envs.load_state(path)
        assert_same(play(envs, 20, reset=False), play(other, 20, reset=False))
    assert "this" not in sys.modules
