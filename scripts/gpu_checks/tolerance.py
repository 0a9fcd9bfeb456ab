"""Judging what the device computed against float64."""

import jax
import numpy as np
from support.harness import FAILED, PASSED, Result


def excess(found: jax.Array, expected: np.ndarray, tolerance: float | np.ndarray) -> float:
    """The worst error as a multiple of `tolerance`. A host array is refused: the device did not compute it."""
    if not isinstance(found, jax.Array) or not found.devices() <= set(jax.local_devices()):
        raise TypeError(f"the answer is not on the device: {type(found).__name__}")
    if found.shape != expected.shape:
        raise ValueError(f"the answer's shape is {found.shape}, not {expected.shape}")
    return float((np.abs(np.asarray(found, float) - expected) / tolerance).max())


def verdict(excesses: dict[str, float]) -> Result:
    listed = ", ".join(f"{name} {value:.2g}" for name, value in excesses.items())
    passed = all(value <= 1 for value in excesses.values())  # which NaN is not
    return {"status": PASSED if passed else FAILED, "detail": f"error over tolerance: {listed}"}
