"""What `vecenv scenarios` tells of ViZDoom's bundled scenarios."""

from collections.abc import Iterator

import vizdoom

from vecenv.doom._scenarios import bundled_scenarios, load_scenario

_GOALS = {
    "basic": "Shoot a monster that stands still.",
    "basic_audio": "Shoot a monster that can only be heard.",
    "basic_notifications": "Shoot the one of three monsters that a message names.",
    "cig": "A deathmatch against 7 bots, or between players.",
    "deadly_corridor": "Pass six guards to reach a vest.",
    "deathmatch": "Kill monsters in an arena that has every weapon.",
    "defend_the_center": "Kill monsters that come from all sides, with 26 bullets.",
    "defend_the_line": "Kill monsters that come from the front, and come back stronger.",
    "doom": "The levels of Doom. It needs your own doom.wad.",
    "doom2": "The levels of Doom II. It needs your own doom2.wad.",
    "freedoom1": "The levels of Freedoom, from map=E1M1 to map=E4M9.",
    "freedoom2": "The levels of Freedoom 2, from map=MAP01 to map=MAP32.",
    "health_gathering": "Stay alive on an acid floor by finding medikits.",
    "health_gathering_supreme": "Find medikits in a maze, and avoid poison.",
    "learning": "As basic, with no game variables.",
    "multi": "A small deathmatch. It needs players=N or bots=N.",
    "multi_duel": "A duel with rockets. It needs players=2 or bots=1.",
    "my_way_home": "Find a vest in a maze.",
    "oblige": "The settings for levels that you generate with Oblige.",
    "predict_position": "Hit a walking monster with a single rocket.",
    "rocket_basic": "As basic, with slow rockets.",
    "simpler_basic": "As basic, with plainer walls.",
    "take_cover": "Dodge fireballs for as long as you can.",
}


def describe_scenarios() -> Iterator[tuple[str, str, str, str]]:
    """For each: its ENV, how many buttons it has, its time limit in seconds, and its goal."""
    for name, config in bundled_scenarios().items():
        game = load_scenario(config)
        seconds = game.get_episode_timeout() / vizdoom.DEFAULT_TICRATE
        limit = f"{seconds:,.0f}" if seconds else "none"
        yield f"doom/{name}", str(game.get_available_buttons_size()), limit, _GOALS.get(name, "")
