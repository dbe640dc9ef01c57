"""Many reinforcement-learning environments in worker processes, behind one batched VecEnv."""
