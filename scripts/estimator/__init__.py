"""The parts of `fit_estimator.py`."""
