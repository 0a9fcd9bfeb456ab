"""Named datasets, and their splits."""
