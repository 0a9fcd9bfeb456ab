"""Means and covariances of rows. The host sums a block at a time into float64, and a device sums all at once."""

from collections.abc import Callable
from functools import reduce
from operator import iadd
from typing import Any

import numpy as np

from latent_ood.devices import is_jax
from latent_ood.errors import InputError
from latent_ood.kernels.arrays import Array, namespace
from latent_ood.kernels.rows import blocks, class_members, magnitudes, squared_norms
from latent_ood.parallel import in_parallel, plain_blas, usable_cores

_MOST_FACTORED = 16_384  # rows or columns; a square of them takes 2 GB
_RUN = 128  # rows of one class that a device sums at once


def mean_row(rows: Array, chosen: np.ndarray | None = None) -> Array:
    """Of all rows, or the `chosen` ones."""
    if is_jax(rows):
        return (rows if chosen is None else rows[chosen]).mean(0, float)
    count = len(rows if chosen is None else chosen)
    parts = (rows[part if chosen is None else chosen[part]] for part in blocks(count, 256))
    with plain_blas():
        return np.array([np.ones(len(part), rows.dtype) @ part for part in parts], float).sum(0) / count


def class_means(rows: Array, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, Array]:
    """The sorted labels, each row's place among them, and their means."""
    names, index, members = class_members(labels)
    if not is_jax(rows):
        return names, index, np.array(in_parallel(lambda chosen: mean_row(rows, chosen), members))
    # Summed about one row of the class, or a long sum in float32 would round away how the rows differ. That row also
    # fills the class's last run. Only the runs' sums are scattered, since a GPU queues all additions to one place.
    size = min(_RUN, len(rows) // len(names))
    runs = [np.pad(own, (0, -len(own) % size), constant_values=own[0]).reshape(-1, size) for own in members]
    first, owners = rows[np.array([own[0] for own in members])], np.repeat(np.arange(len(runs)), list(map(len, runs)))
    sums = (rows[np.concatenate(runs)] - first[owners][:, None]).sum(1)
    return names, index, first + namespace(rows).zeros_like(first).at[owners].add(sums) / np.bincount(index)[:, None]


def typical_size(rows: Array) -> Array:
    """A power of two near the rows' largest values. In that unit, their squares fit their type."""
    return magnitudes(rows[:: 1 + len(rows) // 64].reshape(1, -1))[0, 0]


def column_spreads(rows: Array, means: Array, index: np.ndarray) -> Array:
    """How far each column strays from its class's mean when it does: √(Σ r⁴ / Σ r²), or 0 if it never does.

    The deviation would be tiny for a unit that seldom fires, and make much of every firing.
    """
    xp, sample = namespace(rows), rows[:: 1 + len(rows) // 64]
    units = xp.where(sample.any(0), magnitudes(sample.T)[:, 0], typical_size(rows))

    def of_residuals(residuals: Array) -> tuple[Array, None]:
        residuals *= residuals
        second = xp.ones(len(residuals), rows.dtype) @ residuals
        return xp.stack([second, xp.einsum("ij,ij->j", residuals, residuals)]), None

    (second, fourth), _ = _summed(of_residuals, rows, means, index, units, max(64, 2**17 // rows.shape[1]))
    return units * xp.sqrt(fourth / xp.where(second > 0, second, 1))


def scatter(rows: Array, centers: Array, index: np.ndarray | None = None, unit: Array = 1) -> tuple[Array, Array]:
    """The mean outer product of rows less their center, and their squared distances from it, in `unit` squared."""
    size = max(2048, 2 * rows.shape[1])
    products, squares = _summed(lambda x: (x.T @ x, squared_norms(x)), rows, centers, index, unit, size)
    products /= len(rows)
    return products, namespace(rows).concat(squares).astype(float)


def is_wide(rows: Array) -> bool:
    """Whether to factor the rows themselves, as their covariance would be far larger. It raises past the limit."""
    if min(rows.shape) > _MOST_FACTORED:
        raise InputError(
            f"this method takes at most {_MOST_FACTORED} rows or as many columns, not {len(rows)} by {rows.shape[1]}"
        )
    return rows.shape[1] > min(4 * len(rows), _MOST_FACTORED)


def _summed(
    function: Callable[[Array], tuple[Array, Any]], rows: Array, centers: Array, index: Any, unit: Array, size: int
) -> tuple[Array, list[Any]]:
    """Of up to `size` rows at a time, less their center, in `unit`: the first results' sum, and the second's list."""
    centers, unit = centers.astype(rows.dtype), namespace(rows).asarray(unit, rows.dtype)

    def of_part(part: slice) -> tuple[Array, Any]:
        if index is None or is_jax(rows):
            residuals = rows[part] - (centers if index is None else centers[index[part]])
        else:
            residuals = np.subtract(rows[part], own := centers.take(index[part], 0), out=own)
        residuals /= unit
        return function(residuals)

    def of_lane(parts: list[slice]) -> tuple[Array, list[Any]]:
        total, others = None, []
        with np.errstate(all="ignore"):
            for own, other in map(of_part, parts):
                total = own.astype(float) if total is None else iadd(total, own)
                others.append(other)
        return total, others

    if is_jax(rows):
        return of_lane([slice(None)])
    count = 1 << ((len(rows) - 1) // size).bit_length()  # a power of two, which the cores share evenly
    parts = blocks(len(rows), -(-len(rows) // count))
    lanes = in_parallel(of_lane, [parts[some] for some in blocks(len(parts), -(-len(parts) // min(usable_cores(), 8)))])
    return reduce(iadd, (total for total, _ in lanes)), [other for _, others in lanes for other in others]
