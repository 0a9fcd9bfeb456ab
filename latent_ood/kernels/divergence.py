"""How far apart two sets of points lie."""

import numpy as np


def divergence(first: np.ndarray, second: np.ndarray) -> float:
    """Henze and Penrose's, from the edges of the minimum spanning tree that join the two sets."""
    m, n = len(first), len(second)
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
