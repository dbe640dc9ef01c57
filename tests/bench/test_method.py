import itertools
import os
import subprocess
import sys
import time

import gymnasium
import pytest
from gymnasium import spaces

import vecenv
from vecenv._bench.limit import limit
from vecenv._bench.race import Slice, Stepper, cpu_seconds, process_tree, race
from vecenv._core.system import allowed_cores, usable_cores


def counting_env_class():
    """Local, so that it is pickled by value."""

    class Counting(gymnasium.Env):
        observation_space = spaces.Dict(n=spaces.Discrete(4), rest=spaces.Tuple([spaces.Text(3)]))
        action_space = spaces.Discrete(2)

        def __init__(self, folder=None):
            self.folder, self.steps = folder, 0

        def reset(self, *, seed=None, options=None):
            self.age = 0
            return {"n": 0, "rest": ("a",)}, {}

        def step(self, action):
            assert self.age < 3
            self.age += 1
            self.steps += 1
            return {"n": self.age, "rest": ("a",)}, 0.0, self.age == 3, False, {}

        def close(self):
            if self.folder:
                cores = ",".join(map(str, os.sched_getaffinity(0)))
                (self.folder / f"{os.getpid()}-{id(self)}").write_text(f"{cores} {self.steps}")

    return Counting


@pytest.mark.parametrize("recv_size", [None, 1, 2])
def test_only_real_transitions_count(recv_size):
    with vecenv.make(counting_env_class(), 5, num_workers=2) as envs:
        stepper = Stepper.after_reset(envs)
        contender = stepper.first_ready(recv_size) if recv_size else stepper.lock_step()
        counted = 0
        for seconds in [0, 0, 0, 0, 0, 0.01, 0.02]:
            counted += contender(seconds).steps
            assert counted == sum(envs.get_attr("steps"))
        assert counted >= 25


def test_the_limit_pins_one_process_per_core_and_sleeps_between_slices(tmp_path):
    counting, earlier = counting_env_class(), set(process_tree())
    with limit(lambda: counting(tmp_path), 5) as contender:
        turn = contender(0.2)
        processes = set(process_tree()) - earlier
        assert len(processes) == min(usable_cores(), 5)
        before = cpu_seconds(processes)
        time.sleep(0.2)
        assert cpu_seconds(processes) - before < 0.02
    records = [path.read_text().split() for path in tmp_path.iterdir()]
    assert len(records) == 5
    assert {int(core) for core, _ in records} == set(allowed_cores()[: min(usable_cores(), 5)])
    # A process that stopped before the slowest one is credited with the rest of the slice.
    made = sum(int(steps) for _, steps in records)
    assert made <= round(turn.steps) <= round(made * turn.seconds / 0.2)


@pytest.mark.parametrize(
    ("factory", "message"),
    [(lambda: {}["no such level"], "no such level"), (lambda: os._exit(3), "died")],
)
def test_the_limit_reports_a_failing_env(factory, message):
    with pytest.raises(RuntimeError, match=message), limit(factory, 2):
        pass


def test_ratios_are_taken_round_by_round():
    def scripted(*rates):
        remaining = itertools.chain([1], rates)  # the first is the warm-up
        return lambda seconds: Slice(next(remaining), 1.0)

    standings = race({"limit": scripted(100, 10, 1000), "ours": scripted(90, 5, 500)}, rounds=3)
    figures = standings.figures("ours", "limit", frame_skip=4)
    assert figures["share"] == 0.5
    assert (figures["steps_per_second"], figures["frames_per_second"]) == (90, 360)


def test_cpu_time_covers_grandchildren():
    burn = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True)\ninput()"
    relay = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {burn!r}])"
    pipes, earlier = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, process_tree()
    with subprocess.Popen([sys.executable, "-c", relay], **pipes) as child:
        child.stdout.readline()
        spent = cpu_seconds(set(process_tree()) - {*earlier, child.pid})
        child.communicate(b"\n")
    assert spent >= 0.3
