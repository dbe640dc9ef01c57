"""Every heal and every resume equals an unbroken run, or names the attribute that it may lack."""

import enum
import random
import re
import threading
import weakref
from functools import partial
from unittest import mock

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.engine.keepsakes import FOREIGN, PLAIN, Forgetful, Keeping, temporary_file
from tests.interruptions import (
    healed_and_unharmed,
    resumed_and_unbroken,
)
from tests.lasting import Short, Threaded
from tests.matrix import sampled
from vecenv._recovery.state import flatten
from vecenv._recovery.state.tracker import StateTracker

AFTERWARDS = 14


def make(factory, **keywords):
    return vecenv.VecEnv([factory], **{"num_workers": 1, "context": "fork"} | keywords)


def rewards(envs, steps):
    return [float(envs.step([0])[1][0]) for _ in range(steps)]


def begin(envs, steps):
    envs.reset(seed=0)
    return rewards(envs, steps)


def resumed(factory, steps, verify=False):
    """Whether the run goes on as the saved one did. Saving twice must change nothing."""

    def before(envs):
        begin(envs, steps)
        envs.save_state("state", verify=verify)

    after = partial(rewards, steps=AFTERWARDS)
    results, expected, _ = resumed_and_unbroken(
        partial(make, factory), before, after, verify=verify
    )
    return results == expected


def healed(factory, steps):
    stretches = partial(begin, steps=steps), partial(rewards, steps=AFTERWARDS)
    results, expected = healed_and_unharmed(partial(make, factory), *stretches)
    return results[1] == expected[1]


def rebuilt(factory, steps):
    return healed(lambda: Threaded(factory()), steps)


@pytest.mark.parametrize("way", [resumed, healed, rebuilt])
def test_plain_data_of_any_kind_comes_back_and_nothing_is_said(way, caplog):
    assert way(partial(Keeping, [*PLAIN]), 21)
    assert all("The result is exact" in message for message in caplog.messages)


@pytest.mark.parametrize("kind", sorted(FOREIGN.keys() - {"drawn_by_the_constructor"}))
def test_what_is_not_stored_is_named_once_by_the_save_and_once_by_the_load(kind, caplog):
    assert not resumed(partial(Keeping, [kind]), 21)
    saving, loading = caplog.messages
    assert saving.startswith("state may not resume exactly") and "go on exactly" in loading
    assert all(f"Keeping.{kind}" in text and "state_dict()" in text for text in caplog.messages)


CONSTRUCTORS_SEED = sorted(FOREIGN).index("drawn_by_the_constructor") % 12


@sampled("seed", range(12), [(CONSTRUCTORS_SEED + step) % 12 for step in (0, 6)])
def test_any_mixture_is_equal_or_named(seed, caplog):
    rng = random.Random(seed)
    foreign = sorted(FOREIGN)[seed::12]
    kinds = rng.sample([*rng.sample(sorted(PLAIN), 6), *foreign], 6 + len(foreign))
    steps = 4 * rng.randrange(3, 8) + rng.randrange(3)
    for way in (partial(resumed, verify=seed % 2 == 0), healed, rebuilt):
        caplog.clear()
        try:
            equal = way(partial(Keeping, kinds), steps)
        except vecenv.VecEnvError as error:
            equal, said = False, str(error)
        else:
            said = caplog.text
        named = set(re.findall(r"Keeping\.(\w+)", said))
        assert named <= set(foreign)
        if way is healed and "from its frozen copy" in said:
            assert equal or "drawn_by_the_constructor" in foreign  # The unbroken run drew anew.
        else:
            assert named == set(foreign) and "is exact" not in said


def test_a_mujoco_model_that_a_curriculum_edits_is_named(caplog):
    class Heavier(gymnasium.Wrapper):
        def reset(self, **keywords):
            self.unwrapped.model.body_mass[-1] += 1
            return super().reset(**keywords)

    with make(lambda: Heavier(gymnasium.make("InvertedPendulum-v5")), journal=True) as envs:
        for seed in range(3):
            envs.reset(seed=seed)
        envs.save_state("state")
    assert "changes in InvertedPendulumEnv.model are not stored" in caplog.text


def test_what_an_env_lets_go_of_is_not_kept_alive():
    env = Short()
    env.files = [temporary_file()]
    tracker, file = StateTracker(env), weakref.ref(env.files[0])
    tracker.take()
    env.files = None
    assert file() is None


class Unconfigured:
    def __getattribute__(self, name):
        raise RuntimeError(name)


class Unpicklable(set):
    def __getstate__(self):
        raise TypeError


class Comparing(type):
    def __eq__(cls, other):
        return cls is other


def named_by_an_enum():
    value = Forgetful()
    vars(value)[enum.StrEnum("Name", "n").n] = 0
    return value


ODD = {
    "dead proxy": lambda: weakref.proxy(Forgetful()),
    "lazy proxy": Unconfigured,
    "mock of a space": lambda: mock.Mock(spec=gymnasium.spaces.Box),
    "unpicklable set": Unpicklable,
    "unhashable class": Comparing("Compared", (), {}),
    "named by an enum": named_by_an_enum,
    "nested seeds": lambda: np.random.default_rng([[1, 2], [3, 4]]),
    "fields out of order": lambda: np.zeros(2, [("a", "i4"), ("b", "i4")])[["b", "a"]],
}


@pytest.mark.parametrize("kind", ODD)
def test_an_odd_attribute_ends_no_run(kind):
    env = type("Odd", (Short,), {"on_its_class": ODD[kind]()})()
    env.built = ODD[kind]()
    tracker = StateTracker(env)
    env.late = [ODD[kind]()]
    tracker.note_first_reset(0)
    state = tracker.take()
    tracker.put(state)
    assert "Odd.late" in state.left


def test_a_state_dict_answers_for_its_layer(caplog):
    class Answering(Keeping):
        def state_dict(self):
            return {"n": self.mapping[0]}

        def load_state_dict(self, state):
            self.mapping[0] = state["n"]

    assert resumed(lambda: Answering(["mapping"]), 21) and not caplog.messages


def test_a_reset_that_reads_what_it_then_makes_anew_heals(caplog):
    class Collecting(Short):
        _restore_point_every_episode = True
        ticks, level = iter(()), 0

        def reset(self, **keywords):
            self.level += next(self.ticks, 0)
            self.ticks = iter(range(99))
            return super().reset(**keywords)

        def pay(self, action):
            return self.level + next(self.ticks)

    assert rebuilt(Collecting, 26) and "is exact" in caplog.text


def test_a_load_into_used_envs_does_not_keep_what_they_have_used_up(caplog):
    with make(lambda: Keeping(["count"]), journal=True) as envs:
        envs.reset(seed=0)
        envs.save_state("state")
        expected = rewards(envs, AFTERWARDS)
        envs.load_state("state")
        assert rewards(envs, AFTERWARDS) == expected and not caplog.messages


def test_a_used_env_gets_back_a_number_that_came_with_a_resource():
    env = Short()
    tracker = StateTracker(env)
    env.lock, env.level = threading.Lock(), 1
    tracker.note_first_reset(0)
    state, env.level = tracker.take(), 7
    tracker.put(state)
    assert env.level == 1


def test_another_packages_numbers_are_not_stored_as_raw_bytes():
    bfloat16, env = pytest.importorskip("ml_dtypes").bfloat16, Short()
    tracker = StateTracker(env)
    env.many, env.one = np.ones(2, bfloat16), bfloat16(1)
    assert tracker.take().left == ["Short.many", "Short.one"]


class Picking(Short):
    """Pays by the order of a set of strings, which each process has its own way."""

    def __init__(self, keep):
        self.names = keep({f"name {number}" for number in range(40)})

    def pay(self, action):
        return int("".join(name[5:] for name in self.names)[:12])


@pytest.mark.parametrize(
    ("keep", "steps", "cause"),
    [
        (set, 3, r"the set in Picking\.names has its items in another order"),
        (set, 7, r"the set in Picking\.names has its items in another order"),
        (list, 7, r"items of Picking\.names in another order\. The order of a set differs"),
    ],
)
def test_the_order_of_a_set_is_named_as_the_cause(keep, steps, cause, caplog, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "random")
    with make(partial(Picking, keep), journal=True, context=None) as envs:
        envs.reset(seed=0)
        rewards(envs, steps)
        try:
            envs.save_state("state", verify=True)
        except vecenv.VecEnvError as error:
            said = str(error)
        else:
            said = caplog.text
    assert re.search(cause, said) and "state_dict" not in said


def test_a_table_that_stays_is_not_taken_apart_again(monkeypatch):
    env = gymnasium.make("Taxi-v4")
    tracker, keys, attribute = StateTracker(env), [], flatten.Flattener.attribute
    monkeypatch.setattr(
        flatten.Flattener,
        "attribute",
        lambda own, key, value: (keys.append(key), attribute(own, key, value))[1],
    )
    env.reset(seed=0)
    assert "TaxiEnv.P" not in tracker.take().attributes
    assert "TaxiEnv.s" in keys and "TaxiEnv.P" not in keys
    env.unwrapped.P[499][5][0] = (1.0, 0, 0, True)
    assert "TaxiEnv.P" in tracker.take().attributes
