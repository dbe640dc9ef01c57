import shutil
import zipfile

import pytest

from tests.doom.support import SCENARIOS, write_config
from vecenv._core.names import bundled_scenarios
from vecenv.doom import DoomEnv
from vecenv.doom._scenarios import load_scenario

PLAIN = """living_reward = -0.5
# Übung
doom_scenario_path = é b.wad
available_buttons = { MOVE_LEFT ATTACK }
episode_timeout = 2100
"""
SAVED_FORMS = {
    "plain": PLAIN.encode(),
    "byte order mark": PLAIN.encode("utf-8-sig"),
    "utf-16": PLAIN.encode("utf-16"),
    "windows": PLAIN.replace("\n", "\r\n").encode("cp1252"),
    "big-endian": f"\ufeff{PLAIN}".encode("utf-16-be"),
    "japanese comment": "# メニュー、".encode("shift_jis") + b"\n" + PLAIN.encode("cp1252"),
    "pasted from the web": PLAIN.replace(" ATTACK", "\N{NO-BREAK SPACE}ATTACK").encode(),
    "old mac": PLAIN.replace("\n", "\r").rstrip().encode(),
    "comments and tabs": PLAIN.replace("\n", "\t# why\n\n\t").encode(),
    "quoted windows path": PLAIN.replace("é b.wad", '".\\é b.wad"').encode(),
    "list over lines": PLAIN.replace("{ MOVE_LEFT ", "\n{\nMOVE_LEFT\n# JUMP\n").encode(),
}


def settings(game):
    names = [name for name in dir(game) if name.startswith(("get_available", "get_doom"))]
    names += ["get_living_reward", "get_death_penalty", "get_map_exit_reward", "get_game_args"]
    names += ["get_episode_timeout", "get_episode_start_time", "get_screen_format", "get_mode"]
    return {name: getattr(game, name)() for name in names}


def test_bundled_files_read_as_in_vizdoom():
    for path in bundled_scenarios().values():
        ours = load_scenario(path)
        theirs = type(ours)()
        theirs.load_config(str(path))
        assert settings(ours) == settings(theirs)


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_saved_forms_read_alike(tmp_path, form):
    (tmp_path / "my.cfg").write_bytes(SAVED_FORMS[form])
    game = load_scenario(tmp_path / "my.cfg")
    assert (game.get_living_reward(), game.get_episode_timeout()) == (-0.5, 2100)
    assert game.get_doom_scenario_path() == str(tmp_path / "é b.wad")
    assert [button.name for button in game.get_available_buttons()] == ["MOVE_LEFT", "ATTACK"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["é", "€", "°", "Größe", "œuvre", "“x”"])
def test_a_path_is_read_right_from_a_single_line(tmp_path, name, encoding):
    (tmp_path / "my.cfg").write_text(f"doom_scenario_path = {name}.wad", encoding)
    assert load_scenario(tmp_path / "my.cfg").get_doom_scenario_path() == f"{tmp_path}/{name}.wad"


@pytest.mark.parametrize(
    "setting",
    [
        "living_rewad = 1",
        "living_reward =",
        "living_reward: 1",
        "living_reward = -0,5",
        "episode_timeout = 2,100",
        "episode_timeout = 2 100",
        "episode_timeout = -5",
        "render_hud = maybe",
        "available_buttons = { ATTACK MOVE_LEFTT }",
        "available_buttons = { ATTACK",
    ],
)
def test_a_doubtful_setting_is_refused_with_its_line(tmp_path, setting):
    (tmp_path / "my.cfg").write_text(f"# Mine\n\n{setting}\n")
    with pytest.raises(ValueError, match=r"my\.cfg, line 3"):
        load_scenario(tmp_path / "my.cfg")


@pytest.mark.parametrize(
    ("setting", "kind", "message"),
    [
        ("doom_scenario_path = gone.wad", FileNotFoundError, "gone.wad is missing"),
        ("doom_scenario_path = cut.wad", ValueError, "cut short"),
        ("doom_map = map99", ValueError, "Set doom_map to one of MAP01"),
        ("vizdoom_path = gone", FileNotFoundError, "engine .*gone is missing"),
        ("game_args = -file gone.wad +freelook 1", FileNotFoundError, "gone.wad, which game_args"),
        ("game_args = -file cut.wad", ValueError, "cut short"),
        ("game_args = -host 2 -deathmatch", ValueError, "'-host 2' .* several engines"),
        ("game_args = -host -deathmatch", ValueError, "'-host' .* several engines"),
        ("game_args = -join 127.0.0.1", ValueError, "'-join' .* several engines"),
        ("available_buttons = { }", ValueError, "no buttons"),
    ],
)
def test_a_game_that_cannot_start_says_why(tmp_path, setting, kind, message):
    (tmp_path / "cut.wad").write_bytes((SCENARIOS / "basic.wad").read_bytes()[:100])
    with pytest.raises(kind, match=message):
        DoomEnv(write_config(tmp_path / "my.cfg", setting))


@pytest.mark.parametrize(
    ("scenario", "kind", "message"),
    [
        ("basik", ValueError, "Did you mean 'basic'"),
        ("multi_duel", ValueError, "needs several players.*bots=1"),
        ("maps/mine.cfg", FileNotFoundError, "no Doom config file"),
        ("mine.wad", ValueError, "doom_scenario_path = mine.wad"),
        ("doom2", FileNotFoundError, "does not include the commercial"),
        (None, TypeError, "a name such as 'basic'"),
    ],
)
def test_a_wrong_scenario_names_the_fix(scenario, kind, message):
    with pytest.raises(kind, match=message):
        DoomEnv(scenario, actions="single")


IN_BASIC = {"POSITION_X": -384}


def play_from(folder, settings):
    """The player's place, which tells the scenario `basic` from Freedoom's first map."""
    common = "available_buttons = { ATTACK }\navailable_game_variables = { POSITION_X }"
    (folder / "my.cfg").write_text(f"{settings}\n{common}")
    with DoomEnv(folder / "my.cfg") as env:
        env.reset(seed=0)
        return env.get_game_variables()


@pytest.mark.parametrize(
    ("settings", "from_inside"),
    [
        ("game_args += -file mine.wad", True),
        ("game_args += -file mine.wad", False),
        ("game_args = +freelook 1 -FILE mine -nomusic", True),
        ("game_args = -file mi*.wad", False),
        ("game_args = -file packed.pk3", False),
        ('game_args = -file "my other.wad"', False),
        ("doom_scenario_path = mine\ndoom_game_path = freedoom2\ngame_args =", False),
    ],
)
def test_the_wad_that_is_named_is_played(tmp_path, monkeypatch, settings, from_inside):
    folder = tmp_path / "my project; v2"
    folder.mkdir()
    for name in ("mine.wad", "my other.wad"):
        shutil.copy(SCENARIOS / "basic.wad", folder / name)
    with zipfile.ZipFile(folder / "packed.pk3", "w") as archive:
        archive.write(folder / "mine.wad", "maps/map01.wad")
    if from_inside:
        monkeypatch.chdir(folder)
    assert play_from(folder, settings) == IN_BASIC


@pytest.mark.parametrize("added", ["basic.wad", "patch.deh", "colours.pk3"])
def test_a_map_that_no_added_file_holds_is_refused(tmp_path, added):
    shutil.copy(SCENARIOS / "basic.wad", tmp_path)
    (tmp_path / "patch.deh").write_text("Patch File for DeHackEd v3.0\n")
    with zipfile.ZipFile(tmp_path / "colours.pk3", "w") as archive:
        archive.writestr("playpal.lmp", bytes(range(256)) * 3)
    with pytest.raises(ValueError, match="no map 'map99'"):
        play_from(tmp_path, f"game_args = -file {added}\ndoom_map = map99")


def test_a_map_of_the_game_beneath_is_played_with_a_warning(tmp_path):
    shutil.copy(SCENARIOS / "basic.wad", tmp_path)
    with pytest.warns(UserWarning, match="no map 'map02'.*one of MAP01"):
        place = play_from(tmp_path, "doom_scenario_path = basic\ndoom_map = map02")
    assert place != IN_BASIC
