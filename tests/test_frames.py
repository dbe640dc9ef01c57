"""The frame kernel gives OpenCV's very pixels, and vecenv installs with it and without."""

import functools
import os
import shutil
import subprocess
import sys
import threading

import cv2
import numpy as np
import pytest

import vecenv
from tests.matrix import cases
from tests.support import ROOT, run_script
from vecenv._core import frames
from vecenv._core.frames import AreaResize, resizer

pytestmark = pytest.mark.skipif(os.uname().machine != "x86_64", reason="OpenCV is used here.")

USUAL = [((210, 160), (84, 84)), ((120, 160), (84, 84)), ((240, 320), (84, 84))]


def random_case(generator):
    """The frames are often of few values, whose means lie on ties."""
    draw = generator.integers
    shape, size = USUAL[draw(3)] if draw(10) == 0 else (draw(1, 130, 2).tolist(), None)
    crop = [int(draw(0, (side + 1) // 2)) * int(draw(2)) for side in np.repeat(shape, 2)]
    rows, columns = shape[0] - crop[0] - crop[1], shape[1] - crop[2] - crop[3]
    if size is None:
        halved = max(rows // 2, 1), max(columns // 2, 1)
        size = halved if draw(5) == 0 else (int(draw(1, rows + 3)), int(draw(1, columns + 3)))
    color, values = draw(2), draw(0, 256, generator.choice([2, 256]), np.uint8)
    pictures = [generator.choice(values, (*shape, *[3] * color)) for _ in range(draw(1, 3))]
    if draw(2):  # Rows that repeat.
        pictures = [picture[np.sort(draw(0, shape[0], shape[0]))] for picture in pictures]
    return AreaResize(pictures[0].shape, size, tuple(crop), bool(draw(2))), pictures


def opencvs(how, pictures):
    top, bottom, left, right = how.crop
    frame = np.maximum.reduce(pictures)
    frame = frame[top : frame.shape[0] - bottom, left : frame.shape[1] - right]
    frame = cv2.resize(frame, how.size[::-1], interpolation=cv2.INTER_AREA)
    return frame.transpose(2, 0, 1) if how.channels_first and frame.ndim == 3 else frame


def test_the_kernel_is_built():
    assert frames.kernel(), "Install a C compiler and Python's headers, and install vecenv again."


@cases("count", [1500], [60_000])
def test_no_pixel_differs_from_opencvs_on_any_instruction_set(count):
    generator, kernel, in_the_kernel = np.random.default_rng(count), frames.kernel(), 0
    for _ in range(count):
        how, pictures = random_case(generator)
        expected = opencvs(how, pictures)
        ways = [resizer(how)]
        if plan := frames._plan(how):
            in_the_kernel += ways[0].func is kernel.resize
            ways += [
                functools.partial(kernel.resize, (v, *plan)) for v in range(kernel.VARIANTS - 1)
            ]
        for way in ways:
            out, pooled = np.zeros(expected.shape, np.uint8), [x.copy() for x in pictures[1:]]
            way(pictures[0], out, *pooled)
            assert np.array_equal(out, expected), how
            assert all(np.array_equal(x, np.maximum(*pictures)) for x in pooled)
    assert in_the_kernel > count / 2


def test_palettes_are_looked_up_and_a_missing_entry_is_told():
    generator = np.random.default_rng(0)
    for _ in range(300):
        height, width = generator.integers(1, 40, 2).tolist()
        rows = generator.integers(0, 256, (3, width), np.uint8)
        numbers, grays = (
            rows[generator.integers(3, size=height)],
            np.zeros((height, width), np.uint8),
        )
        palette = generator.integers(0, 256, 256, np.int16)
        assert frames.kernel().look_up(palette, numbers, grays, width)
        assert np.array_equal(grays, palette[numbers])
        palette[generator.choice(numbers.ravel())] = -1
        assert not frames.kernel().look_up(palette, numbers, grays, width)
    for wrong in [(palette[1:], numbers, grays, width), (palette, numbers, grays, 0)]:
        with pytest.raises(ValueError, match="256 int16s"):
            frames.kernel().look_up(*wrong)


def test_without_the_kernel_the_pixels_are_the_same_and_bench_says_so(monkeypatch, caplog):
    monkeypatch.setattr(frames, "kernel", lambda: None)
    generator = np.random.default_rng(1)
    for _ in range(200):
        how, pictures = random_case(generator)
        expected = opencvs(how, pictures)
        out = np.zeros(expected.shape, np.uint8)
        resizer.__wrapped__(how)(pictures[0], out, *pictures[1:])
        assert np.array_equal(out, expected)
    monkeypatch.setattr("vecenv._bench.benchmark._race", lambda *_: ([], 0.0))
    vecenv.bench("CartPole-v1")
    assert not caplog.text
    vecenv.bench("doom/basic")
    assert "frame kernel is not in use" in caplog.text


def test_buffers_and_tables_that_do_not_fit_are_refused():
    plan = resizer(AreaResize((7, 8), (3, 3))).args[0]
    frame, out = np.zeros((7, 8), np.uint8), np.zeros((3, 3), np.uint8)
    for arrays in [(frame[:6], out), (frame, out[:2]), (frame, out, frame[:6].copy())]:
        with pytest.raises(ValueError, match="must be 7x8x1 bytes, and the result 3x3x1"):
            frames.kernel().resize(plan, *arrays)
    for arrays in [(frame.T, out), (frame, out.tobytes())]:
        with pytest.raises((TypeError, ValueError), match=r"contiguous|read-write"):
            frames.kernel().resize(plan, *arrays)
    source, result, first, weights = plan[2]
    axes = [(source, result, np.int32([0, 3, x]).tobytes(), weights) for x in (-1, 8)]
    axes += [
        (source, result, first[:8], weights),
        (source, result, first, b""),
        (source, 0, b"", b""),
    ]
    changes = [*((2, axis) for axis in axes), (0, 3), (0, -1), (3, 2)]
    for position, value in changes:
        with pytest.raises(ValueError, match="does not hold together"):
            frames.kernel().resize((*plan[:position], value, *plan[position + 1 :]), frame, out)


def test_other_threads_run_meanwhile():
    frame, out = np.zeros((3000, 3000), np.uint8), np.zeros((701, 701), np.uint8)
    resize = resizer(AreaResize(frame.shape, out.shape))
    let_go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: let_go.wait() and ran.append(True))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Then only a call that lets go of the GIL gives it a turn.
    try:
        other.start()
        let_go.set()
        for _ in range(200):
            if not ran:
                resize(frame, out)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def pip(*arguments, **environment):
    command = [sys.executable, "-m", "pip", *map(str, arguments), "--quiet", "--no-deps"]
    subprocess.run(command, check=True, env=os.environ | environment)


@cases("way", ["no compiler"], ["wheel", "git"])
def test_an_install_outside_the_checkout_runs(way, tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "vecenv", source / "vecenv", ignore=ignored)
    for name in ("README.md", "pyproject.toml", "setup.cfg", "setup.py"):
        shutil.copy(ROOT / name, source)
    if way == "wheel":
        pip("wheel", source, "--wheel-dir", tmp_path)
        [source] = tmp_path.glob("vecenv-*-cp311-abi3-*.whl")
    elif way == "git":
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "All"]):
            subprocess.run(["git", *command], cwd=source, check=True)
        source = f"git+{source.as_uri()}"
    pip(
        "install",
        source,
        "--target",
        target,
        **{"CC": "/no/compiler"} if way == "no compiler" else {},
    )
    script = """
        import zlib, vecenv
        from vecenv._core import frames

        with vecenv.make("doom/basic", 1) as envs:
            print(vecenv.__file__, bool(frames.kernel()), zlib.crc32(envs.reset(seed=0)[0]))
    """
    theirs = run_script(script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(target)}).split()
    ours = run_script(script, cwd=ROOT).split()
    assert theirs == [str(target / "vecenv/__init__.py"), str(way != "no compiler"), ours[2]]
