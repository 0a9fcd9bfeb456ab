"""Means and covariances of rows. The host sums a block at a time into float64, and a device sums all at once."""

from functools import reduce

import numpy as np

from latent_ood.devices import is_jax
from latent_ood.kernels.arrays import Array, namespace
from latent_ood.kernels.rows import blocks, class_members, magnitudes, squared_norms
from latent_ood.parallel import in_parallel, usable_cores


def mean_row(rows: Array, chosen: np.ndarray | None = None) -> Array:
    """Of all rows, or the `chosen` ones."""
    if is_jax(rows):
        return (rows if chosen is None else rows[chosen]).mean(0, float)
    count = len(rows if chosen is None else chosen)
    parts = (rows[part if chosen is None else chosen[part]] for part in blocks(count, 256))
    return np.array([np.ones(len(part), rows.dtype) @ part for part in parts], float).sum(0) / count


def class_means(rows: Array, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, Array]:
    """The sorted labels, each row's place among them, and their means."""
    names, index, members = class_members(labels)
    if not is_jax(rows):
        return names, index, np.array(in_parallel(lambda chosen: mean_row(rows, chosen), members))
    # Summed about one row of the class, or a long sum in float32 would round away how the rows differ.
    first, sizes = rows[np.array([chosen[0] for chosen in members])], np.bincount(index)[:, None]
    return names, index, first + namespace(rows).zeros_like(first).at[index].add(rows - first[index]) / sizes


def typical_size(rows: Array) -> Array:
    """A power of two near the rows' largest values. In that unit, their squares fit their type."""
    return magnitudes(rows[:: 1 + len(rows) // 64].reshape(1, -1))[0, 0]


def scatter(rows: Array, centers: Array, index: np.ndarray | None = None, unit: Array = 1) -> tuple[Array, Array]:
    """The mean outer product of rows less their center, and their squared distances from it, in `unit` squared."""
    centers = centers.astype(rows.dtype)

    def of_part(part: slice) -> tuple[Array, Array]:
        residuals = rows[part] - (centers if index is None else centers[index[part]])
        residuals /= unit
        return residuals.T @ residuals, squared_norms(residuals)

    if is_jax(rows):
        products, squares = of_part(slice(None))
        return products.astype(float) / len(rows), squares.astype(float)

    def total(parts: list[slice]) -> np.ndarray:
        summed = np.zeros((rows.shape[1],) * 2)
        with np.errstate(all="ignore"):
            for part in parts:
                products, squares[part] = of_part(part)
                summed += products
        return summed

    squares = np.empty(len(rows))
    parts, lanes = blocks(len(rows), max(512, 2 * rows.shape[1])), min(usable_cores(), 8)
    summed = reduce(np.add, in_parallel(total, [parts[lane::lanes] for lane in range(min(lanes, len(parts)))]))
    return summed / len(rows), squares
