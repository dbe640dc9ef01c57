import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

from tests.media.support import environment, levels, read_video
from tests.support import eventually, run_script
from vecenv._media.video import VideoEncoder

FRAME = np.full((64, 64, 3), 60, np.uint8)


@pytest.mark.parametrize(
    ("suffix", "size"), [("mp4", (32, 46)), ("webm", (32, 46)), ("GIF", (31, 45))]
)
def test_formats_keep_colors_count_and_rate_at_odd_sizes(tmp_path, suffix, size):
    colors = [(200, 30, 30), (30, 200, 30), (30, 30, 200)] * 2
    encoder = VideoEncoder(tmp_path / "new folder" / f"-é 100%d:.{suffix}", 10)
    for color in colors:
        encoder.write(np.full((31, 45, 3), color, np.uint8))
    encoder.close()
    video = read_video(encoder.path.rename(tmp_path / f"plain.{suffix}"))
    assert video.frames.shape == (6, *size, 3)
    assert video.fps == pytest.approx(10)
    np.testing.assert_allclose(video.frames[:, 10, 10], colors, atol=8)


@pytest.mark.parametrize(("suffix", "frames", "side"), [("mp4", 5000, 96), ("gif", 1000, 96)])
def test_memory_stays_flat(tmp_path, suffix, frames, side):
    def resident():
        us = psutil.Process()
        return sum(process.memory_info().rss for process in [us, *us.children()])

    encoder = VideoEncoder(tmp_path / f"long.{suffix}", 30)
    for i in range(frames):
        encoder.write(np.full((side, side, 3), i % 256, np.uint8))
        if i == 300:
            early = resident()
    growth = resident() - early
    encoder.close()
    assert growth < frames * side * side * 3 / 4


@pytest.mark.parametrize("ending", ["raise KeyError", "os.killpg(0, 2)", "os.kill(os.getpid(), 9)"])
def test_a_script_that_dies_mid_clip_leaves_a_playable_file(tmp_path, ending):
    script = f"""if True:
        import os, numpy as np
        from vecenv._media.video import VideoEncoder
        encoder = VideoEncoder("clip.mp4", 30)
        for level in (20, 40, 60):
            encoder.write(np.full((16, 16), level))
        {ending}
    """
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment(), process_group=0
    )
    assert result.returncode != 0
    assert eventually(lambda: levels(tmp_path / "clip.mp4") == [20, 40, 60])


def test_a_forked_child_neither_ends_the_clip_nor_holds_it_open(tmp_path):
    script = """
        import os, sys, numpy as np
        from vecenv._media.video import VideoEncoder
        encoder = VideoEncoder("clip.mp4", 30)
        encoder.write(np.full((16, 16), 20))
        if not os.fork():
            sys.exit()
        os.wait()
        encoder.write(np.full((16, 16), 40))
        reader, writer = os.pipe()
        if not os.fork():
            os.read(reader, 1)
            os._exit(0)
        encoder.close()
        os.write(writer, b"x")
        os.wait()
    """
    run_script(script, cwd=tmp_path, env=environment())
    assert levels(tmp_path / "clip.mp4") == [20, 40]


def test_a_killed_encoder_is_reported(tmp_path):
    before = set(psutil.Process().children())
    encoder = VideoEncoder(tmp_path / "clip.mp4", 30)
    encoder.write(FRAME)
    (ffmpeg,) = set(psutil.Process().children()) - before
    ffmpeg.send_signal(signal.SIGKILL)
    with pytest.raises(RuntimeError, match=r"clip.mp4 \(signal 9\)"):
        for _ in range(1000):
            encoder.write(FRAME)
    encoder.close()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_reported(tmp_path):
    (tmp_path / "clip.mp4").symlink_to("/dev/full")
    encoder = VideoEncoder(tmp_path / "clip.mp4", 30)
    encoder.write(FRAME)
    with pytest.raises(RuntimeError, match="No space left"):
        encoder.close()


def test_a_frame_of_another_size_is_refused(tmp_path):
    encoder = VideoEncoder(tmp_path / "clip.mp4", 30)
    encoder.write(FRAME)
    with pytest.raises(ValueError, match=r"size \(32, 64\).*began with \(64, 64\)"):
        encoder.write(FRAME[:32])
    encoder.close()
    assert levels(encoder.path) == [60]
