"""Inputs whose cost could grow faster than their size. docs/benchmarks.md has the figures."""
