"""Training, scoring and recording PettingZoo envs, with and without self-play."""

import json
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from tests.matrix import cases
from tests.support import assert_same
from vecenv.multiagent import TeamPolicy
from vecenv.sampling import evaluate
from vecenv.train import load_envs, load_policy, train

pytestmark = pytest.mark.usefixtures("torch_workers")
QUICK = {"num_envs": 8, "workers": 1, "rollout_steps": 8, "score_episodes": 8, "video_seconds": 0}
QUICK |= {"minibatch_size": 64, "hidden_size": 32, "sampling": "central"}
HERE = "tests.train.test_several_agents"


class Nim(AECEnv):
    """Take 1 or 2 of 7 sticks, and win with the last. The first player can always win.

    The mask is in the info. Only the loser is paid, after the winner's move.
    """

    metadata: ClassVar = {"name": "nim", "render_modes": ["rgb_array"], "render_fps": 4}
    possible_agents: ClassVar = [0, 1]

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def observation_space(self, agent):
        return spaces.Discrete(8)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.sticks = [0, 1], 0, 7
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.show_moves()

    def show_moves(self):
        self.infos = {a: {"action_mask": np.int8([0, 1, self.sticks > 1])} for a in self.agents}

    def observe(self, agent):
        return self.sticks

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        assert 0 < action <= self.sticks, "an illegal move"
        self.sticks -= int(action)
        self.agent_selection = 1 - self.agent_selection
        if not self.sticks:
            self.rewards[self.agent_selection], self.terminations = -1, {0: True, 1: True}
            self._accumulate_rewards()
        self.show_moves()

    def render(self):
        return np.full((16, 16, 3), 30 * self.sticks, np.uint8)


class Signals(ParallelEnv):
    """Each agent is paid for repeating a cue of its own kind. The dial's last choice is illegal."""

    metadata: ClassVar = {"name": "signals"}
    possible_agents: ClassVar = ["lever", "dial_0", "dial_1"]

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,)) if agent == "lever" else spaces.Discrete(2)

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,)) if agent == "lever" else spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "np_random"):
            self.np_random = np.random.default_rng(seed)
        self.agents = [*self.possible_agents]
        return self.look()

    def look(self):
        self.cue = int(self.np_random.integers(2))
        seen = {"lever": np.float32([self.cue - 0.5]), "dial_0": self.cue, "dial_1": self.cue}
        return seen, {a: {} if a == "lever" else {"action_mask": np.int8([1, 1, 0])} for a in seen}

    def step(self, actions):
        assert max(actions["dial_0"], actions["dial_1"]) < 2, "an illegal move"
        choices = actions | {"lever": actions["lever"][0] > 0}
        rewards = {agent: float(choice == self.cue) for agent, choice in choices.items()}
        seen, infos = self.look()
        return seen, rewards, dict.fromkeys(seen, False), dict.fromkeys(seen, False), infos


def test_agents_with_unequal_spaces_learn_a_policy_each(command, capfd):
    result = train(Signals, "run", steps=1500, max_episode_steps=4, gamma=0, **QUICK)
    assert result.score.mean_return > 10.5 and result.score.win_rate is None
    assert all(result.score.extras[f"return_{agent}"] > 3 for agent in Signals.possible_agents)
    assert "Network:   for dial_0, dial_1" in capfd.readouterr().err
    assert "win_rate" not in command("eval run --episodes 2 --json")

    with pytest.raises(ValueError, match="agent="):
        load_policy("run")
    policies = {a: load_policy("run", greedy=True, agent=a) for a in Signals.possible_agents}
    with load_envs("run", 2) as envs:
        assert evaluate(envs.joint, TeamPolicy(envs, policies), 4).mean.tolist() == [4, 4, 4]


@pytest.mark.matrix
def test_self_play_learns_from_a_loss_that_comes_while_it_waits(command, capfd):
    options = QUICK | {
        "opponents": 4,
        "opponent_steps": 256,
        "learning_rate": 5e-3,
        "entropy_weight": 0.02,
    }
    result = train(f"{HERE}:Nim", "run", steps=4000, self_play=True, **options)
    assert result.score.win_rate >= 0.75
    versions = sorted(int(path.stem) for path in Path("run/opponents").iterdir())
    assert len(versions) == 4 and versions[0] == 0 and 1000 < versions[1] < 3000 < versions[3]
    assert json.loads(Path("run/curve.json").read_text())[-1]["means"]["rating"] > 50

    capfd.readouterr()
    # Between perfect players the first seat wins, so swapping the seats gives a half.
    score = json.loads(command("eval run --against run --greedy --episodes 6 --json"))
    assert [score[f"{name}_rate"] for name in ("win", "draw", "loss")] == [0.5, 0, 0.5]
    assert score["returns"] == [0, 0, 0, -1, -1, -1]
    assert "against random: won" in command("eval run --episodes 2")
    assert "won 100.0%" in command("eval run --against run/opponents/0.pt --greedy --episodes 1")
    assert "no run/opponents/5.pt" in command("eval run --against run/opponents/5.pt", status=1)
    assert "Wrote 4 frames" in command("watch run --against random --seconds 1 --out nim.gif")


def test_random_play_of_a_turn_based_env_obeys_its_masks(command):
    assert "Wrote 20 frames" in command(f"watch {HERE}:Nim --num-envs 2 --seconds 5 --out nim.gif")


@cases("sampling,recurrent", [("workers", True)], [("central", True), ("workers", False)])
def test_self_play_stops_and_resumes_to_the_same_weights_and_opponents(sampling, recurrent):
    options = QUICK | {"sampling": sampling, "recurrent": recurrent, "rollout_steps": 5}
    options |= {"steps": 600, "self_play": True, "opponents": 4, "opponent_steps": 80}
    train(Nim, "whole", **options)
    train(Nim, "parts", on_update=lambda figures: figures["steps"] == 280, **options)
    train(Nim, "parts", **options)

    def contents(run):
        files = [Path(run, "latest.pt"), *sorted(Path(run, "opponents").iterdir())]
        rating = json.loads(Path(run, "curve.json").read_text())[-1]["means"]["rating"]
        return rating, {f.name: {k: t.numpy() for k, t in torch.load(f).items()} for f in files}

    assert len(contents("whole")[1]) == 5
    assert_same(contents("parts"), contents("whole"))


def test_what_needs_several_agents_says_so(command):
    assert "--kwarg players=2" in command("train CartPole-v1 --self-play --out run", status=1)
    assert not Path("run").exists()
    assert "needs a run" in command("watch CartPole-v1 --against random", status=1)


def test_a_doom_duel_trains_and_is_scored_by_frags(command):
    settings = "num_envs=1 sampling=central rollout_steps=8 max_episode_steps=20 max_restarts=0"
    settings += " score_episodes=1 video_seconds=0"
    line = f"train doom/multi_duel --kwarg players=2 --self-play --steps 32 --set {settings}"
    assert "frags decide" in command(f"{line} --out run")
    score = json.loads(Path("run/score.json").read_text())
    assert score["lengths"] == [20] and score["draw_rate"] == 1
    assert score["extras"].keys() >= {"frags", "kills", "opponent_frags", "opponent_kills"}
