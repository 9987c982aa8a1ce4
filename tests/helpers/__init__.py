"""Data generators, reference implementations and fixtures that tests and benchmarks share."""
