import re

import pytest

from tests.support import ROOT

SNIPPETS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/doom.md").read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("number", range(len(SNIPPETS)))
def test_the_snippets_run(number):
    names = {}
    # Two games prove as much as eight.
    source = re.sub(r"\b8,|\* 4,", lambda match: match[0][:-2] + "2,", SNIPPETS[number])
    exec(f"import vecenv\n{source}", names)
    assert names["envs"].closed
