"""Each agent's return has a column of its own."""

import pytest

from tests.multiagent.envs import Arena
from vecenv._cli._monitor import read_monitor
from vecenv.multiagent import MultiAgentVecEnv
from vecenv.multiagent._joint import column_labels


@pytest.mark.parametrize(
    ("agents", "names"),
    [
        (["agent_0", 7, ("red", -1), "A", "a"], ["agent_0", "7", "('red'; -1)", "A", "a"]),
        (["a,b", 'a"b', "a;b", "a;b_2"], ["a;b_3", "a;b_4", "a;b", "a;b_2"]),
        (["a ", "a"], ["a_2", "a"]),
        (["=1", "a,=1+1", "b\t@c"], ["=1", "a;'=1+1", "b\t'@c"]),
    ],
)
def test_names(agents, names):
    assert column_labels(agents) == names


def test_similar_names_keep_their_own_returns(tmp_path):
    class Alike(Arena):
        possible_agents = ["a,b", "a;b", "late", "A;b", "a\u2028b"]  # noqa: RUF012

    with MultiAgentVecEnv([lambda: Alike(3, risk=0)], num_workers=0, log_dir=tmp_path) as envs:
        envs.reset()
        for _ in range(3):
            envs.step({agent: [at % 3] for at, agent in enumerate(Alike.possible_agents)})
        extras = envs.log().extras
    for name, value in {"a;b_2": 3, "a;b": 6, "late": 3.5, "A;b": 0, "a\u2028b": 0}.items():
        log = read_monitor(tmp_path / "0.monitor.csv", f"return_{name}")
        assert log.values.tolist() == extras[f"return_{name}"].tolist() == [value]
