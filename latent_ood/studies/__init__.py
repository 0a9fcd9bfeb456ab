"""Studies: which data meets which model."""
