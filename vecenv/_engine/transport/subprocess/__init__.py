"""Workers in subprocesses: both ends of the pipes and of the board."""
