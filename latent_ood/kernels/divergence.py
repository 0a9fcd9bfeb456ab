"""How far apart two sets of points lie."""

from typing import Any

import numpy as np

from latent_ood.errors import InputError
from latent_ood.kernels.rows import as_rows


def henze_penrose(first: Any, second: Any) -> float:
    """The Henze-Penrose divergence of two point sets: 0 for one distribution, 1 for separable ones.

    It is 1 - R (m + n) / (2 m n), clipped at 0, where R counts the edges that join the two sets in the Euclidean
    minimum spanning tree of all points (Friedman and Rafsky). Time grows as (m + n)².
    """
    first, second = as_rows(first, "first"), as_rows(second, "second")
    if first.shape[1] != second.shape[1]:
        raise InputError(f"the sets are {first.shape[1]} and {second.shape[1]} wide")
    m, n = len(first), len(second)
    if not m or not n:
        raise InputError("each set needs at least one row")
    # Shuffled, or ties between repeated points would be settled in favour of their own set.
    order = np.random.RandomState(0).permutation(m + n)
    parents = _spanning_tree(np.concatenate([first, second], dtype=np.float64)[order])
    in_first = order < m
    return max(0.0, 1 - int((in_first != in_first[parents]).sum()) * (m + n) / (2 * m * n))


def _spanning_tree(points: np.ndarray) -> np.ndarray:
    """Each point's parent, by Prim's algorithm. SciPy's version sorts all pairs, and drops edges of length 0."""
    points = points - points.mean(0)
    norms = np.square(points).sum(1)
    # One product is far quicker than one a row, while its result fits in about 1 GB.
    products = points @ points.T if len(points) <= 12_000 else None
    parents, gaps, newest = np.zeros(len(points), int), np.full(len(points), np.inf), 0
    for _ in range(len(points) - 1):
        own_norm, norms[newest], gaps[newest] = norms[newest], np.inf, np.inf  # no edge leads back to it
        squares = own_norm + norms - 2 * (points @ points[newest] if products is None else products[newest])
        closer = squares < gaps
        gaps[closer], parents[closer] = squares[closer], newest
        newest = int(gaps.argmin())
    return parents
