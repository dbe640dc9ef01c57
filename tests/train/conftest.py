import shlex

import pytest

from vecenv._cli import main


@pytest.fixture
def command(capfd):
    """Runs `vecenv ...` here, as importing torch takes seconds. Returns all that it printed."""

    def run(line, status=0):
        result = main(shlex.split(line))
        printed = "".join(capfd.readouterr())
        assert result == status, printed
        return printed

    return run


@pytest.fixture
def unscored(monkeypatch):
    """`train` ends after its last save, which spares a second set of envs."""
    monkeypatch.setattr("vecenv.train._training._result", lambda *_: (0, None))
