"""An engine skips a file that it cannot read, and would play a map of the game beneath."""

import contextlib
import os
import shutil

import pytest

from tests.doom.match_support import needs_namespaces, write_arena
from tests.doom.support import SCENARIOS, engines, kill_engine, write_config
from tests.matrix import cases
from vecenv.doom import DoomEnv, DoomMatch

PATCH = "Patch File for DeHackEd v3.0\n"


def rename_the_map(path):
    path.write_bytes(path.read_bytes().replace(b"MAP01\0", b"MAP02\0"))


def own_arena(folder):
    shutil.copy(SCENARIOS / "multi_duel.wad", folder / "my.wad")
    (folder / "my.deh").write_text(PATCH)
    return write_arena(folder / "my.cfg", "doom_scenario_path = my.wad\ngame_args = -deh my.deh")


def test_a_new_engine_needs_the_files_that_the_first_had(doom, tmp_path):
    env = doom(own_arena(tmp_path), bots=1)
    expected = env.reset(seed=0)[0]
    for name, spoil, kind, message in [
        ("my.wad", os.unlink, FileNotFoundError, r"my\.wad is gone"),
        ("my.deh", os.unlink, FileNotFoundError, r"my\.deh.* is (gone|missing)"),
        ("my.wad", rename_the_map, ValueError, r"my\.wad no longer holds the map MAP01"),
    ]:
        spoil(tmp_path / name)
        with pytest.raises(kind, match=message):
            env.reset(seed=0)
        own_arena(tmp_path)
    assert (env.reset(seed=0)[0] == expected).all()


def test_an_engine_that_replaces_a_dead_one_needs_its_map(doom, tmp_path):
    env = doom(write_config(tmp_path / "my.cfg"))
    kill_engine()
    rename_the_map(tmp_path / "basic.wad")
    with pytest.raises(ValueError, match="no longer holds the map MAP01"):
        env.reset()


@needs_namespaces
def test_a_match_needs_its_map(tmp_path):
    with contextlib.closing(DoomMatch(own_arena(tmp_path))) as env:
        rename_the_map(tmp_path / "my.wad")
        with pytest.raises(ValueError, match="no longer holds the map MAP01"):
            env.reset()


@needs_namespaces
@pytest.mark.skipif(os.geteuid() != 0, reason="Only root loses rights in a user namespace")
@cases(
    "setting,name",
    [("doom_scenario_path = ", "multi_duel.wad")],
    [
        ("game_args = -file ", "multi_duel.wad"),
        ("game_args = -deh ", "multi_duel.wad"),
        ("doom_game_path = ", "../freedoom2.wad"),
    ],
)
def test_roots_match_is_refused_another_users_files(tmp_path, setting, name):
    (home := tmp_path / "home").mkdir(0o750)
    copy = shutil.copy(SCENARIOS / name, home)
    os.chown(home, 1000, 1000)
    with contextlib.closing(DoomMatch(write_arena(tmp_path / "my.cfg", setting + copy))) as env:
        with pytest.raises(PermissionError, match=f"cannot read {copy}.*folder of your own"):
            env.reset()
        assert not engines()
        home.chmod(0o755)
        env.reset()


def test_a_missing_patch_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"gone\.deh, which game_args gives after -deh"):
        DoomEnv(write_config(tmp_path / "my.cfg", "game_args = -deh gone.deh"))


def test_the_default_map_is_not_taken_from_the_game_beneath(tmp_path):
    shutil.copy(SCENARIOS / "basic.wad", tmp_path)
    rename_the_map(tmp_path / "basic.wad")
    config = tmp_path / "my.cfg"
    config.write_text("doom_scenario_path = basic.wad\navailable_buttons = { ATTACK }")
    with pytest.raises(ValueError, match=r"sets no doom_map.*one of MAP02"):
        DoomEnv(config)
