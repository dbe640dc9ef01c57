"""Setting a run up: its settings, its tasks, and the envs that they describe."""
