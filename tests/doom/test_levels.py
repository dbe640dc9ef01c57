"""Skills and maps."""

import pytest

import vecenv
from tests.doom.support import IDLE, SCENARIOS, episode, play, write_config
from tests.interruptions import kill
from tests.support import assert_same

pytestmark = pytest.mark.usefixtures("preloaded_workers")


def idle_life(env, **options):
    env.reset(seed=0, options=options)
    return next(step for step in range(1000) if env.step(IDLE)[2])


def test_a_higher_skill_shortens_an_idle_players_life(doom):
    lives = {skill: idle_life(doom("deadly_corridor", skill=skill)) for skill in (1, 3, 5)}
    assert lives[1] > lives[3] > lives[5]
    env = doom("deadly_corridor", skill=3)
    assert {skill: idle_life(env, skill=skill, other=1) for skill in (5, 3, 1)} == lives
    assert idle_life(env) == lives[3]
    env.set_wrapper_attr("skill", 5)
    assert idle_life(env) == lives[5]


def test_a_map_is_the_same_however_it_was_reached(doom):
    expected = episode(doom("freedoom2", map="map03", skill=4), seed=0, steps=20)
    env = doom("freedoom2")
    first = episode(env, seed=0, steps=20)
    assert_same(env.reset(seed=0, options={"map": "MAP03", "skill": 4}), expected[0])
    assert (first[0][0] != expected[0][0]).any()
    assert_same(episode(env, seed=0, steps=20), first)


def test_a_wrong_reset_option_leaves_the_episode_running(doom):
    env = doom()
    env.reset(seed=0)
    for options, message in [({"map": "MAP02"}, "no map 'MAP02'"), ({"skill": 0}, "no skill 0")]:
        with pytest.raises(ValueError, match=message):
            env.reset(options=options)
    assert env.step(IDLE)[1] == -1
    for name in ("skill", "map"):
        with pytest.raises(ValueError, match=f"no {name} None"):
            env.set_wrapper_attr(name, None)


def test_a_near_miss_of_a_reset_option_is_an_error(doom):
    env = doom()
    for key in ("skil", "skills", "sklil", "Skill", "doom_skill", "skill_level", "skill "):
        with pytest.raises(ValueError, match=f"no option {key!r}. Did you mean 'skill'"):
            env.reset(options={key: 1})
    for key in ("MAP", "maps", "mpa", "mao", "doom_map", "map_name", "mapName"):
        with pytest.raises(ValueError, match=f"no option {key!r}. Did you mean 'map'"):
            env.reset(options={key: "MAP01"})
    of_wrappers = {
        "kills": 3,
        "kill": 1,
        "max": 5,
        "mask": "left",
        "mode": "a",
        "map_seed": 1,
        7: 1,
    }
    env.reset(options=of_wrappers)
    env.reset(options={"map": "MAP01", "maps": ["MAP01"]})


@pytest.mark.parametrize(
    ("options", "unfit", "message"),
    [({"bots": 1}, "MAP03", "not a deathmatch map"), ({"map": "MAP03"}, "MAP01", "pass bots=n")],
)
def test_a_map_that_cannot_start_is_named_and_can_be_left(doom, tmp_path, options, unfit, message):
    single = (SCENARIOS / "basic.wad").read_bytes().replace(b"MAP01\0", b"MAP03\0")
    (tmp_path / "single.wad").write_bytes(single)
    settings = f"doom_scenario_path = {SCENARIOS}/cig.wad\ngame_args = -file single.wad"
    env = doom(write_config(tmp_path / "my.cfg", settings), **options)
    expected = episode(env, seed=0, steps=3)
    with pytest.raises(ValueError, match=f"{unfit} .*{message}"):
        env.reset(options={"map": unfit})
    assert_same(episode(env, seed=0, steps=3), expected)


def test_a_curriculum_holds_over_episodes_and_a_kill():
    runs = []
    keywords = {"frame_skip": 16, "num_workers": 1, "max_restarts": 1}
    with vecenv.make("doom/deadly_corridor", 2, **keywords) as envs:
        for is_killed in (False, True):
            envs.reset_task([{"skill": 1}, {"skill": 5}], seed=0)
            results = play(envs, 30)
            if is_killed:
                kill(envs, 0)
            runs.append(results + play(envs, 30))
        assert envs.restart_count == 1
    assert_same(*runs)
    easy, hard = sum(step[2].astype(int) for step in runs[0])
    assert hard > easy > 0
