"""The pool: every face's one way to reset, step and call envs."""

from vecenv._engine.pool.calling import Calling
from vecenv._engine.pool.saving import Saving
from vecenv._engine.pool.stepping import Stepping


class Pool(Stepping, Calling, Saving):
    """Its three parts know nothing of each other, and share a `Core`."""
