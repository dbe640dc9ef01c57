"""Which calls are the same run, and who may write in its folder."""

import argparse
import errno
import fcntl
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

from tests.matrix import cases
from tests.media.support import environment
from tests.support import run_python
from tests.train.test_devices import BRIEF
from tests.train.test_runs import contents
from vecenv._cli._runs import read_identity
from vecenv.train import train
from vecenv.train._runs import folder as locking
from vecenv.train._runs.folder import RunFolder
from vecenv.train._setup.fingerprint import fingerprint

pytestmark = pytest.mark.usefixtures("torch_workers", "unscored")
CENTRAL = BRIEF | {"sampling": "central"}


def closure(value):
    return lambda: value


def class_with(value):
    class Own:
        size = value

        def pay(self):
            return self.size

    return Own


def reading_args(**arguments):
    args, config, log = argparse.Namespace(**arguments), arguments, [*arguments.values()]
    return lambda: log.append((args.env, config["env"], config.get("env")))


@pytest.mark.parametrize(
    "make",
    [
        closure,
        class_with,
        lambda x: class_with(x)().pay,
        lambda x: functools.partial(gymnasium.make, "CartPole-v1", max_episode_steps=x),
        lambda x: functools.partial(closure, {"deep": [{x}]}),
        lambda x: eval(f"lambda: make('Env-v{x}')"),
        lambda x: eval("lambda: [size for _ in 'ab']", {"size": x}),
        lambda x: lambda size=x: size,
        lambda x: np.insert(np.zeros(5000), 2500, x),
        lambda x: torch.full((3,), x, dtype=torch.bfloat16),
        lambda x: gymnasium.spaces.Box(0, x, (2,), seed=np.random.default_rng()),
        lambda x: [gymnasium.make, gymnasium.spec][x - 1],
        lambda x: reading_args(env=x),
        lambda x: closure(nn.BatchNorm1d(1).apply(lambda m: m.running_mean.fill_(x))),
    ],
)
def test_other_contents_have_another_fingerprint(make):
    assert fingerprint(make(1)) == fingerprint(make(1)) != fingerprint(make(2))


def test_what_the_code_does_not_read_and_what_is_chance_do_not_count():
    assert fingerprint(reading_args(env=1, steps=5)) == fingerprint(reading_args(env=1, steps=9))
    made = {}

    def remembering(space):
        made["network"] = space

    before = fingerprint(remembering)
    remembering(1)
    assert fingerprint(remembering) == before
    cycle = [np.random.default_rng(), sys.stdout]
    cycle.append(cycle)
    before = fingerprint(cycle)
    cycle[0].random()
    assert fingerprint(cycle) == before
    assert len({fingerprint(closure(nn.Linear(2, 2)), weights=False) for _ in range(2)}) == 1


SCRIPT = """
import dataclasses, enum, functools, gymnasium, numpy
from vecenv.train._setup.fingerprint import fingerprint
Mode = enum.Enum("Mode", "EASY HARD")
@dataclasses.dataclass
class Config:
    names: frozenset = frozenset("abcdefgh")
    mode: Mode = Mode.EASY
class Own(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)
    def __init__(self, config, goal):
        super().__init__()
        self.known = goal in {"north", "south", "east", "west"}
print(fingerprint(functools.partial(lambda **x: Own(Config(), **x), goal=numpy.ones(2))))
"""


@pytest.mark.matrix
def test_a_script_has_the_same_fingerprint_in_each_process():
    printed = [
        run_python("-c", "\n" * seed + SCRIPT, env=environment() | {"PYTHONHASHSEED": str(seed)})
        for seed in (1, 2)
    ]
    assert printed[0].stdout == printed[1].stdout != "", printed[0].stderr


def cartpole(goal):
    return gymnasium.make("CartPole-v1")


def test_another_nameless_argument_is_another_run_and_earlier_runs_still_resume():
    def learn(goal=0, limit=9, width=4, make=cartpole, **more):
        steps = []
        train(
            functools.partial(make),
            "run",
            env_kwargs={"goal": np.full(2, goal)},
            wrappers=[lambda env: gymnasium.wrappers.TimeLimit(env, limit)],
            network=lambda space: nn.Linear(4, width),
            on_update=lambda figures: steps.append(figures["steps"]),
            **CENTRAL | more,
        )
        return steps

    assert learn() == [8, 16, 24]
    before = contents("run")
    others = {
        r"env_kwargs\['goal'\]": {"goal": 1},
        r"wrappers\[0\]": {"limit": 8},
        "network": {"width": 5},
        "env": {"make": functools.partial(cartpole, 1)},
    }
    for name, other in others.items():
        with pytest.raises(FileExistsError, match=f"another run: its {name} had other code"):
            learn(**other)
    assert learn() == [] and contents("run") == before

    saved = json.loads(Path("run/run.json").read_text())
    assert "fingerprints" not in saved["request"]
    fingerprints, plotted_as = saved.pop("fingerprints"), read_identity(Path("run"))
    Path("run/run.json").write_text(json.dumps(saved))
    assert read_identity(Path("run")) != plotted_as
    assert learn(steps=32) == [32]
    assert json.loads(Path("run/run.json").read_text())["fingerprints"] == fingerprints


def test_a_kill_before_there_is_a_run_leaves_a_folder_that_is_taken_again():
    def killed_here(space):
        subprocess.run(["cp", "-r", "first", "run"], check=True)
        raise InterruptedError

    with pytest.raises(InterruptedError):
        train("CartPole-v1", "first", network=killed_here, **CENTRAL)
    [lease] = Path("run").glob(".lease-*")
    lease.rename(f"run/.lease-{locking._machine()}-{os.getpid()}-0-0")  # The id's earlier owner.
    assert Path("run/logs").exists() and not Path("run/run.json").exists()
    train("CartPole-v1", "run", **CENTRAL)
    assert [path.name for path in Path("run").glob(".*")] == [".lock"]

    for path in Path("run").glob("*.*[nt]"):  # Logs without a trainer's mark may be anyone's.
        path.unlink()
    with pytest.raises(FileExistsError, match="holds logs"):
        train("CartPole-v1", "run", **CENTRAL)


def unsupported(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.fixture
def quick_heart(monkeypatch):
    monkeypatch.setattr(locking, "_SECONDS_PER_BEAT", 0.02)


@pytest.mark.parametrize("flock", [unsupported, lambda *_: None])
@pytest.mark.parametrize("machine", [locking._machine(), "another"], ids=["here", "elsewhere"])
def test_a_second_trainer_is_kept_out_without_flock(monkeypatch, quick_heart, flock, machine):
    monkeypatch.setattr(fcntl, "flock", flock)
    with RunFolder("run").claimed():
        monkeypatch.setattr(locking, "_machine", lambda: machine)
        for _ in range(2):
            with pytest.raises(RuntimeError, match="Another vecenv train is running"):
                train("CartPole-v1", "run", **CENTRAL)
    assert not [*Path("run").glob(".lease-*")]


def test_a_silent_trainer_elsewhere_loses_the_folder_and_writes_no_more(monkeypatch, quick_heart):
    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(locking, "_SECONDS_OF_SILENCE", 0.1)
    monkeypatch.setattr(locking, "_beat", lambda *_: None)
    monkeypatch.setattr(locking, "_machine", lambda: "")
    first, second = RunFolder("run"), RunFolder("run")
    with pytest.raises(RuntimeError, match="has taken run over"), first.claimed():
        with second.claimed():
            second.replace("run.json", b"the second's")
        first.replace("run.json", b"the first's")
    assert Path("run/run.json").read_bytes() == b"the second's"


@cases("reaped", [False], [True])
def test_a_killed_trainers_lease_is_void(reaped):
    with subprocess.Popen(["sleep", "60"]) as trainer:
        lease = Path(f".lease-{locking._identity(trainer.pid)}-0")
        lease.touch()
        was_held = locking._is_held(lease)
        trainer.kill()
        os.waitid(os.P_PID, trainer.pid, os.WEXITED | os.WNOWAIT * (not reaped))
        with locking.locked(Path()):
            assert was_held and not lease.exists()
