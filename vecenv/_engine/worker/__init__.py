"""The code that runs beside the envs. It knows nothing of how commands reach it."""
