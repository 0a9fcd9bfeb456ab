"""Estimates of a classifier's accuracy on unlabelled data, from arrays alone."""
