"""The benchmarks. Run `python -m benchmarks --help`; docs/benchmarks.md has the method."""
