"""Keeping standard output for a command's result."""

import contextlib
import os
import sys
from collections.abc import Iterator

_STDOUT, _STDERR = 1, 2


@contextlib.contextmanager
def banners_to_stderr() -> Iterator[None]:
    """Divert what envs print, from Python or C, here and in every process started meanwhile."""
    sys.stdout.flush()
    original = os.dup(_STDOUT)
    try:
        os.dup2(_STDERR, _STDOUT)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, _STDOUT)
        os.close(original)
