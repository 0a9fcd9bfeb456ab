"""What several methods share."""

import math
from functools import reduce
from numbers import Real
from typing import Any

import numpy as np

from latent_ood.errors import InputError
from latent_ood.kernels.rows import blocks, class_members
from latent_ood.parallel import in_parallel, usable_cores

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
    names, index, members = class_members(labels)
    return names, index, np.array(in_parallel(lambda chosen: mean_row(rows, chosen), members))


def mean_row(rows: np.ndarray, chosen: np.ndarray | None = None) -> np.ndarray:
    """In float64, from sums of few enough rows to need no more than their own type."""
    count = len(rows if chosen is None else chosen)
    parts = (rows[part if chosen is None else chosen[part]] for part in blocks(count, 256))
    return np.array([np.ones(len(part), rows.dtype) @ part for part in parts], np.float64).sum(0) / count


def scatter(rows: np.ndarray, centers: np.ndarray, index: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The mean outer product of rows less their center, in float64, and their squared distances from it."""
    unit = 2.0 ** math.frexp(np.abs(rows[:: 1 + len(rows) // 64]).max())[1]  # so that squares fit the rows' type
    own, squares = centers.astype(rows.dtype), np.empty(len(rows))

    def total(parts: list[slice]) -> np.ndarray:
        products = np.zeros((rows.shape[1],) * 2)
        for part in parts:
            residuals = rows[part] - (own if index is None else own[index[part]])
            residuals /= unit
            products += residuals.T @ residuals
            squares[part] = np.vecdot(residuals, residuals)
        return products

    parts, lanes = blocks(len(rows), max(512, 2 * rows.shape[1])), min(usable_cores(), 8)
    with np.errstate(all="ignore"):
        summed = reduce(np.add, in_parallel(total, [parts[lane::lanes] for lane in range(min(lanes, len(parts)))]))
    if not np.isfinite(summed).all():
        raise InputError(f"row {np.nan_to_num(squares, nan=np.inf).argmax()} is too large beside the others")
    return summed * (unit**2 / len(rows)), squares * unit**2
