"""Teams, who wins a game, and the rating, for any number of players."""

import json
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

from vecenv import EpisodeStats
from vecenv.train import train
from vecenv.train._runs.score import elo_scores, outcomes
from vecenv.train._self_play.league import League
from vecenv.train._setup.settings import TrainSettings, checked_overrides
from vecenv.train._setup.teams import sides_of

pytestmark = pytest.mark.usefixtures("torch_workers")
QUICK = {"num_envs": 8, "workers": 1, "rollout_steps": 8, "score_episodes": 2, "video_seconds": 0}
QUICK |= {"sampling": "central", "compile": False, "self_play": True, "learning_rate": 0.01}
HERE = "tests.train.test_sides"


class Tug(ParallelEnv):
    """In its one step, the team wins in which more agents pull."""

    metadata: ClassVar = {"name": "tug"}
    possible_agents: ClassVar = ["red_0", "blue_0", "red_1", "blue_1"]
    choices = spaces.Discrete(2)

    def observation_space(self, agent):
        return self.choices

    action_space = observation_space

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "np_random"):
            self.np_random = np.random.default_rng(seed)
        self.agents = [*self.possible_agents]
        return self.each(0), self.each({})

    def step(self, actions):
        rewards = self.pay(np.array([actions[agent] for agent in self.agents]))
        paid, self.agents = dict(zip(self.agents, rewards, strict=True)), []
        return self.each(0), paid, self.each(True), self.each(False), self.each({})

    def pay(self, actions):
        colours = np.array([1.0, -1, 1, -1])
        return colours * np.sign(colours @ actions)


class Lottery(Tug):
    """Action 1 buys five tickets, and action 0 one."""

    possible_agents: ClassVar = ["a", "b", "c"]

    def pay(self, actions):
        tickets = 1 + 4 * actions
        return 1.0 * (np.arange(3) == self.np_random.choice(3, p=tickets / tickets.sum()))


def groups(text):
    return [group.split() for group in text.split("|")]


@pytest.mark.parametrize(
    ("kinds", "teams", "sides"),
    [
        ("red_0 blue_0 red_1 blue_1", "auto", "red_0 red_1 | blue_0 blue_1"),
        ("red9 blue9 | red10 boss", "auto", "red9 red10 | blue9 | boss"),
        ("player_0 player_1 | player_2", "auto", "player_0 | player_1 | player_2"),
        ("0 1 2", "auto", "0 | 1 | 2"),
        ("fox | hen goose", "auto", "fox | hen goose"),
        ("fox hen goose", "auto", "fox | hen | goose"),
        ("red_0 red_1 blue_0", "spaces", "red_0 | red_1 | blue_0"),
        ("red_0 blue_0 | red_1", "spaces", "red_0 blue_0 | red_1"),
        ("red_0 red_1 | blue_0", None, "red_0 | red_1 | blue_0"),
        ("0 1 2", [(0, 2), (1,)], "0 2 | 1"),
        ("a b c", {"us": ["a"], "them": ["b", "c"]}, "a | b c"),
    ],
)
def test_the_sides(kinds, teams, sides):
    assert sides_of(groups(kinds), checked_overrides({"teams": teams})["teams"]) == groups(sides)


@pytest.mark.parametrize(
    ("agents", "teams", "message"),
    [
        *[("a b", bad, "teams must be auto, ") for bad in ("red", ["a", "b"], [], [["a"], []], 2)],
        ("a b", [["a"], ["x"]], "x is no agent of this env. Name each of these once: a, b."),
        ("a b", [["a"], ["a", "b"]], "a is named 2 times"),
        ("a b c", [["a"], ["b"]], "c is in no team"),
        ("", [["a"], ["b"]], "has one agent"),
    ],
)
def test_teams_that_do_not_fit_are_refused(agents, teams, message):
    with pytest.raises(ValueError, match=message):
        sides_of(groups(agents), checked_overrides({"teams": teams})["teams"])


def test_a_winner_is_ahead_of_every_side_and_elo_counts_each_pair():
    returns, sides = np.array([[1.0, 0, 0], [2, 3, 0], [1, 1, 0]]), np.eye(3, dtype=bool)
    assert outcomes({"return": returns}, sides).tolist() == [[1, 0, 0], [0, 1, 0], [0.5, 0.5, 0]]
    assert elo_scores({"return": returns}, sides)[:, 0].tolist() == [1, 0.5, 0.75]
    assert outcomes({"return": returns, "frags": -returns}, sides)[:, 2].tolist() == [0.5, 1, 1]


def games(env_ids, returns):
    extras = {f"return_{agent}": own for agent, own in enumerate(np.array(returns, float).T)}
    stats = dict.fromkeys(EpisodeStats.__dataclass_fields__)
    return EpisodeStats(**stats | {"env_ids": np.array(env_ids), "extras": extras})


def league_of(players, **settings):
    league = League(TrainSettings(opponent_steps=10, **settings), np.eye(players, dtype=bool))
    league.begin({})
    return league


def test_the_rating_counts_only_whole_games_against_the_opponent():
    league, first_wins = league_of(2, num_envs=3), [1, -1]
    assert league.seats.tolist() == [[True, False], [True, True], [False, True]]
    league.advance(50, {})  # No game has ended, so the round goes on.
    league.rate(games([0, 1, 2], [first_wins, [0, 0], [np.nan] * 2]))
    assert league.rating == 8
    league.advance(60, {})
    league.rate(games([0, 2], [first_wins] * 2))  # Both began against the last opponent.
    assert league.rating == 8
    league.rate(games([2], [first_wins]))
    assert league.rating in (0, pytest.approx(8 - 16 / (1 + 10 ** (-8 / 400))))
    assert [version["steps"] for version in league.state_dict()["versions"]] == [0, 60]


@pytest.mark.parametrize(
    ("chances", "num_envs", "share"),
    [
        ([1, 1, 1], 6, 1),
        ([1] * 8, 16, 0.5),
        ([1, 0], 4, 1),
        ([9, 1], 2, 0.5),
        ([8, 1, 1], 4, 0.5),
    ],
)
def test_equal_players_keep_their_rating_whichever_side_has_an_advantage(chances, num_envs, share):
    league, rng = (
        league_of(len(chances), num_envs=num_envs, opponent_share=share),
        np.random.default_rng(0),
    )
    env_ids = np.repeat(range(num_envs), 30)
    for steps in range(10, 200, 10):
        league.rate(games(env_ids, rng.multinomial(1, chances / np.sum(chances), len(env_ids))))
        assert abs(league.rating) < 70
        league.advance(steps, {})


def test_a_rating_that_fell_with_three_players_is_not_compared_with_later_ones():
    state = league_of(3).state_dict()
    assert league_of(3).can_compare_with(state)
    del state["par"]
    assert league_of(2).can_compare_with(state) and not league_of(3).can_compare_with(state)


@pytest.mark.matrix
def test_with_three_players_the_rating_rises_and_the_best_weights_are_trained():
    seen = []
    train(Lottery, "run", steps=1280, opponent_steps=640, on_update=seen.append, **QUICK)
    assert seen[-1]["episode/rating"] > 20
    best, first = (torch.load(f"run/{name}.pt") for name in ("best", "opponents/0"))
    assert not torch.equal(best["actor.4.bias"], first["actor.4.bias"])


def test_luck_in_the_first_round_does_not_choose_the_best_weights(monkeypatch):
    ratings = iter(range(0, -100, -1))
    monkeypatch.setattr(League, "rate", lambda self, _: setattr(self, "rating", next(ratings)))
    train(Lottery, "run", steps=512, opponent_steps=256, **QUICK | {"rollout_steps": 16})
    best, first = (torch.load(f"run/{name}.pt") for name in ("best", "opponents/0"))
    assert not torch.equal(best["actor.4.bias"], first["actor.4.bias"])


def test_team_mates_play_together_unless_the_run_was_stored_without_teams(command, capfd):
    train(f"{HERE}:Tug", "run", steps=640, **QUICK)
    assert "Teams:     [red_0, red_1], [blue_0, blue_1]" in capfd.readouterr().err
    against_random = "eval run --greedy --episodes 80"
    printed = command(against_random)
    assert "Teams: [red_0, red_1], [blue_0, blue_1]" in printed and "lost 0.0%" in printed

    saved = json.loads(Path("run/run.json").read_text())
    del saved["settings"]["teams"]
    Path("run/run.json").write_text(json.dumps(saved | {"version": 2}))
    score = json.loads(command(f"{against_random} --json"))
    assert (
        score["loss_rate"] > 0 and score["win_rate"] == np.mean(np.equal(score["returns"], 1)) > 0
    )


@pytest.mark.matrix
def test_the_setting_overrules_the_names(command):
    line = f"train {HERE}:Tug --self-play --steps 64 --out run --set num_envs=2 workers=1"
    line += " video_seconds=0 score_episodes=2"
    one_team = command(f"{line} 'teams=[[red_0, red_1, blue_0, blue_1]]'", status=1)
    assert "nobody to play against" in one_team and not Path("run").exists()
    mixed = command(f"{line} 'teams=[[red_0, blue_0], [red_1, blue_1]]'")
    assert "[red_0, blue_0], [red_1, blue_1]" in mixed
    assert json.loads(command("eval run --episodes 20 --json"))["draw_rate"] == 1
