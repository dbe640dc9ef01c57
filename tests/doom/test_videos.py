"""Videos that show every tic."""

import numpy as np
import pytest

import vecenv
from tests.matrix import cases
from tests.media.support import read_video
from vecenv._cli import main
from vecenv._media.video import Camera

pytestmark = pytest.mark.usefixtures("preloaded_workers")


@cases(
    "make,scenario,options",
    [(vecenv.make, "cig", {"bots": 1, "actions": [{"TURN_LEFT_RIGHT_DELTA": 3, "ATTACK": 1}]})],
    [
        (vecenv.make, "basic", {"actions": ["MOVE_LEFT"]}),
        (vecenv.multiagent.make, "multi_duel", {"players": 2, "actions": ["MOVE_LEFT"]}),
    ],
)
def test_the_skipped_tics_look_as_they_do_without_a_skip(make, scenario, options):
    def pictures(skip):
        kwargs = options | {"render_resolution": "200x125"}
        with make(f"doom/{scenario}", 1, env_kwargs=kwargs, frame_skip=skip) as envs:
            envs = getattr(envs, "joint", envs)
            camera = Camera(envs, every_tic=skip > 1)
            envs.reset(seed=0)
            seen = camera.pictures([0])
            for _ in range(12 // skip):
                envs.step(envs.action_space.sample())
                seen += camera.pictures([0])
        assert camera.fps == 35
        return seen

    skipped = pictures(4)
    assert len({picture.tobytes() for picture in skipped}) > 4
    np.testing.assert_array_equal(skipped, pictures(1))


def test_watch_shows_every_tic_across_the_ends_of_episodes():
    line = "watch doom/basic --frame-skip 40 --num-envs 2 --seconds 11 --out a.mp4"
    assert main(line.split()) == 0
    assert read_video("a.mp4").frames.shape == (385, 240, 160, 3)
