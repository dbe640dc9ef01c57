"""The run's folder: what it stores, its scores and reports, and resuming from it."""
