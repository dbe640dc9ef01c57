"""One module per section of the benchmark; `benchmarks.section` says what each provides."""
