"""`VecEnv` and `make`, and what every adapter of the pool shares."""
