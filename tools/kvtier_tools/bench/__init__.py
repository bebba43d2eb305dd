"""Benchmarks. Each reports ratios within one run."""
