"""Files to arrays, and splits."""
