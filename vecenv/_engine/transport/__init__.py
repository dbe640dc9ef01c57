"""Ways to carry commands to workers and replies back. Ray's is in `vecenv.cluster`."""
