"""Reports, drawn from saved results alone."""
