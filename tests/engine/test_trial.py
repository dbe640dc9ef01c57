"""A restore is exact or refused, wherever the env keeps its state."""

import contextlib
import itertools
import logging
import os
import pickle
import random
import signal
import socket
import sqlite3
import time
import tracemalloc
from functools import partial
from typing import ClassVar

import cv2
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import vecenv
from tests.engine.hideouts import (
    HARMLESS,
    KINDS,
    LOST,
    PLAIN,
    SHARED,
    Hiding,
    hiding,
    use_a_resource,
)
from tests.interruptions import (
    assert_resumes,
)
from tests.matrix import cases, sampled
from tests.support import ROOT, assert_same, run_script
from vecenv import VecEnv, VecEnvError
from vecenv._recovery.state import sets

pytestmark = pytest.mark.usefixtures("torch_workers")


def play(envs, steps, seed=0):
    """Every env gets the same actions. Each row of the result is one env's."""
    space, rows = envs.single_action_space, []
    space.seed(seed)
    for _ in range(steps):
        observations, *others = envs.step(np.stack([space.sample()] * envs.num_envs))[:4]
        rows.append(np.column_stack([observations.reshape(envs.num_envs, -1), *others]))
    return np.stack(rows, 1)


def branch(envs, before, after):
    """Restore env 0 in all envs, which must then play as it did. The result is the way."""
    envs.reset(seed=3)
    if before:
        play(envs, before)
    [root] = envs.snapshot([0])
    expected = play(envs, after, seed=1)[0]
    envs.restore(root)
    for played in play(envs, after, seed=1):
        assert_same(played, expected)
    return "copied" if "copied" in repr(root) else "replayed"


def outcome(factory, workers, before=4, after=30):
    with VecEnv([factory] * 2, journal=True, num_workers=workers) as envs:
        try:
            return branch(envs, before, after)
        except VecEnvError as error:
            return f"refused: {error}"


@sampled("seed", range(120), range(8))
def test_no_branch_is_wrong_and_no_plain_env_is_refused(seed):
    rng = random.Random(seed)
    kinds = rng.sample(sorted(PLAIN), 2) + rng.sample(sorted(KINDS.keys() - {"clock"}), seed % 3)
    length, workers = rng.choice([5, 9, 100]), rng.choice([1, 2])
    factory = hiding(*kinds, at_reset=rng.random() < 0.3, length=length)
    result = outcome(factory, workers, rng.choice([0, 3, length, 25]), after=320)
    exact = PLAIN | HARMLESS | (SHARED if workers == 2 else {})
    assert not (result.startswith("refused") and exact.keys() >= set(kinds)), result


@pytest.mark.parametrize("workers", [1, 2])
def test_plain_attributes_are_copied(workers):
    assert outcome(hiding(*PLAIN, length=100), workers, before=50) == "copied"


@pytest.mark.parametrize("kind", HARMLESS)
def test_what_does_not_matter_does_not_stand_in_the_way(kind):
    way = "replayed" if kind == "iterator_of_the_episode" else "copied"
    assert outcome(hiding(kind), workers=1) == way


def test_what_a_worker_shares_comes_along_if_it_has_one_env():
    assert outcome(hiding(*SHARED), workers=2, before=0) == "copied"


@cases(
    "kind,cause",
    [
        ("module_generator", "draw from hideouts.RNG"),
        ("module_counter_that_shows_late", "hideouts.CALLS has changed"),
        ("class_space", "draw from Hiding.rival_moves"),
        ("torch", "np.random, random or torch"),
        ("lasting_iterator_that_shows_late", "Hiding.ticks"),
        ("class_window_that_shows_late", "Hiding.window has changed"),
        ("tensor_that_shows_late", "Hiding.stock"),
        ("clock", "does not play the same twice"),
    ],
    [
        ("module_counter_that_shows_rarely", "hideouts.CALLS has changed"),
        ("module_dict_that_shows_late", "hideouts.STATS has changed"),
        ("module_dict", "hideouts.STATS has changed"),
        ("other_class_counter", "Dealer.dealt has changed"),
        ("numpy", "np.random, random or torch"),
        ("module_iterator", "hideouts.TICKETS"),
    ],
)
def test_a_refusal_names_the_cause_before_any_draw_has_happened(kind, cause):
    assert kind in SHARED | LOST and cause in outcome(hiding(kind), workers=1, before=0)


def test_a_refusal_names_the_step_and_the_value_and_changes_nothing():
    with VecEnv([hiding("class_counter")] * 2, journal=True, num_workers=1) as envs:
        envs.reset(seed=0)
        [root] = envs.snapshot([0])
        told = r"1 step after the restore, the reward was \d+.0 in place of \d.0.*Hiding.visits"
        with pytest.raises(VecEnvError, match=told):
            envs.restore(root)
        assert envs.step([0, 0])[1].tolist() == [1, 2]


def test_a_snapshot_from_a_worker_of_its_own_is_refused_in_a_shared_one():
    with VecEnv([hiding("module_counter")] * 3, journal=True, num_workers=2) as envs:
        envs.reset(seed=0)
        pids = envs._pool.call([0, 1, 2], lambda _: os.getpid())
        alone = next(env_id for env_id, pid in enumerate(pids) if pids.count(pid) == 1)
        [root] = envs.snapshot([alone])
        envs.restore(root, [alone])
        with pytest.raises(VecEnvError, match="CALLS"):
            envs.restore(root)


def test_a_setting_that_has_changed_comes_back_for_all_envs_of_a_worker_or_for_none():
    with VecEnv([hiding("setting")] * 2, journal=True, num_workers=1) as envs:
        envs.reset(seed=0)
        [root] = envs.snapshot([0])
        envs.call("set_difficulty", 5)
        with pytest.raises(VecEnvError, match="DIFFICULTY has changed"):
            envs.restore(root, [1])
        envs.restore(root)
        assert envs.step([0, 0])[1].tolist() == [1, 1]


def test_a_new_doubt_gets_a_new_trial():
    class Switching(Hiding):
        def value(self):
            return 0 if self.last < 9 else KINDS["lasting_iterator"](self)

        def step(self, action):
            last, result = self.last, super().step(action)
            self.last = last
            return result

    with VecEnv([partial(Switching, ())], journal=True) as envs:
        assert branch(envs, 2, 5) == "copied"
        envs.set_attr("last", 9)
        play(envs, 12)
        with pytest.raises(VecEnvError, match=r"Switching\.ticks"):
            envs.restore(envs.snapshot())


def test_an_env_that_cannot_be_looked_into_is_replayed():
    class Database(Hiding):
        def __init__(self):
            super().__init__(())
            self.table = sqlite3.connect(":memory:")
            self.table.execute("create table visits(n)")

        def reset(self, **keywords):
            self.table.execute("delete from visits")
            return super().reset(**keywords)

        def value(self):
            return self.table.execute("insert into visits values (0)").lastrowid

    assert outcome(Database, workers=1, before=13) == "replayed"


def test_an_episode_that_is_seeded_from_the_system_is_not_held_against_a_copy():
    class Fresh(Hiding):
        def reset(self, *, seed=None, options=None):
            self.np_random = np.random.default_rng(seed)
            return super().reset()

    factory = partial(Fresh, ["own_generator"])
    assert outcome(factory, workers=1, before=2, after=6) == "copied"


def test_the_clock_in_an_info_is_not_held_against_a_copy():
    with vecenv.make(
        hiding(), 2, wrappers=[wrappers.RecordEpisodeStatistics], journal=True
    ) as envs:
        assert branch(envs, 3, 20) == "copied"


def test_a_trial_makes_only_legal_moves():
    class Strict(Hiding):
        def step(self, action):
            assert action == self.t % 3
            return super().step(action)

        def action_masks(self):
            return np.arange(3) == self.t % 3

    with VecEnv([partial(Strict, ["lasting_iterator"])], journal=True) as envs:
        envs.reset(seed=0)
        with pytest.raises(VecEnvError, match="in a trial"):
            envs.restore(envs.snapshot())


# What a trial must leave alone


@pytest.mark.parametrize("stays_open", [True, False])
def test_a_trial_writes_to_no_file(stays_open, tmp_path):
    class Writing(Hiding):
        def __init__(self):
            super().__init__(())
            self.file = (tmp_path / "steps").open("a") if stays_open else None

        def value(self):
            with contextlib.nullcontext(self.file) if self.file else self.opened() as file:
                print(self.t, file=file, flush=True)
            return 0

        def opened(self):
            return (tmp_path / "steps").open("a")

    with VecEnv([Writing], journal=True) as envs:
        envs.reset(seed=0)
        play(envs, 2)
        envs.snapshot()
        play(envs, 1)
    assert (tmp_path / "steps").read_text().split() == ["1", "2", "3"]


def test_a_trial_lets_no_library_write_a_file(tmp_path):
    class Saving(Hiding):
        def reset(self, **keywords):
            self.episodes = getattr(self, "episodes", 0) + 1
            cv2.imwrite(str(tmp_path / f"{self.episodes}.png"), np.zeros((2, 2), np.uint8))
            return super().reset(**keywords)

    with VecEnv([partial(Saving, ())], journal=True) as envs:
        envs.reset(seed=0)
        envs.restore(envs.snapshot())
    assert [path.name for path in tmp_path.iterdir()] == ["1.png"]


@pytest.mark.parametrize("stays_open", [True, False])
def test_a_trial_sends_nothing_to_a_server(stays_open):
    class Remote(Hiding):
        def __init__(self):
            super().__init__(())
            self.line = stays_open and socket.socket(type=socket.SOCK_DGRAM)

        def value(self):
            with self.line.dup() if self.line else socket.socket(type=socket.SOCK_DGRAM) as line:
                return line.sendto(b"x", address)

    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        address, received = server.getsockname(), 0
        with VecEnv([Remote], journal=True) as envs:
            envs.reset(seed=0)
            play(envs, 2)
            envs.snapshot()
        with contextlib.suppress(BlockingIOError):
            while True:
                received += len(server.recv(9, socket.MSG_DONTWAIT))
    assert received == 2


def test_a_trial_moves_no_file_that_the_env_reads_and_prints_nothing(tmp_path, capfd, caplog):
    class FromFile(Hiding):
        def __init__(self):
            super().__init__(())
            self.levels = (tmp_path / "levels").open("rb", buffering=0)

        def value(self):
            print("step", flush=True)
            logging.getLogger("env").warning("step")
            return self.levels.read(1)[0]

    (tmp_path / "levels").write_bytes(bytes(range(200)))
    with VecEnv([FromFile], journal=True, context="spawn") as envs:
        envs.reset(seed=0)
        envs.snapshot()
        assert envs.step([0])[1] == 0
    assert capfd.readouterr().out.split() == caplog.messages == ["step"]


def test_a_trial_of_slow_steps_is_no_timeout_and_keeps_the_frozen_copy(caplog):
    class Slow(Hiding):
        def value(self):
            time.sleep(0.004)
            return 0

    with VecEnv([partial(Slow, ())], max_restarts=1, worker_timeout=0.5) as envs:
        assert branch(envs, 2, 3) == "copied" and not envs.restart_count


def test_the_callers_own_process_is_tried_too():
    script = f"""
        import sys
        sys.path.insert(0, {str(ROOT)!r})
        import vecenv
        from tests.engine.hideouts import hiding

        for kind in ("own_generator", "numpy"):
            with vecenv.make(hiding(kind), 2, journal=True, num_workers=0) as envs:
                envs.reset(seed=0)
                try:
                    print(len(envs.restore(envs.snapshot([0])[0])))
                except vecenv.VecEnvError as error:
                    print(error)
    """
    accepted, refused = run_script(script).splitlines()
    assert accepted == "2" and "share with your own code" in refused


@pytest.mark.parametrize("keywords", [{"threads": 2, "num_workers": 1}, {"num_workers": 0}])
@pytest.mark.parametrize("kind", ["class_counter", "numpy"])
def test_without_a_trial_a_look_still_refuses(kind, keywords, monkeypatch):
    monkeypatch.setattr("threading.active_count", lambda: 2)
    monkeypatch.setattr(Hiding, "visits", 0)
    with VecEnv([hiding(kind)] * 2, journal=True, **keywords) as envs:
        with pytest.raises(VecEnvError, match=r"Hiding\.visits|np\.random") as refusal:
            branch(envs, 0, 3)
        assert "in a trial" not in str(refusal.value)


def test_without_a_trial_a_cache_does_not_stand_in_the_way():
    with VecEnv([hiding("cache")] * 2, journal=True, threads=2, num_workers=1) as envs:
        assert branch(envs, 3, 9) == "replayed"  # It holds a lock.


def test_a_large_table_is_only_watched(caplog):
    with VecEnv([Reading] * 2, journal=True, num_workers=1) as envs:
        assert branch(envs, 3, 9) == "copied"
        envs.save_state("state")
        assert not caplog.messages
        envs.call("edit")
        envs.save_state("state")
    assert "changes in Reading.table are not stored" in caplog.text


class Reading(Hiding):
    table: ClassVar = {number: [number] for number in range(20_000)}

    def __init__(self):
        super().__init__(())

    def value(self):
        return self.table[self.draw()][0]

    def edit(self):
        self.table[7][0] += 1


# Pictures


class Animated(Hiding):
    render_mode, frames_drawn, has_a_screen = "rgb_array", 0, False

    def render(self):
        Animated.frames_drawn += 1
        Animated.has_a_screen = True
        return np.full((2, 2, 3), self.t)


def test_what_only_drawing_changes_is_no_state():
    with VecEnv([partial(Animated, ())] * 2, journal=True, num_workers=1) as envs:
        envs.reset(seed=0)
        roots = envs.snapshot([0])
        for _ in range(2):
            envs.render(), envs.call("render")
            envs.restore(roots, [1])
        envs.save_state("state")
    with VecEnv([partial(Animated, ())] * 2, journal=True, num_workers=1) as envs:
        envs.load_state("state")
        assert envs.get_attr("has_a_screen") == (False, False)


class Drawing(Hiding):
    """Its picture shows a trail that lies outside its attributes."""

    render_mode = "rgb_array"

    def __init__(self):
        super().__init__(())
        self.trail = sqlite3.connect(":memory:")
        self.trail.execute("create table marks(n)")

    def reset(self, **keywords):
        self.trail.execute("delete from marks")
        return super().reset(**keywords)

    def value(self):
        self.trail.execute("insert into marks values (0)")
        return 0

    def render(self):
        return np.full((2, 2, 3), self.trail.execute("select count(*) from marks").fetchone()[0])


@cases(
    "env,way",
    [(Drawing, "replayed"), ("CartPole-v1", ""), ("ALE/Pong-v5", "copied")],
    [("minigrid:MiniGrid-Empty-5x5-v0", "copied"), ("FrozenLake-v1", "")],
)
def test_render_is_restored_and_a_snapshot_leaves_it_alone(env, way):
    """Once pygame has drawn, it may run a thread, and then the way is not tried."""
    options = {} if env is Drawing else {"render_mode": "rgb_array"}
    with vecenv.make(env, 2, journal=True, num_workers=1, **options) as envs:
        envs.reset(seed=0)
        for _ in range(3):
            envs.step([1, 0])
        picture, [root] = envs.render()[0], envs.snapshot([0])
        assert_same(envs.render()[0], picture)
        for _ in range(3):
            envs.step([1, 1]), envs.render()
        envs.restore(root)
        assert way in repr(root)
        assert_same(envs.render(), (picture, picture))


# Heals and checkpoints


@pytest.mark.parametrize("at_reset", [False, True])
def test_variables_and_sets_resume_and_heal(at_reset, caplog):
    factory = hiding(*SHARED, *PLAIN, at_reset=at_reset)
    make = partial(VecEnv, [factory] * 2, num_workers=2, max_restarts=2)
    with make() as envs:
        envs.reset(seed=0)
        play(envs, 24)
        envs.save_state("state")
        expected = play(envs, 30)
    with make() as envs:
        for rebuilds in (False, True):
            envs.load_state("state")
            if rebuilds:
                envs._pool.frozen_copies.forget()
                envs._pool.frozen_copies.stop()
                os.kill(envs.worker_pids[0], signal.SIGKILL)
            assert_same(play(envs, 30), expected)
    [restart] = caplog.messages
    assert "rebuilt" in restart and "is exact" in restart


def test_a_seeded_reset_seeds_torch_in_each_worker():
    runs = []
    for _ in range(2):
        with VecEnv([hiding("torch")] * 2, num_workers=2) as envs:
            envs.reset(seed=0)
            runs.append(play(envs, 3))
    assert_same(*runs)
    assert not np.array_equal(*runs[0])


def test_a_counter_that_envs_share_resumes_and_is_named_with_other_workers(caplog):
    make = partial(VecEnv, [hiding("module_counter", at_reset=True)] * 3, journal=True)
    before, after = lambda envs: (envs.reset(seed=0), play(envs, 24)), lambda envs: play(envs, 30)
    assert_resumes(partial(make, num_workers=2), before, after)
    assert not caplog.messages
    for workers in (1, 3):
        caplog.clear()
        with make(num_workers=workers) as envs:
            envs.load_state("state")
        assert "hideouts.CALLS has changed" in caplog.text


def test_a_new_process_sets_up_what_a_variable_says_is_there(caplog):
    class Connected(Hiding):
        def value(self):
            return use_a_resource(self)

    make = partial(VecEnv, [partial(Connected, (), at_reset=True)] * 2, journal=True)
    with make(num_workers=1) as envs:
        envs.reset(seed=0)
        for steps in (3, 20):
            play(envs, steps)
            envs.save_state(f"after {steps}")
    for steps, workers in [(3, 2), (20, 1)]:
        with make(num_workers=workers) as envs:
            envs.load_state(f"after {steps}")
            assert [envs.step([0, 0])[1].tolist() for _ in range(10)].count([1, 1]) == 1
    assert not caplog.messages


def test_envs_that_were_made_with_other_seeds_each_take_their_own_snapshots():
    class Seeded(Hiding):
        def __init__(self, seed):
            super().__init__(())
            self.seed = seed

        def value(self):
            return self.seed

    with VecEnv([partial(Seeded, 1), partial(Seeded, 2)], journal=True, num_workers=1) as envs:
        envs.reset(seed=0)
        envs.restore(roots := envs.snapshot())
        with pytest.raises(VecEnvError, match=r"env 1: it was made with another Seeded\.seed"):
            envs.restore(roots[0])


def test_an_iterator_of_a_module_is_named_by_the_save_and_the_load(caplog):
    with VecEnv([hiding("module_iterator", at_reset=True)], journal=True) as envs:
        envs.reset(seed=0)
        play(envs, 24)
        envs.save_state("state")
    with VecEnv([hiding("module_iterator", at_reset=True)], journal=True) as envs:
        envs.load_state("state")
    assert ["hideouts.TICKETS" in message for message in caplog.messages] == [True, True]


def test_reading_a_value_is_no_call_that_a_replay_must_repeat():
    with VecEnv([hiding()], journal=True) as envs:
        envs.reset(seed=0)
        history = envs._pool.journal.records[0].history
        assert envs.get_attr("t") == envs.call("t") == (0,) and not history.called
        envs.get_attr("draw")
        assert history.called


# Sets and memory


@pytest.mark.parametrize("seed", range(3))
def test_an_arranged_set_goes_on_as_its_original(seed):
    def change(value, rng):
        def item():
            return [rng.randrange(200), (rng.randrange(9), 1), str(rng.randrange(99))][seed]

        match rng.randrange(9):
            case 0:
                value |= {item() for _ in range(rng.randrange(30))}
            case 1:
                value -= {item() for _ in range(rng.randrange(90))}
            case 2 | 3 if value:
                value.pop()
            case _:
                value ^= {item()}

    for number in range(150):
        original, rng = set(), random.Random(number)
        for _ in range(rng.randrange(60)):
            change(original, rng)
        sets.arrange(copy := {"other"}, list(original), sets.layout_of(original))
        rngs = random.Random(number), random.Random(number)
        for _ in range(40):
            change(original, rngs[0]), change(copy, rngs[1])
            assert list(copy) == list(original)


@pytest.mark.parametrize(
    "layout", [[bytes(7), 0], [bytes([1] + [2] * 7), 0], [bytes([1, 1]).ljust(8, b"\0"), 0]]
)
def test_a_layout_that_would_break_a_set_is_refused(layout):
    with pytest.raises(ValueError, match="does not fit"):
        sets.arrange({3}, [3], layout)


def test_a_set_whose_hashes_have_changed_still_holds_its_items():
    sets.arrange(value := set(), [3], [bytes([1]).ljust(8, b"\0"), 0])
    assert 3 in value and len(value) == 1


@pytest.mark.fresh_workers
def test_new_workers_order_strings_alike(monkeypatch):
    class Rooms(Hiding):
        def __init__(self):
            super().__init__(["set_of_names"])
            self.texts = spaces.Text(20)

    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    assert outcome(Rooms, workers=2) == "copied"
    with (
        VecEnv([hiding()], journal=True) as envs,
        VecEnv([hiding()], num_workers=0, journal=True) as own,
    ):
        own.reset(seed=0)
        with pytest.raises(VecEnvError, match="PYTHONHASHSEED"):
            envs.restore(own.snapshot())


def test_the_snapshots_of_a_replayed_episode_share_their_actions():
    class Endless(gymnasium.Env):
        observation_space, action_space = spaces.Discrete(1), spaces.Discrete(1)

        def reset(self, *, seed=None, options=None):
            self.clock = itertools.count()
            return 0, {}

        def step(self, action):
            return 0, next(self.clock), False, False, {}

    def bytes_of_the_next(steps):
        before = tracemalloc.get_traced_memory()[0]
        for _ in range(steps):
            envs.step([0])
            kept.extend(envs.snapshot())
        return tracemalloc.get_traced_memory()[0] - before

    with VecEnv([Endless], journal=True) as envs:
        envs.reset(seed=0)
        kept = []
        tracemalloc.start()
        try:
            _, early, _, late = map(bytes_of_the_next, [10, 100, 500, 100])
        finally:
            tracemalloc.stop()
        assert late < 1.3 * early
        for length in (300, 710, 5):
            envs.restore(pickle.loads(pickle.dumps(kept[length - 1])))
            envs.step([0])
            envs.restore(envs.snapshot())
            assert envs.step([0])[1] == length + 1


# Vector wrappers


def test_a_restore_does_not_go_past_a_gymnasium_wrapper():
    with vecenv.make("CartPole-v1", 2, journal=True, num_workers=0) as envs:
        outer = wrappers.vector.ClipReward(envs, 0, 1)
        outer.reset(seed=0)
        envs.restore(roots := envs.snapshot())
        normalised = wrappers.vector.NormalizeReward(outer)
        normalised.reset(seed=0)
        with pytest.raises(VecEnvError, match="vector wrapper NormalizeReward,"):
            normalised.unwrapped.restore(roots)


def test_a_restore_does_not_go_past_an_sb3_wrapper():
    from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

    from vecenv.sb3 import SB3VecEnv

    with SB3VecEnv([partial(gymnasium.make, "CartPole-v1")], journal=True, num_workers=0) as envs:
        first, roots = envs.reset(), envs.snapshot()
        outer = VecFrameStack(VecNormalize(envs), 2)
        with pytest.raises(VecEnvError, match="VecFrameStack, VecNormalize"):
            outer.restore(roots)
        del outer
        assert_same(envs.restore(roots), first)
