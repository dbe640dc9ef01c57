"""Extensions, and the parts of an observation that only they see."""

import collections
import dataclasses
import functools
import json
import pickle
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from tests.matrix import cases
from tests.train.envs import Doors
from tests.train.stand_in_device import StandInDevice
from tests.train.test_from_python import weights_of
from tests.train.test_several_agents import Nim
from vecenv.train import Extension, load_envs, load_policy, train
from vecenv.train._networks.attributes import Packer

pytestmark = pytest.mark.usefixtures("torch_workers")
QUICK = {"num_envs": 4, "workers": 1, "rollout_steps": 8, "score_episodes": 8, "video_seconds": 0}
BRIEF = QUICK | {"steps": 128, "compile": False, "epochs": 2, "minibatch_size": 16}
BRIEF |= {"sequence_length": 3}


class Levels(gymnasium.Env):
    """Pays its `level` for action 0. The secret is twice the clue."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(clue=spaces.Box(-1, 1, (1,)), secret=spaces.Box(-2, 2, (1,)))
    level, bonus = 1.0, 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.bonus = 0, (options or {}).get("bonus", 0.0)
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), self.level * (action == 0) + self.bonus, self.t == 5, False, {}

    def observe(self):
        clue = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return {"clue": clue, "secret": 2 * clue}


class Contrary(Extension):
    def rewards(self, rollout):
        return torch.tensor(-rollout.rewards)


class Guess(Extension):
    def __init__(self, observation_space, action_space, features):
        super().__init__(observation_space, action_space, features)
        self.head = nn.Linear(features, observation_space["secret"].shape[0])

    def losses(self, batch, features):
        return {"guess": nn.functional.mse_loss(self.head(features), batch.observations["secret"])}


@dataclasses.dataclass
class Moments:
    total: float = 0.0


class Restless(Extension):
    """It keeps state in every usual way, and all of it changes what is learnt."""

    def __init__(self, observation_space, action_space, features):
        super().__init__()
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(features, 1))
        self.own = nn.Linear(1, 1)
        self.optimizer = torch.optim.Adam(self.own.parameters(), 0.1)
        self.counts, self.recent = collections.defaultdict(lambda: 1), collections.deque(maxlen=3)
        self.rng, self.moments, self.lock = np.random.default_rng(0), None, threading.Lock()
        self.register_buffer("calls", torch.zeros(()))

    def rewards(self, rollout):
        self.counts[int(rollout.valid.sum()) % 2] += 1
        self.recent.append(rollout.rewards.mean())
        self.moments = Moments((self.moments or Moments()).total + self.rng.random())
        with torch.enable_grad():
            self.optimizer.zero_grad()
            (error := self.own(self.calls[None]).square().sum()).backward()
            self.optimizer.step()
        weight = sum(self.counts.values()) + sum(self.recent) + self.moments.total + error.item()
        return rollout.rewards + np.sin(weight) * np.random.random(rollout.valid.shape)

    def losses(self, batch, features):
        self.calls += 1
        self.last = loss = (self.head(features)[:, 0] - batch.rewards).square().mean()
        return {"entropy": loss}

    def between_rollouts(self, envs, figures):
        self.level = getattr(self, "level", 0) + 1 + figures.get("train/entropy", 0)
        envs.set_attr("level", self.level)
        if figures["steps"] == 64:
            envs.reset_task({"bonus": 0.5})


def test_the_learner_learns_from_an_extensions_rewards_and_the_score_is_the_tasks(command):
    seen = []
    keywords = QUICK | {"steps": 1500, "learning_rate": 5e-3, "on_update": seen.append}
    result = train(Levels, "run", extensions=[Contrary, Guess], privileged=["secret"], **keywords)
    assert 0 <= result.score.mean_return < 0.5
    assert seen[0]["train/Contrary_reward"] < -0.5
    assert seen[-1]["train/guess"] < seen[0]["train/guess"] / 10
    policy = load_policy("run")
    with load_envs("run", 3) as envs:
        observations = envs.reset(seed=0)[0]
    values = policy(observations).extras["values"]
    for other in (observations | {"secret": -observations["secret"]}, observations["clue"]):
        np.testing.assert_array_equal(policy(other).extras["values"], values)
    assert not any("head" in name for name in weights_of("run"))


@cases(
    "env,options",
    [(Levels, {"recurrent": True}), (Nim, {"self_play": True, "sampling": "overlap"})],
    [
        (Levels, {"algo": "a2c", "sampling": "central"}),
        (Levels, {"recurrent": True, "algo": "a2c", "sampling": "overlap"}),
        (Nim, {"recurrent": True}),
        (Doors, {"compile": True}),
        ("mpe2.simple_adversary_v3:parallel_env", {"sampling": "overlap"}),
        ("mpe2.simple_adversary_v3:parallel_env", {"algo": "a2c", "recurrent": True}),
    ],
)
def test_a_run_with_extensions_resumes_to_the_same_weights(unscored, capfd, env, options):
    learn = functools.partial(train, env, extensions=[Restless], **BRIEF | options)
    seen = []
    learn("unbroken", on_update=seen.append)
    assert any(name.startswith("train/Restless_entropy") for name in seen[-1])
    for _ in range(3):
        learn("run", on_update=lambda figures: figures["steps"] < 96)
    torch.testing.assert_close(weights_of("run"), weights_of("unbroken"), rtol=0, atol=0)
    logs = [Path(run, "logs").glob("0.*csv") for run in ("run", "unbroken")]
    assert len({sum(len(log.read_text().splitlines()) - 2 for log in own) for own in logs}) == 1
    assert "cannot be saved" not in capfd.readouterr().err


@cases("sampling", ["overlap"], ["workers", "central"])
def test_a_resume_after_a_crash_is_exact_on_a_device(unscored, sampling):
    def crash(figures):
        if figures["steps"] == 64:
            raise ZeroDivisionError

    keywords = BRIEF | {"device": "cuda", "sampling": sampling, "save_seconds": 0}
    learn = functools.partial(train, Levels, extensions=[Guess], privileged="secret", **keywords)
    with StandInDevice("cuda").plugged_in() as device:
        learn("unbroken")
        with pytest.raises(ZeroDivisionError):
            learn("run", on_update=crash)
        learn("run")
    assert "mse_loss" in device.calls
    torch.testing.assert_close(weights_of("run"), weights_of("unbroken"), rtol=0, atol=0)
    rows = [len(log.read_text().splitlines()) - 2 for log in Path("run/logs").glob("0.*csv")]
    assert sum(rows) == 32 // 5


class Harder(Extension):
    def between_rollouts(self, envs, figures):
        if figures["steps"] == 32:
            envs.set_attr("level", 0.0)
            envs.reset_task({"bonus": 100.0})


def test_a_curriculum_survives_a_resume_in_new_episodes_and_stays_out_of_the_score():
    seen = []
    learn = functools.partial(train, Levels, "run", extensions=[Harder], replay=False, **BRIEF)
    learn(on_update=lambda figures: True)
    assert learn(on_update=seen.append).score.mean_return <= 5
    assert seen[-1]["episode/return"] == 500


class Checks(Extension):
    def __init__(self, observation_space, action_space, features):
        super().__init__()
        self.space, self.width, self.unused = observation_space, features, nn.Linear(1, 1)

    def rewards(self, rollout):
        self.rollout = None
        assert rollout.observations.shape == (8, 4, *self.space.shape)
        SEEN[:] = rollout.observations, rollout.next_observations, rollout.extras["values"]
        return rollout.rewards

    def losses(self, batch, features):
        assert features.shape == (len(batch), self.width) and features.requires_grad
        places = batch.steps.numpy(), batch.env_ids.numpy()
        given = batch.observations, batch.next_observations, batch.extras["values"]
        for tensor, array in zip(given, SEEN, strict=True):
            np.testing.assert_array_equal(tensor, array[places])
        assert batch.rewards.dtype == torch.float32
        return {"apart": 1000 * self.unused(torch.ones(1)).square().sum()}


SEEN = []


@cases("recurrent", [True], [False])
def test_batches_are_the_envs_own_and_a_private_loss_leaves_the_agent_alone(unscored, recurrent):
    train(Doors, "plain", recurrent=recurrent, **BRIEF)
    train(Doors, "run", recurrent=recurrent, extensions=[f"{__name__}:Checks"], **BRIEF)
    torch.testing.assert_close(weights_of("run"), weights_of("plain"), rtol=0, atol=0)


def faulty(method, function):
    return type("Faulty", (Extension,), {method: lambda self, *given: function(*given)})


@pytest.mark.parametrize(
    ("extension", "message"),
    [
        (faulty("rewards", lambda r: r.rewards[0]), r"Faulty returned shape \(4,\).*\(8, 4\)"),
        (faulty("rewards", lambda r: None), "Faulty returned a NoneType from rewards"),
        (faulty("rewards", lambda r: r.rewards + np.nan), "Faulty returned NaN"),
        (faulty("losses", lambda b, f: f.mean()), "Faulty returned a Tensor from losses"),
        (faulty("losses", lambda b, f: {"a": f[:, 0]}), r"Faulty .* shape \(16,\) as its loss 'a'"),
        (faulty("losses", lambda b, f: {"a": f[:0].mean()}), "loss 'a' of the extension Faulty"),
        (faulty("losses", lambda b, f: {"a": (f * 0).sum().sqrt()}), "gradient.*extension Faulty"),
        (faulty("between_rollouts", lambda e, f: f["no"]), "extension Faulty, in between_rollouts"),
        (faulty("reward", print), "Faulty would do nothing"),
        (Contrary(), "built Contrary. Pass its class"),
        (lambda *_: nn.Tanh(), "no extension. Derive it"),
    ],
)
def test_a_fault_names_its_extension(extension, message):
    with pytest.raises((ValueError, TypeError, RuntimeError, KeyError), match=message):
        train(Levels, "run", extensions=[extension], sampling="central", max_restarts=0, **BRIEF)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("privileged", "message"),
    [
        ("secrets", "no part of the observation. Its parts are clue, secret"),
        (["clue", "secret"], "whole"),
    ],
)
def test_privileged_must_name_some_parts(privileged, message):
    with pytest.raises(ValueError, match=message):
        train(Levels, "run", privileged=privileged, **BRIEF)


class Reader(nn.Linear):
    def __init__(self, space):
        assert [*space] == ["clue"]
        super().__init__(1, 4)

    def forward(self, observations):
        assert [*observations] == ["clue"]
        return super().forward(observations["clue"])


class Hoards(Extension):
    def between_rollouts(self, envs, figures):
        self.later = lambda: figures


def test_an_own_network_and_an_export_get_no_privileged_part(unscored, command, monkeypatch):
    weighted = functools.partial(Guess)
    train(
        Levels, "run", network=Reader, privileged="secret", extensions=[Hoards, weighted], **BRIEF
    )
    monkeypatch.setattr("vecenv.train._export._serialised", lambda *_: b"graph")
    printed = command("export run --out policy.onnx")
    assert "observation.clue" in printed and "input   observation.secret" not in printed
    assert printed.count("Hoards.later cannot be saved") == 1
    assert json.loads(Path("run/run.json").read_text())["request"]["extensions"][1] == "<Guess()>"


def test_saved_attributes_run_no_code():
    class Attack:
        def __reduce__(self):
            return Path.touch, (Path("attacked"),)

    packer = Packer([Path("a").touch])
    assert not packer.can_pack(Attack()) and not packer.can_pack(Path("a").touch)
    data = torch.frombuffer(bytearray(pickle.dumps(Attack())), dtype=torch.uint8)
    with pytest.raises(ValueError, match="extensions no longer have"):
        packer.unpack((data, []))
    assert not Path("attacked").exists()
