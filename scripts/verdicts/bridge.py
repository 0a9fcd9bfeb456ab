"""alibi-detect, which needs NumPy 1 and so runs in a Python of its own."""

import base64
import json
import os
import subprocess
import weakref
from pathlib import Path

import numpy as np


class Alibi:
    """One process answers every call, and ends with this object. Options are alibi-detect's own."""

    def __init__(self, python: str | os.PathLike[str]) -> None:
        line = [python, "-I", "-W", "ignore", Path(__file__).with_name("alibi.py")]
        self._process = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        weakref.finalize(self, self._process.communicate)

    def fit(self, test: str, held_out: np.ndarray, **options: float) -> None:
        """`test` is MMD or KS."""
        self._ask(held_out, test=test, **options)

    def has_drifted(self, batch: np.ndarray) -> bool:
        """By the test that was fitted last."""
        return self._ask(batch)

    def _ask(self, rows: np.ndarray, **request: object) -> bool:
        request |= {"values": base64.b64encode(rows.astype(np.float32).tobytes()).decode(), "count": len(rows)}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise RuntimeError(f"alibi-detect's Python ended with status {self._process.wait()}")
        return json.loads(answer)
