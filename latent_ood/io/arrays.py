"""From whatever holds numbers to a checked matrix."""

import math
from typing import Any

import numpy as np

from latent_ood.devices import gathered, is_jax, is_on_device, is_traced
from latent_ood.errors import InputError
from latent_ood.kernels.arrays import Array, namespace
from latent_ood.kernels.compiling import compiled
from latent_ood.kernels.rows import map_rows


def as_rows(values: object, name: str) -> np.ndarray:
    """`as_points`, on the host."""
    return as_points(as_array(values, name), name)


def as_points(values: Array, name: str) -> Array:
    """A finite [rows, width] matrix: float32 if that holds its type exactly, otherwise the widest float.

    Axes of length 1, as a pooling layer leaves, are dropped. A matrix on a device stays there. If it is traced, its
    values cannot be checked.
    """
    rows = values if is_on_device(values) else as_array(values, name)
    if rows.dtype == object:  # such as a column of vectors
        rows = as_array(rows.tolist(), name)
    if not np.can_cast(rows.dtype, np.float64):
        cause = ", which is what np.save makes of bfloat16; save it as float32" * (rows.dtype == "V2")
        raise InputError(f"{name} must hold real numbers, not {rows.dtype}{cause}")
    if rows.ndim > 2 and (width := math.prod(rows.shape[1:])) == max(rows.shape[1:]):
        rows = rows.reshape(len(rows), width)
    if rows.ndim != 2 or rows.shape[1] == 0:
        raise InputError(f"{name} must have the shape [rows, width], not {list(rows.shape)}")
    dtype = np.float32 if np.can_cast(rows.dtype, np.float32) else float
    if is_jax(rows):
        finite = _finite_rows(rows := rows if rows.dtype == dtype else rows.astype(dtype))
        if not is_traced(finite) and not (finite := np.asarray(finite)).all():
            raise InputError(f"{name} has NaN or infinity in row {finite.argmin()}")
        return rows
    if rows.dtype != dtype or not rows.flags.c_contiguous:
        rows = map_rows(lambda block: np.ascontiguousarray(block, dtype), rows)
    ones = np.ones(rows.shape[1], dtype)
    sums = map_rows(lambda block: block @ ones, rows)  # the quickest pass, but it can overflow
    for row in np.flatnonzero(~np.isfinite(sums)):
        if not np.isfinite(rows[row]).all():
            raise InputError(f"{name} has NaN or infinity in row {row}")
    return rows


@compiled
def _finite_rows(rows: Array) -> Array:
    return namespace(rows).isfinite(rows).all(1)


def as_array(values: Any, name: str) -> np.ndarray:
    if is_traced(values):
        raise InputError(f"this call needs the values of {name}, so it must be made outside jit, vmap and grad")
    if isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        values = [as_array(each, name) for each in values]
    if isinstance(values, list | tuple) and any(map(_has_mask, values)):
        values = np.ma.stack(values)
    if _has_mask(values) and np.any(values.mask):
        row = f" in row {np.argwhere(values.mask)[0, 0]}" if values.ndim else ""
        raise InputError(f"{name} has a masked value{row}; fill it in, or drop the row")
    if hasattr(values, "detach"):  # PyTorch's, which may carry a gradient or a type that NumPy lacks
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.element_size() < 4 else values
    try:
        if getattr(values, "ndim", 0) == 2 and hasattr(values, "iloc") and np.asarray(values[:0]).dtype == object:
            return values.to_numpy(np.float64, na_value=np.nan)  # a DataFrame of mixed or nullable types
        return np.asarray(values)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} is not a matrix: {error}") from error


def _has_mask(values: object) -> bool:
    return isinstance(values, np.ndarray) and hasattr(values, "mask")  # without importing `np.ma`


def as_scores(*sets: Any, traceable: bool = False) -> tuple[Array, Array]:
    checked = []
    for name, values in zip(("id_scores", "ood_scores"), sets, strict=True):
        scores = gathered(values) if traceable and is_traced(values) else as_array(values, name)
        if scores.shape[1:] not in ((), (1,)) or not scores.size or not scores.ndim:
            raise InputError(f"{name} must be a list of at least one score, not of shape {list(scores.shape)}")
        checked.append(as_points(scores.reshape(-1, 1), name)[:, 0])
    return checked[0], checked[1]
