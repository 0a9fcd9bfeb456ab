"""Numerical kernels. They know arrays and nothing else."""
