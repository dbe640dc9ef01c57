"""Measuring speed: what `vecenv bench`, `vecenv.tune` and the project's benchmarks share."""
