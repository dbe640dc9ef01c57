"""Going back in time, in a worker."""
