"""How far apart two sets of points lie."""

from functools import partial

import numpy as np

from latent_ood.kernels.rows import blocks, squared_norms
from latent_ood.parallel import in_parallel

_REMEMBERED = 16  # neighbours of each point, so that few rounds measure it again
_BLOCK_VALUES = 2**20


def divergence(first: np.ndarray, second: np.ndarray) -> float:
    """Henze and Penrose's, from the edges of the minimum spanning tree that join the two sets."""
    m, n = len(first), len(second)
    # Shuffled, or ties between repeated points would be settled in favour of their own set.
    order = np.random.RandomState(0).permutation(m + n)
    points = np.concatenate([first, second])[order].astype(float, copy=False)
    points -= points.mean(0)
    starts, ends = (order < m)[_spanning_tree(points).T]
    return max(0.0, 1 - int((starts != ends).sum()) * (m + n) / (2 * m * n))


def _spanning_tree(points: np.ndarray) -> np.ndarray:
    """Its edges, by Borůvka's algorithm: in each round, every part takes the shortest edge that leaves it.

    SciPy's version holds all pairs at once, and drops edges of length 0.
    """
    count, norms = len(points), squared_norms(points)
    parts, edges = np.arange(count), list[tuple[int, int]]()
    near = parts[:, None].repeat(min(_REMEMBERED, count - 1), 1)
    gaps = np.full(near.shape, -np.inf)  # squared

    def measure(rows: np.ndarray, part: slice) -> None:
        own = rows[part]
        squares = (-2 * points[own]) @ points.T
        squares += norms
        squares[parts[own, None] == parts] = np.inf
        near[own] = np.argpartition(squares, near.shape[1] - 1)[:, : near.shape[1]]
        gaps[own] = np.take_along_axis(squares, near[own], 1) + norms[own, None]

    while len(edges) < count - 1:
        leaving = np.where(parts[near] == parts[:, None], np.inf, gaps).min(1)
        np.minimum.at(shortest := np.full(count, np.inf), parts, leaving)
        # A point whose remembered neighbours have all joined its part can have no edge shorter than the last of them.
        stale = np.flatnonzero((leaving == np.inf) & (gaps.max(1) < shortest[parts]))
        in_parallel(partial(measure, stale), blocks(len(stale), max(64, _BLOCK_VALUES // count)))
        outward = np.where(parts[near] == parts[:, None], np.inf, gaps)
        order = np.argsort(outward.min(1), kind="stable")
        starts = order[np.unique(parts[order], return_index=True)[1]]
        parts = _joined(parts, starts, near[starts, outward[starts].argmin(1)], edges)
    return np.array(edges)


def _joined(parts: np.ndarray, starts: np.ndarray, ends: np.ndarray, edges: list[tuple[int, int]]) -> np.ndarray:
    """Each point's part once these are added to `edges`, less any that would close a loop."""
    parents = list(range(len(parts)))

    def root(part: int) -> int:
        while parents[part] != part:
            parents[part] = part = parents[parents[part]]
        return part

    for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
        if (own := root(parts[start])) != (other := root(parts[end])):
            parents[own] = other
            edges.append((start, end))
    return np.array(list(map(root, parts.tolist())))
