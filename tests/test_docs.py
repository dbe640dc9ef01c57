"""The manual's examples run, and its links lead somewhere."""

import contextlib
import ctypes
import doctest
import importlib
import os
import re
import runpy
import textwrap
from pathlib import Path

import psutil
import pytest

from tests.media.support import environment, x_server
from tests.support import ROOT, alive, eventually, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PR_SET_CHILD_SUBREAPER = 36

# These follow each block and the last one. They fail a page that leaves envs open.
NOTE_ENVS = "__envs = [*globals().get('__envs', ()), globals().get('envs')]"
CHECK_ENVS = """
for envs in __envs:
    assert envs is None or getattr(envs, "joint", envs).unwrapped.closed, f"{envs} is left open"
"""


def python_blocks(page):
    pattern = r"^ *```(?:python|py)\b.*?\n(.*?)^ *```"
    blocks = re.findall(pattern, page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(block) for block in blocks]


def prompts(source):
    return len(re.findall(r"^ *>>> ", source.read_text("utf-8"), re.MULTILINE))


PAGES_WITH_PYTHON = [page for page in PAGES if python_blocks(page)]
SOURCES_WITH_PROMPTS = [path for path in sorted((ROOT / "vecenv").rglob("*.py")) if prompts(path)]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_examples_are_found():
    assert ROOT / "README.md" in PAGES_WITH_PYTHON
    assert SOURCES_WITH_PROMPTS


@pytest.fixture
def descendants():
    """Lists the processes that the test started. It adopts orphans, so that they count too."""
    prctl, ourselves = ctypes.CDLL(None).prctl, psutil.Process()
    earlier = set(ourselves.children(recursive=True))
    assert prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    yield lambda: [c for c in ourselves.children(recursive=True) if c not in earlier]
    prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
    for orphan in set(ourselves.children()) - earlier:
        os.waitpid(orphan.pid, os.WNOHANG)


def script_of(page):
    return "".join(f"{block}{NOTE_ENVS}\n" for block in python_blocks(page)) + CHECK_ENVS


# Importing torch takes these longer than their own work. `make chaos` gives them new interpreters.
TORCH_PAGES = [
    ROOT / "docs" / f"{name}.md" for name in ("examples", "multiagent", "sampling", "training")
]
# Only `make chaos` runs the last two. One starts Ray twice, and the other trains three Doom runs.
SLOW_PAGES = [*TORCH_PAGES, ROOT / "docs/cluster.md", ROOT / "docs/research.md"]


@pytest.mark.parametrize("page", TORCH_PAGES, ids=lambda page: page.name)
def test_examples_in_this_process(page, torch_workers):
    Path("page.py").write_text(script_of(page), "utf-8")
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        runpy.run_path("page.py", run_name="__main__")
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.matrix] * (page in SLOW_PAGES))
        for page in PAGES_WITH_PYTHON
    ],
)
def test_examples(page, tmp_path, descendants):
    """The blocks of a page run in order, as one script in an empty folder."""
    source = script_of(page)
    (tmp_path / "page.py").write_text(source, "utf-8")
    # Without RAY_ADDRESS, vecenv starts a Ray of its own that keeps to this machine.
    variables = {key: value for key, value in environment().items() if not key.startswith("RAY_")}
    with contextlib.ExitStack() as stack:
        if re.search(r"\.show\(|animate=True", source):
            variables["DISPLAY"] = stack.enter_context(x_server()).display
        process = run_python("page.py", cwd=tmp_path, env=variables, timeout=120)
    assert process.returncode == 0, process.stderr
    assert eventually(lambda: not any(alive(child.pid) for child in descendants()), 20)


@pytest.mark.parametrize("source", SOURCES_WITH_PROMPTS, ids=lambda p: str(p.relative_to(ROOT)))
def test_docstrings(source):
    name = ".".join(source.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    result = doctest.testmod(importlib.import_module(name))
    assert (result.attempted, result.failed) == (prompts(source), 0)
