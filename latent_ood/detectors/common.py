"""What several methods share."""

from numbers import Real
from typing import Any

import numpy as np

from latent_ood.errors import InputError
from latent_ood.kernels.rows import blocks

State = dict[str, Any]  # arrays, and `Index`es of neighbours


def option(name: str, value: Any, low: float, high: float = np.inf, whole: bool = False) -> np.ndarray:
    """A number above `low` and below `high`."""
    if not isinstance(value, Real) or isinstance(value, bool) or not low < float(value) < high or (whole and value % 1):
        limits = f"above {low}" + (f" and below {high}" if high < np.inf else "")
        raise InputError(f"{name} must be a {'whole ' * whole}number {limits}, not {value!r}")
    return np.array(value, int if whole else float)


def switch(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise InputError(f"{name} must be true or false, not {value!r}")
    return bool(value)


def require_classes(count: int) -> None:
    if count < 2:
        raise InputError("this method needs logits of at least two classes")


def by_class(logits: np.ndarray) -> np.ndarray:
    """The same values, laid out so that NumPy reduces few classes with vector instructions."""
    return np.asfortranarray(logits) if logits.shape[1] <= 32 else logits


def log_sum_exp(logits: np.ndarray) -> np.ndarray:
    logits = by_class(logits)
    top = logits.max(1)
    shifted = logits - top[:, None]
    return top + np.log(np.exp(shifted, out=shifted).sum(1))


def class_means(rows: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sorted labels, each row's place among them, and their means in float64."""
    names, index, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    sums = np.zeros((len(names), rows.shape[1]))
    for total, members in zip(sums, np.split(np.argsort(index, kind="stable"), np.cumsum(sizes)[:-1]), strict=True):
        for part in blocks(len(members), 4096):
            total += rows[members[part]].sum(0, np.float64)
    return names, index, sums / sizes[:, None]


def scatter(rows: np.ndarray, centers: np.ndarray, index: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The mean outer product of rows less their center, in float64, and their squared distances from it."""
    total, squares = np.zeros((rows.shape[1],) * 2), np.empty(len(rows))
    for part in blocks(len(rows), max(1024, 2 * rows.shape[1])):
        residuals = rows[part] - (centers if index is None else centers[index[part]])
        total += residuals.T @ residuals
        squares[part] = np.vecdot(residuals, residuals)
    return total / len(rows), squares
