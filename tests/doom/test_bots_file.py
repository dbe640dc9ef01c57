"""A user's list of bots, however it was saved."""

import re
import tempfile

import pytest

import vecenv
from tests.doom.support import SCENARIOS, engines, episode, play
from tests.support import assert_same
from vecenv.doom import DoomEnv

pytestmark = pytest.mark.usefixtures("preloaded_workers")

PLAIN = """// Zoë's {friends}
{
    name José
    aiming 90 ; = sharp
    color "40 cf 00"
}
/* { name Benched } */
{ NAME "Ada {L}" reaction 20 }
"""
SAVED_FORMS = {
    "notepad": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": f"\ufeff{PLAIN}".encode("utf-16-be"),
    "cp1252": PLAIN.encode("cp1252"),
    "old mac": PLAIN.replace("\n", "\r").rstrip().encode(),
    "pasted from the web": PLAIN.replace(" ", "\N{NO-BREAK SPACE}").encode(),
}


def arena(folder, arguments=""):
    folder.mkdir(exist_ok=True)
    (folder / "arena.cfg").write_text(
        f"doom_scenario_path = {SCENARIOS}/cig.wad\navailable_buttons = {{ TURN_LEFT }}\n"
        f"render_messages = true\nepisode_timeout = 200\ngame_args = {arguments}"
    )
    return folder / "arena.cfg"


def names(env):
    return set(env.game.get_server_state().players_names[1:]) - {""}


def test_saved_forms_give_the_same_match_and_leave_no_file(doom, tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    file = tmp_path / "bots.cfg"
    file.write_text(PLAIN, "utf-8")
    env = doom(arena(tmp_path), bots=3, frame_skip=10)
    expected = episode(env, seed=0)
    for form, data in SAVED_FORMS.items():
        file.write_bytes(data)
        assert_same(episode(env, seed=0), expected, form)
        assert names(env) == {"José", "Ada {L}"}
        assert file.read_bytes() == data
    assert {path.name for path in tmp_path.rglob("*")} == {"arena.cfg", "bots.cfg", "temporary"}


def test_a_copy_of_vizdooms_own_file_gives_the_same_match(doom, tmp_path):
    env = doom(arena(tmp_path), bots=7, frame_skip=10)
    expected = episode(env, seed=0)
    (tmp_path / "bots.cfg").write_bytes((SCENARIOS.parent / "bots.cfg").read_bytes())
    assert_same(episode(env, seed=0), expected)


def test_the_last_named_file_prevails_and_may_lie_beside_the_scenario(doom, tmp_path):
    config = arena(tmp_path / "maps", '+viz_bots_path bots.cfg +viz_bots_path "my böts.txt"')
    (tmp_path / "bots.cfg").write_text("not a list of bots")
    (tmp_path / "maps/my böts.txt").write_text("{ name Ada }", "utf-16")
    env = doom(config, bots=1, frame_skip=20)
    episode(env, seed=0, steps=1)
    assert names(env) == {"Ada"}


def test_a_named_file_must_exist(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"mine\.cfg, which .* after \+viz_bots_path"):
        DoomEnv(arena(tmp_path, "+viz_bots_path mine.cfg"), bots=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", " lists no bots"),
        ("// { name Ada }", " lists no bots"),
        ("# Mine\n{ name Ada }", ", line 1: .*Unexpected token '#'"),
        ("{\r\nname Ada\r\naiming 0.5\r\n}", ', line 3: .*"0.5"'),
        ("{ name Ada }\n{ name Bob", ", line 2: .*end of file"),
        ("{ name Ada }\n{ aiming 5 }", ", line 2: .*no name"),
        ("{ name=Ada aiming=5 }", ", line 1: .*= sign"),
        ("{ name Ada L }\n{ name Bob M }", ", line 1: .*no quotes"),
        (f"{{ name {'A' * 500} }}", ", line 1: .*over 440 bytes"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unusable_file_is_named_with_the_fix(tmp_path, text, message):
    file = tmp_path / "bots.cfg"
    file.write_text(text, "utf-8-sig")
    with pytest.raises(ValueError, match=f"{re.escape(str(file))}{message}.*Write each bot like"):
        DoomEnv("cig", bots=1)
    assert not engines()


def test_a_file_spoilt_during_a_run_is_reported_by_the_next_reset(tmp_path):
    file = tmp_path / "bots.cfg"
    file.write_text("{ name Ada }")
    with vecenv.make(arena(tmp_path), 1, env_kwargs={"bots": 1}, frame_skip=100) as envs:
        play(envs, 1, seed=0)
        file.write_text("{ name Ada")
        play(envs, 1)
        with pytest.raises(ValueError, match=r"bots\.cfg, line 1"):
            play(envs, 1)
