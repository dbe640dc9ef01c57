import gymnasium
import numpy as np
import pytest

import vecenv
from tests.media.support import Counter
from vecenv._cli import main
from vecenv._cli._curves import load_curves
from vecenv._cli._monitor import read_monitor

START = '#{"t_start": 100.5, "env_id": "é"}\n'
PLAIN = START + "r,l,t\r\n-1.5,10,0.25\r\n1234.5,2000,3.0\r\n"
CELLS = '"#{""t_start"": 100.5"," ""env_id"": ""é""}",\n'
OURS = '#{"t_start": 99, "env_id": "a", "autoreset_mode": "NextStep", "env_index_offset": 0}'
BASELINES = '# {"t_start": 99, "env_id": "a"} '
SAVED_FORMS = {
    "plain": PLAIN.encode(),
    "byte order mark": PLAIN.encode("utf-8-sig"),
    "windows": PLAIN.encode("cp1252"),
    "unicode text": PLAIN.replace(",", "\t").encode("utf-16"),
    "old mac": PLAIN.replace("\r", "").replace("\n", "\r").encode(),
    "no last newline": PLAIN.rstrip().encode(),
    "zeros after a power cut": PLAIN.encode() + bytes(40),
    "quoted cells": (CELLS + 'r,l,t\n-1.5,10,0.25\n"1,234.50","2,000",3\n,,\n').encode(),
    "decimal commas": (START + "r;l;t;\n-1,5;10;0,25;\n1.234,5;2.000;3;\n").encode(),
    "edited": f"My run\n\n{START}T, note, L, R\n0.25,ok,10,(1.5)\n\n3,,2000,1234.5\n".encode(),
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "0.monitor.csv"


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_saved_forms_read_alike(file, form):
    file.write_bytes(SAVED_FORMS[form])
    log = read_monitor(file)
    assert log.start_time == 100.5
    assert [*zip(log.values, log.lengths, log.times, strict=True)] == [
        (-1.5, 10, 0.25),
        (1234.5, 2000, 3.0),
    ]


def test_a_file_cut_at_any_byte_gives_only_whole_episodes(file):
    whole = PLAIN.encode()
    for size in range(len(whole)):
        file.write_bytes(whole[:size])
        log = read_monitor(file)
        count = len(log.values)
        assert whole[:size].count(b"\r") - 1 <= count
        assert log.values.tolist() == [-1.5, 1234.5][:count]
        assert log.lengths.tolist() == [10, 2000][:count]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("r,l,t\n#N/A,1,1\n", "line 2: cannot read '#N/A'"),
        ("r,l,t\n1,2\n1,2,3\n", "line 2: cannot read '' as a value of column t"),
        ("r,l,t\n1,5,2,3\n", "line 2: 4 values under 3"),
        ("r;l;t\n1.234;2;3\n", "could be 1.234 or 1234"),
        ("r;l;t\n1.5;2;12.345.678\n", "cannot read '12.345.678'"),
        ("a,b\n1,2\n", "not a monitor file"),
    ],
)
def test_doubtful_files_are_refused(file, text, message):
    file.write_text(text)
    with pytest.raises(ValueError, match=message):
        read_monitor(file)


def test_envs_merge_by_the_clock_and_runs_stay_apart(tmp_path):
    (tmp_path / "0.monitor.csv").write_text('#{"t_start": 10}\nr,l,t,kills\n1,5,1,\n3,7,4,2\n')
    (tmp_path / "1.monitor.csv").write_text('#{"t_start": 12}\nr,l,t,kills\n2,6,0.5,4\n')
    (tmp_path / "0.1.monitor.csv").write_text(OURS + "\nr,l,t,kills\n9,1,1,0\n")
    first, second = load_curves([tmp_path], "r", 2)
    assert first.episodes.steps.tolist() == [5, 11, 18]
    assert first.episodes.seconds.tolist() == [1, 2.5, 4]
    assert first.means.values.tolist() == [1.5, 2.5]
    assert (second.label, second.episodes.values.tolist()) == (f"{tmp_path} (run 1)", [9])
    kills, _ = load_curves([tmp_path], "kills")
    assert (kills.episodes.values.tolist(), kills.episodes.steps.tolist()) == ([4, 2], [11, 18])


def write_log(path, top, times, values=None):
    rows = [f"{r},1,{t}" for r, t in zip(values or times, times, strict=True)]
    path.write_text("\n".join([top, "r,l,t", *rows, ""]))


def resaved(top):
    return ";".join('"' + cell.replace('"', '""') + '"' for cell in top.split(","))


@pytest.mark.parametrize("save", [str, resaved, lambda top: ""])
@pytest.mark.parametrize(
    ("top", "names", "expected"),
    [
        (BASELINES, ["0.0", "0.1", "1.0"], {"": [1, 2, 3]}),
        (OURS, ["0", "0.10", "0.2"], {"": [1], " (run 2)": [3], " (run 10)": [2]}),
    ],
)
def test_a_second_number_is_our_run_and_baselines_env(tmp_path, save, top, names, expected):
    for time, name in enumerate(names, 1):
        write_log(tmp_path / f"{name}.monitor.csv", save(top), [time])
    curves = load_curves([tmp_path], "r")
    assert [(c.label.removeprefix(str(tmp_path)), c.episodes.values.tolist()) for c in curves] == [
        *expected.items()
    ]


def test_our_run_stays_apart_from_other_logs_in_its_folder(tmp_path):
    write_log(tmp_path / "0.monitor.csv", resaved(OURS), [1])
    write_log(tmp_path / "0.1.monitor.csv", resaved(BASELINES), [2])
    write_log(tmp_path / "0.2.monitor.csv", resaved(BASELINES), [3])
    assert [curve.episodes.values.tolist() for curve in load_curves([tmp_path], "r")] == [
        [1],
        [2, 3],
    ]


@pytest.mark.parametrize(
    ("times", "seconds"),
    [
        ([10, 20, 30, 4, 14, 2], [10, 20, 30, 34, 44, 46]),
        ([4, 8, 5, 9], [4, 8, 13, 17]),
        ([0.25, 0.5, 0.125], [0.25, 0.5, 0.625]),
        ([50, 51, 50.25, 52], [50, 51, 51, 52]),
        ([30, 60, 90, 120, 110, 140], [30, 60, 90, 120, 120, 140]),
    ],
)
def test_a_resume_or_a_clock_set_back_keeps_the_written_order(file, times, seconds):
    write_log(file, BASELINES, times, range(len(times)))
    (curve,) = load_curves([file], "r")
    assert (curve.episodes.values.tolist(), curve.episodes.seconds.tolist()) == (
        [*range(len(times))],
        seconds,
    )


def test_envs_are_resumed_together(tmp_path):
    write_log(tmp_path / "0.monitor.csv", BASELINES, [10, 20, 1], [1, 2, 4])
    write_log(tmp_path / "1.monitor.csv", BASELINES, [30, 2], [3, 5])
    (curve,) = load_curves([tmp_path], "r")
    assert curve.episodes.values.tolist() == [1, 2, 3, 4, 5]
    assert curve.episodes.seconds.tolist() == [10, 20, 30, 31, 32]


def test_a_resume_that_wrote_its_own_start_time(file):
    file.write_text('#{"t_start": 10}\nr,l,t\n1,1,5\n#{"t_start": 100}\nr,l,t\n2,1,6\n')
    assert load_curves([file], "r")[0].episodes.seconds.tolist() == [5, 96]


@pytest.mark.parametrize("top", [OURS, BASELINES])
def test_rows_that_a_spreadsheet_sorted_are_no_resumes(file, top):
    write_log(file, top, [50, 10, 40, 20, 60, 30], range(6))
    (curve,) = load_curves([file], "r")
    assert curve.episodes.values.tolist() == [1, 3, 5, 2, 0, 4]


def test_case_picks_among_columns_that_differ_by_it(file):
    file.write_text("r,l,t,return_ab,return_AB,Kills,$\\x$\n0,1,1,2,3,4,5\n")
    assert [read_monitor(file, y).values[0] for y in ("return_ab", "return_AB", "kills")] == [
        2,
        3,
        4,
    ]
    with pytest.raises(ValueError, match=r"Choose from: return_ab, return_AB\.$"):
        read_monitor(file, "return_Ab")
    assert main(["plot", str(file), "--y", "$\\x$", "--out", str(file.with_suffix(".svg"))]) == 0


def test_plot_draws_our_logs_and_stable_baselines(tmp_path, capsys):
    monitor = pytest.importorskip("stable_baselines3.common.monitor").Monitor
    with monitor(gymnasium.wrappers.TimeLimit(Counter(), 2), str(tmp_path / "sb3" / "0")) as env:
        env.reset()
        env.step(0)
        env.step(0)
    with vecenv.VecEnv([Counter] * 2, num_workers=0, log_dir=tmp_path / "ours") as envs:
        envs.reset()
        for _ in range(7):
            envs.step(np.zeros(2, int))
    out = tmp_path / "new" / "curves.svg"
    assert main(["plot", str(tmp_path), "--out", str(out)]) == 0
    ours, theirs, _ = capsys.readouterr().out.splitlines()
    assert "ours: 4 episodes, 12 steps" in ours and ours.endswith("last 4: 3")
    assert "sb3: 1 episodes, 2 steps" in theirs
    assert f"{tmp_path}/ours" in out.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "absent does not exist"),
        (["empty"], "holds no *monitor.csv"),
        ([".", "--y", "kills"], "Choose from: r, l, t"),
        ([".", "--window", "0"], "at least 1"),
        ([".", "--out", "curves.doc"], "not supported"),
        (["begun.csv"], "nothing to draw"),
    ],
)
def test_mistakes_get_one_line(file, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(file.parent)
    file.write_bytes(PLAIN.encode())
    (file.parent / "empty").mkdir()
    (file.parent / "begun.csv").write_text("r,l,t\n")
    assert main(["plot", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("vecenv plot: ") and message in line
