import json

import pytest

from vecenv._cli import main


def released(rate=1000, **changes):
    """With only the keys that the first `vecenv bench --json` printed."""
    figures = {"share": 0.5, "steps_per_second": rate, "frames_per_second": rate}
    engines = {"vecenv": figures | {"cores_busy": None, "cpu_us_per_step": None}}
    counts = {"num_envs": 8, "workers": 2, "frame_skip": 1, "cores": 2, "rounds": 8}
    return {"env": "CartPole-v1", **counts, "engines": engines, **changes}


def current(rate=1000, **changes):
    saved = released(rate, format="vecenv bench", version=1, cpu="A", versions={"numpy": "2.0"})
    saved["engines"]["vecenv"]["steps_per_second_quartiles"] = [rate - 50, rate + 50]
    return saved | changes


@pytest.fixture
def compare(tmp_path, capsys):
    def run(*results, status=0):
        paths = [tmp_path / "before.json", tmp_path / "after.json"]
        for path, result in zip(paths, results, strict=True):
            path.write_bytes(result if isinstance(result, bytes) else json.dumps(result).encode())
        assert main(["bench", "--compare", *map(str, paths)]) == status
        return " ".join("".join(capsys.readouterr()).split())

    return run


@pytest.mark.parametrize(
    ("rate", "verdict"),
    [
        (1090, "+9.0% within"),
        (1110, "+11.0% beyond"),
        (910, "-9.0% within"),
        (890, "-11.0% beyond"),
    ],
)
def test_a_change_is_judged_by_the_quartiles(compare, rate, verdict):
    printed = compare(current(), current(rate))
    assert f"vecenv, steps/s 1,000 {rate:,} {verdict} the spread" in printed
    assert "Warning" not in printed


def test_unlike_conditions_are_named(compare):
    after = current(cpu="B", versions={"numpy": "2.1"}, env_kwargs={"a": 1}, workers=1)
    printed = compare(current(), after)
    for warning in (
        "CPU differs: A, then B",
        "numpy differs: 2.0, then 2.1",
        "env_kwargs",
        "counts",
    ):
        assert warning in printed


def test_layouts_are_paired_by_their_counts(compare):
    several = current(layouts=[current(500, num_envs=4), current(2000)])
    printed = compare(several, current())
    assert "2,000 1,000 -50.0%" in printed and "only one result has 4 envs" in printed
    assert "no counts in common" in compare(several, current(num_envs=1), status=1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_released_result_is_read_in_any_encoding(compare, encoding):
    text = json.dumps(released(), indent=2).replace("\n", "\r\n")
    printed = compare(text.encode(encoding), current(2000))
    assert "+100.0% spread unknown" in printed and "first result does not name its CPU" in printed
    assert "differs" not in printed


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not JSON"),
        (b"\x89PNG\xff", "is not JSON"),
        (json.dumps(current()).encode()[:-9], "cut short"),
        ([1], "is not a result"),
        ({"format": "vecenv run", "version": 1}, "is not a result"),
        (current(version=2), "Upgrade vecenv"),
        (released("fast"), "got `str` - at `$.layouts[0].engines[...].steps_per_second`"),
        (current(engines={}), "'vecenv' is missing"),
        (current(layouts=[3]), "is damaged"),
    ],
    ids=range(9),
)
def test_damaged_and_foreign_files_are_named(compare, content, message):
    printed = compare(current(), content, status=1)
    assert "after.json" in printed and message in printed
