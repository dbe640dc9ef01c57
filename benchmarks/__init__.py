"""The benchmarks. Run `python -m benchmarks --help`; docs/results.md has the method."""
