"""Ways to reach workers: in the caller, or in subprocesses."""
