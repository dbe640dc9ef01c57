"""What `tune` makes of races whose rates are given."""

import pytest

import vecenv
from vecenv._bench import tuning
from vecenv._bench.race import Slice, Standings
from vecenv._bench.tuning import winner_of


def standings(rates):
    return Standings({name: [Slice(rate, 1.0)] for name, rate in rates.items()}, {})


@pytest.mark.parametrize(
    ("step", "recv", "winner"),
    [(103, 104, "champion"), (106, 110, "step"), (106, 112, "recv"), (103, 107, "recv")],
)
def test_the_champion_stays_only_if_nobody_leads_it_by_the_margin(step, recv, winner):
    race = standings({"step": step, "recv": recv, "champion": 100})
    assert winner_of(race, ["step", "recv"], "champion") == winner


@pytest.mark.parametrize(
    ("later_races", "note"),
    [
        ([{"16": 103, "champion": 100}], "Led the best by 3.0% round by round, short of the 5%"),
        ([{"16": 180, "champion": 200}], "Trailed the best by 10.0% round by round. Its steps/s"),
        (
            [{"16": 90, "champion": 50}, {"64": 60, "champion": 30}, {"256": 1, "champion": 60}],
            "Trailed 16 envs, 0 workers and step() by 44.4% round by round. That setting was",
        ),
    ],
    ids=["margin", "drift", "beaten twice"],
)
def test_a_row_above_the_best_says_why(later_races, note, monkeypatch):
    races = iter([{"4": 100}, *later_races])
    monkeypatch.setattr(tuning, "race", lambda *_: standings(next(races)))
    result = vecenv.tune("CartPole-v1", seconds=1000, num_workers=0)
    table, footnotes = str(result).split("\n\n")
    for trial, line in zip(result.trials, table.splitlines()[1:], strict=True):
        assert line.endswith(")") == (trial.steps_per_second > result.steps_per_second)
    assert f"(1) {note}" in " ".join(footnotes.split())
