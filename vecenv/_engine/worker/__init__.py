"""The code that runs beside the envs."""
