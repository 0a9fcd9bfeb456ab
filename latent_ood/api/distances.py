"""Distances between rows, and between sets of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from latent_ood.devices import is_jax, is_on_device, placed_like
from latent_ood.errors import InputError
from latent_ood.io.arrays import as_points, as_rows
from latent_ood.io.names import like_columns
from latent_ood.kernels.arrays import Array
from latent_ood.kernels.divergence import divergence
from latent_ood.kernels.knn import Index, checked_ranks, is_count

_MOST_DIVERGENCE_ROWS = 100_000


def kth_neighbor_distance(
    queries: Any | None,
    reference: Any,
    k: int | Sequence[int],
    *,
    block_size: int | None = None,
    devices: Sequence[Any] | None = None,
) -> Array:
    """The Euclidean distance from each query to its k-th nearest reference row, with rows as given.

    It works under `jit`, `vmap` and `grad`, where `k` is static. Traced values cannot be checked, so there a row with
    NaN or infinity is infinitely far from every other. The slope at distance 0 is 0.

    Args:
        queries: [m, width], or None to measure each reference row against the others. A row leaves out only
            itself, so a true duplicate of it is a neighbour at distance 0.
        reference: [n, width]. A memory-mapped one is read a block at a time.
        k: a rank from 1, or several, which one search serves.
        block_size: the most reference rows in one product. It bounds memory, and not accuracy. By default it
            is 16,384, or on a GPU as many as fit in a sixteenth of its memory.
        devices: the JAX devices to share the queries among. By default a large search takes every accelerator, and
            any other runs where its arrays are.

    Returns:
        [m], or [m, len(k)] for several k, within 1e-4 relative or 1e-6 absolute of float64 arithmetic. It is a JAX
        array, on their devices, if the queries or the reference are.

    Raises:
        InputError: if the widths differ, a rank is beyond the reference's rows, or a value is not finite.

    Example:
        >>> lo.kth_neighbor_distance([[0.0, 0.0]], [[3.0, 4.0], [0.0, 1.0]], k=(1, 2)).tolist()
        [[1.0, 5.0]]
    """
    rows, leave_out = _to_search(reference, "reference"), queries is None
    points = rows if leave_out else like_columns(_to_search(queries, "queries"), queries, reference)
    if points.shape[1] != rows.shape[1]:
        raise InputError(f"queries are {points.shape[1]} wide, but the reference is {rows.shape[1]} wide")
    ranks = checked_ranks(k, len(rows), leave_out)
    if block_size is not None and not is_count(block_size):
        raise InputError(f"block_size must be a whole number from 1, not {block_size!r}")

    # A row is exactly 0 from itself, so the k-th of the others is the (k + 1)-th of all.
    wanted = tuple(rank + leave_out for rank in ranks)
    index = Index(rows, block_size and int(block_size), devices)
    distances, are_finite = index.checked_distances(points, wanted if np.ndim(k) else wanted[0])
    if not are_finite:  # these name the row, and check an argument that is not traced while the other is
        as_points(rows, "reference")
        as_points(points, "queries")
    if leave_out or is_jax(queries):
        return placed_like(distances, reference if leave_out else queries)
    return placed_like(distances, reference, by_rows=False)


def _to_search(values: Any, name: str) -> Array:
    """A float32 matrix is left for the search to check, which spares a pass over it, or a wait for its device."""
    is_plain = is_on_device(values) or (type(values) is np.ndarray and values.flags.c_contiguous)
    is_ready = is_plain and values.dtype == np.float32 and values.ndim == 2 and values.shape[1]
    return values if is_ready else as_points(values, name)


def henze_penrose(first: Any, second: Any) -> float:
    """The Henze-Penrose divergence of two point sets: 0 for one distribution, 1 for separable ones.

    It is 1 - R (m + n) / (2 m n), clipped at 0, where R counts the edges that join the two sets in the Euclidean
    minimum spanning tree of all points (Friedman and Rafsky). Memory grows as m + n, and time as its square.

    Args:
        first: [m, width].
        second: [n, width].

    Returns:
        A number from 0 to 1.

    Raises:
        InputError: if the widths differ, a set is empty, a value is not finite, or m + n is over 100,000.

    Example:
        >>> first, second = np.random.default_rng(0).normal(size=(2, 100, 3))
        >>> round(lo.henze_penrose(first, second + 20), 2)
        0.99
    """
    first, second = like_columns(as_rows(first, "first"), first, second), as_rows(second, "second")
    if first.shape[1] != second.shape[1]:
        raise InputError(f"the sets are {first.shape[1]} and {second.shape[1]} wide")
    if not len(first) or not len(second):
        raise InputError("each set needs at least one row")
    if (count := len(first) + len(second)) > _MOST_DIVERGENCE_ROWS:
        raise InputError(f"the sets have {count} rows, and the limit is {_MOST_DIVERGENCE_ROWS}; give a sample of each")
    return divergence(first, second)
