"""Outlier scores and thresholds over feature arrays."""
