"""The steps of `check_gpu.py`."""
