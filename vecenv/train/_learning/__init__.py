"""Learning: the training loop, PPO and A2C, and extensions."""
