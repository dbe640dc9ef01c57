"""Several agents: who plays in training, and the earlier versions that they play against."""
