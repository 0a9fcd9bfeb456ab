"""The groups of rows that `benchmark.py` times."""
