"""Going back in time, on the parent's side."""
