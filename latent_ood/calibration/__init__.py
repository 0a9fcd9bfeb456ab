"""From held-out scores to thresholds and p-values, and which rows may be held out."""
