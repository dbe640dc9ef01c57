import re

import cv2

from tests.media.support import environment
from tests.support import ROOT, run_python


def test_demo_plays_compares_and_saves_eight_screens(tmp_path):
    options = ["--steps", 1000, "--seconds", 0.4]
    result = run_python(ROOT / "examples/demo.py", *options, cwd=tmp_path, env=environment())
    assert result.returncode == 0, result.stderr
    assert "1000/1000" in result.stderr
    assert re.search(r"^[1-9]\d* episodes.*mean kills", result.stdout, re.DOTALL)
    for engine in ("vecenv", "AsyncVectorEnv"):
        assert re.search(rf"^{engine} +[1-9][\d,]* +[1-9][\d,]*$", result.stdout, re.MULTILINE)
    picture = cv2.imread(str(tmp_path / "out/demo.png"))
    lit_cells = picture.reshape(3, 120, 3, 160, 3).any(axis=(1, 3, 4))
    assert lit_cells.ravel().tolist() == [True] * 8 + [False]
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
