"""Checking and scaling matrices whose rows are points."""

from collections.abc import Callable
from typing import Any

import numpy as np

from latent_ood.errors import InputError


def as_rows(values: Any, name: str) -> np.ndarray:
    """A finite [rows, width] matrix: float32 if that holds its type exactly, otherwise float64."""
    try:
        rows = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} is not a matrix: {error}") from error
    if not np.can_cast(rows.dtype, np.float64):
        raise InputError(f"{name} must hold real numbers, not {rows.dtype}")
    if rows.ndim != 2 or rows.shape[1] == 0:
        raise InputError(f"{name} must have the shape [rows, width], not {list(rows.shape)}")
    rows = rows.astype(np.float32 if np.can_cast(rows.dtype, np.float32) else np.float64, copy=False)
    if not np.isfinite(rows).all():
        raise InputError(f"{name} has NaN or infinity in row {np.isfinite(rows).all(1).argmin()}")
    return rows


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Rows scaled to length 1. A zero row stays zero, which puts it at distance 1 from every other."""
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))[:, None]
    return (rows / np.where(lengths > 0, lengths, 1)).astype(rows.dtype)


def zero_padded(rows: np.ndarray, count: int, dtype: Any = np.float32) -> np.ndarray:
    """A copy of `rows` with zero rows after them, `count` in all."""
    padded = np.zeros((count, *rows.shape[1:]), dtype)
    padded[: len(rows)] = rows
    return padded


def map_blocks(function: Callable[[np.ndarray], Any], rows: np.ndarray, block_size: int = 1024) -> np.ndarray:
    """Applies a jitted function of rows to float32 blocks of few distinct shapes, so that it seldom compiles."""
    size = min(block_size, max(8, 1 << (len(rows) - 1).bit_length()))
    results = [function(zero_padded(rows[start : start + size], size)) for start in range(0, max(len(rows), 1), size)]
    return np.concatenate(results)[: len(rows)]
