import shlex

import pytest
import torch

from vecenv._cli import main


@pytest.fixture
def command(capfd):
    """Runs `vecenv ...` here, as importing torch takes seconds. Returns all that it printed."""
    threads = torch.get_num_threads()

    def run(line, status=0):
        result = main(shlex.split(line))
        printed = "".join(capfd.readouterr())
        assert result == status, printed
        return printed

    yield run
    torch.set_num_threads(threads)
    torch.set_flush_denormal(False)
