import numpy as np
import pytest

from tests.support import assert_same
from vecenv import tile_images


def test_layout_is_stable_baselines():
    reference = pytest.importorskip("stable_baselines3.common.vec_env.base_vec_env").tile_images
    frames = np.random.default_rng(0).integers(256, size=(17, 4, 5, 3), dtype=np.uint8)
    for count in range(1, 18):
        assert_same(tile_images(frames[:count]), reference(frames[:count]))


def test_mixed_kinds_and_sizes_share_one_grid():
    gray = np.full((2, 3), 10, np.uint8)
    rgba = np.full((1, 1, 4), (1, 2, 3, 4), np.int64)
    unit_floats = np.ones((3, 2, 1))
    expected = np.zeros((6, 6, 3), np.uint8)
    expected[:2, :3], expected[0, 3], expected[3:, :2] = 10, (1, 2, 3), 255
    assert_same(tile_images([gray, rgba, unit_floats]), expected)


def test_result_is_the_callers_own():
    frame = np.zeros((2, 2, 3), np.uint8)
    tile_images([frame])[:] = 9
    assert not frame.any()


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([], "at least one frame"),
        ([np.zeros((2, 2)), None], "Frame 1 is None.*rgb_array"),
        (["+--+"], "Frame 0 is text"),
        ([np.zeros((3, 84, 84), np.uint8)], "channels last"),
        ([np.zeros(5)], r"shape \(5,\)"),
        ([np.full((2, 2), 200.0)], "floats in 0..1"),
        ([np.full((2, 2), 256)], "integers in 0..255"),
    ],
)
def test_what_is_no_image_is_refused(frames, message):
    with pytest.raises(ValueError, match=message):
        tile_images(frames)
