"""The buffer "classes"."""

import numpy as np
import pytest
import vizdoom

import vecenv
from tests.doom.support import ATTACK, episode
from vecenv.doom import CLASSES, DoomEnv

pytestmark = pytest.mark.usefixtures("preloaded_workers")


def test_every_kind_has_a_number_that_never_changes():
    assert set(CLASSES) == {*vizdoom.get_default_categories(), "Wall", "Floor", "Other"}
    assert CLASSES[:8] == (
        *("Wall", "Floor", "Self", "Player", "Monster", "Explosive", "Hazard", "Health"),
    )


@pytest.mark.parametrize(
    ("scenario", "kind"),
    [("basic", "Monster"), ("take_cover", "Monster"), ("health_gathering", "Health")],
)
def test_each_object_has_its_kinds_number(scenario, kind):
    with DoomEnv(scenario, size=None, buffers=["classes", "labels"], normalize=True) as env:
        env.reset(seed=0)
        kinds = set()
        for _ in range(40):
            observation = env.step(0)[0]
            classes = observation["classes"]
            assert env.observation_space["classes"].contains(classes)
            for label in env.game.get_state().labels:
                kinds |= (
                    own := {CLASSES[n] for n in classes[observation["labels"] == label.value]}
                )
                assert own <= {label.object_category}
        assert kind in kinds and {*map(CLASSES.__getitem__, classes[0, 0])} <= {"Wall", "Floor"}
        assert (classes[0, -1] == CLASSES.index("Floor")).mean() > 0.3


def test_resizing_and_pooling_invent_no_kind():
    options = {"buffers": ["classes"], "size": (30, 50), "frame_stack": 2}
    with DoomEnv(frame_skip=2, **options) as env:
        plain = [step[0]["classes"] for step in episode(env, seed=0, steps=6, action=ATTACK)]
    assert {CLASSES[n] for n in np.unique(plain)} <= {
        *("Wall", "Floor", "Self", "Monster", "Explosive", "Gibs", "Gore")
    }
    with vecenv.make("doom/basic", 1, env_kwargs=options, frame_skip=2, max_pool=True) as envs:
        pooled = [envs.reset(seed=0)[0], *(envs.step([ATTACK])[0] for _ in plain[1:])]
    np.testing.assert_array_equal([each["classes"][0] for each in pooled], plain)
