"""Runs alibi-detect's tests for `bridge.py`, in a Python that has no package of ours.

Each line of input is a request in JSON: some rows, and the test to fit on them or none. The latest test judges
the rows of a request that names none. Each request gets one line in answer.
"""

import base64
import json
import sys

import numpy as np
import torch
from alibi_detect.cd import KSDrift, MMDDrift


def mmd(rows: np.ndarray, sigma: float | None = None, **options: int) -> MMDDrift:
    return MMDDrift(rows, backend="pytorch", device="cpu", sigma=sigma and np.float32([sigma]), **options)


TESTS = {"KS": KSDrift, "MMD": mmd}

torch.manual_seed(0)
for request in map(json.loads, sys.stdin):
    rows = np.frombuffer(base64.b64decode(request.pop("values")), np.float32).reshape(request.pop("count"), -1).copy()
    if name := request.pop("test", None):
        test = TESTS[name](rows, **request)
    print(json.dumps(None if name else bool(test.predict(rows)["data"]["is_drift"])), flush=True)
