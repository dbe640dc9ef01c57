"""The manual's examples run, and its links lead somewhere."""

import doctest
import importlib
import re

import pytest

from tests.support import ROOT, run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNABLE = ["README", "docs/api", "docs/failures", "docs/from-gymnasium", "docs/performance"]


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


@pytest.mark.parametrize("name", RUNNABLE)
def test_examples(name, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"{name}.md").read_text(), re.DOTALL)
    assert blocks
    run_script("\n".join(blocks), cwd=tmp_path)


@pytest.mark.parametrize(
    "module", ["_vector.vec_env", "_vector.make", "_media.tiling", "multiagent._vec_env"]
)
def test_docstrings(module):
    result = doctest.testmod(importlib.import_module(f"vecenv.{module}"))
    assert result.attempted
    assert not result.failed
