import contextlib

import pytest

from vecenv.doom import DoomEnv


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    """Games that tests start by hand write into the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def doom():
    """Makes DoomEnvs that are closed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(DoomEnv(*arguments, **options))
