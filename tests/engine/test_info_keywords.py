"""The user's own figures, in logs, files and evaluations."""

from pathlib import Path

import numpy as np
import pytest

from tests.envs import Counter, Scripted, play
from tests.sampling.support import every_mode, zeros
from tests.support import assert_same
from vecenv import VecEnv
from vecenv._cli._curves import load_curves
from vecenv.sampling import evaluate

pytestmark = pytest.mark.usefixtures("preloaded_workers")


class Task(Counter):
    """Its seed decides how long it lasts. Long episodes succeed, and the shortest do not say."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = int(self.np_random.integers(1, 5))
        return result

    def step(self, action):
        info = {"episode": {"r": np.array([self.length])}, "a.b": 7}
        return *super().step(action)[:4], info | (
            {"success": self.length > 2} if self.length > 1 else {}
        )


KEYWORDS = ("success", "episode.r", "a.b")


def expected(lengths):
    success = np.where(lengths > 1, lengths > 2, np.nan)
    return {"success": success, "episode.r": lengths * 1.0, "a.b": np.full(len(lengths), 7.0)}


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_logs_and_files(mode):
    with VecEnv([Task], info_keywords=KEYWORDS, log_dir="logs", autoreset_mode=mode) as envs:
        play(envs, 40)
        stats = envs.log()
    assert set(stats.lengths) == {1, 2, 3, 4}
    assert_same(dict(stats.extras), expected(stats.lengths))
    (curve,) = load_curves([Path("logs")], "success")
    assert curve.episodes.values.tolist() == (stats.lengths[stats.lengths > 1] > 2).tolist()


@every_mode
def test_an_evaluations_extras_are_in_the_order_of_its_episodes(mode):
    with VecEnv([Task] * 3, info_keywords=KEYWORDS, autoreset_mode=mode, num_workers=0) as envs:
        result = evaluate(envs, zeros, 20)
        assert_same(result.extras, expected(result.lengths))
        assert envs.log().episodes == 20
        cut = evaluate(envs, zeros, 20, max_steps=2)
        assert_same(np.isnan(cut.extras["a.b"]), result.lengths > 2)


@pytest.mark.parametrize("keyword", ["=SUM(A1)", "a,b", "", "R", 3])
def test_names_that_would_spoil_a_monitor_file(keyword):
    with pytest.raises(ValueError, match="info_keywords has"):
        VecEnv([Scripted], info_keywords=[keyword])


def test_an_entry_that_is_no_number():
    envs = VecEnv([Task], info_keywords="episode", num_workers=0)
    with envs, pytest.raises(TypeError, match=r"'episode', which is \{.*with a dot"):
        play(envs, 9)
