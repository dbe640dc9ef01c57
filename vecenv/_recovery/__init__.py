"""Going back in time: healing, checkpoints and snapshots."""
