"""Which rows lie nearer to each other than chance explains.

A few rows drawn at random are seldom copies of each other, so they show how far apart independent rows lie.
"""

from collections.abc import Callable
from functools import cache, cached_property, partial

import numpy as np

from latent_ood.devices import is_jax, placed_like
from latent_ood.kernels.arrays import Array, namespace
from latent_ood.kernels.compiling import compiled, taken
from latent_ood.kernels.knn import Index
from latent_ood.kernels.rows import blocks, magnitudes, map_rows, sampled_rows, squared_norms, unit_rows
from latent_ood.parallel import in_parallel

_WIDTH = 64  # of the random projection in which rows are compared
_DRAWN, _DRAWS = 100, 4  # rows in a draw; with fewer than about 70 items, most of them would be copies
_FAR_NEARER = 0.25
_LINKS = 8  # from each row, in one round
_FARTHEST = 1e6  # a wild row is far enough there, and overflows nothing
_BLOCK_ROWS = 2048


class Points:
    """The rows of some matrices in turn, as a detector tells them apart: by direction, or else column by column.

    The host makes them on demand, so that data with no copies is never held whole. A device makes and keeps them all.
    """

    def __init__(self, matrices: list[Array], by_direction: bool) -> None:
        directions = _directions(matrices[0].shape[1])
        frame = (None, directions) if by_direction else _by_columns(matrices[0], directions)
        self._of: Callable[[Array], Array] = lambda rows: _projected(rows, *frame)
        if on_devices := list(filter(is_jax, matrices)):
            together = (placed_like(rows, on_devices[0]) if is_jax(rows) else rows for rows in matrices)
            matrices, self._of = [_joined(*map(self._of, together))], lambda points: points
        self._matrices, self._ends = matrices, np.cumsum([len(rows) for rows in matrices])
        self._width = directions.shape[1]

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, numbers: np.ndarray) -> np.ndarray:
        owners, flat = np.searchsorted(self._ends, numbers.ravel(), "right"), numbers.ravel()
        found = np.empty((len(flat), self._width), np.float32)
        for owner, (rows, end) in enumerate(zip(self._matrices, self._ends, strict=True)):
            found[owners == owner] = self._of(taken(rows, flat[owners == owner] - end))
        return found.reshape(*numbers.shape, -1)

    def by_block(self, function: Callable[[Array], Array]) -> list[Array]:
        if is_jax(self._matrices[0]):
            return [function(self._matrices[0])]
        parts = [rows[part] for rows in self._matrices for part in blocks(len(rows), _BLOCK_ROWS)]
        return in_parallel(lambda block: function(self._of(block)), parts)

    @cached_property
    def whole(self) -> np.ndarray:
        return np.concatenate(self.by_block(np.asarray))


@compiled
def _by_columns(rows: Array, directions: Array) -> tuple[Array, Array]:
    """An origin, and directions in which each column counts by its own spread."""
    xp, sample = namespace(rows), rows[:: 1 + len(rows) // 256]
    units = magnitudes(sample.T)[:, 0]  # in which squares neither overflow nor vanish
    spread = units * (sample / units - sample[0] / units).std(0)
    return sample[0], (directions / xp.where(spread > 0, spread, xp.inf)[:, None]).astype(sample.dtype)


@compiled
def _projected(rows: Array, center: Array | None, directions: Array) -> Array:
    with np.errstate(all="ignore"):
        points = unit_rows(rows @ directions) if center is None else (rows - center) @ directions
    if is_jax(points) or not squared_norms(points).max(initial=0) < _FARTHEST**2:
        xp = namespace(points)
        points = xp.fmax(xp.fmin(points, _FARTHEST), -_FARTHEST)
    return points.astype(np.float32, copy=False)


@compiled
def _joined(*parts: Array) -> Array:
    return namespace(*parts).concat(parts)


def near_sets(points: Points, count: int, least_share: float) -> np.ndarray | None:
    """Each row's connected set, or None if under that share of a draw of the last `count` rows has a near copy."""
    rng = np.random.default_rng(0)
    if len(points) < _DRAWN or (radii := _chance_radii(points, rng)) is None:
        return None
    for size, least in ((_DRAWN, least_share / 2), (5 * _DRAWN, least_share)):
        drawn = points[len(points) - 1 - rng.choice(count, min(size, count), replace=False)]
        # With room for the product's rounding.
        floors = (squared_norms(drawn) * (1 - 1e-5) - radii(drawn).astype(np.float32) ** 2) / 2
        within = np.sum([np.asarray(x) for x in points.by_block(partial(_counts_above, drawn, floors))], 0)
        if (within > 1).mean() < least:  # each is near itself
            return None
    sets = np.arange(len(points))
    while True:  # again among one row of each set, in case a row's nearest few were all copies of one frame
        leaders, index = np.unique(sets, return_inverse=True)
        distances, nearest = Index(own := points.whole[leaders]).search(own, range(1, min(_LINKS, len(own)) + 1))
        rows, places = np.nonzero(distances < np.minimum((reach := radii(own))[:, None], reach[nearest]))
        if len(np.unique(merged := connected(len(own), rows, nearest[rows, places]))) == len(leaders):
            return sets
        sets = leaders[merged][index]


@compiled
def _counts_above(drawn: Array, floors: Array, block: Array) -> Array:
    scores = block @ drawn.T
    scores -= squared_norms(block)[:, None] / 2
    return namespace(block).ones(len(block), np.float32) @ (scores > floors).astype(np.float32)


def runs(points: Points, fewest: int) -> np.ndarray | None:
    """Numbers the stretches of like rows, if most rows lie far nearer to the next than to one drawn at random.

    There must be at least `fewest`, well apart from each other. A tight class in order breaks into ones that overlap.
    """
    if len(points) < 2:
        return None
    rows, others = np.random.default_rng(0).integers(len(points) - 1, size=(2, _DRAWN))
    drawn = points[np.stack([rows, rows + 1, others])]
    to_next, to_any = np.sort(squared_norms(drawn[1:] - drawn[0]))
    if not to_next[_DRAWN * 3 // 5] < (limit := to_any[_DRAWN // 2] * _FAR_NEARER**2):
        return None
    numbers = np.r_[0, np.cumsum(squared_norms(np.diff(points.whole, axis=0)) >= limit)]
    _, starts, sizes = np.unique(numbers, return_index=True, return_counts=True)
    if len(starts := starts[sizes > 1]) < fewest:
        return None
    firsts = points.whole[starts[sampled_rows(len(starts), _DRAWN)]].astype(float)
    apart = np.median(np.sort(_squared_gaps(firsts, firsts))[:, 1])
    return numbers if to_next[_DRAWN // 2] < apart * _FAR_NEARER else None  # which is half the distance


@cache
def _directions(width: int) -> np.ndarray:
    if width <= _WIDTH:
        return np.eye(width, dtype=np.float32)
    return np.random.default_rng(0).standard_normal((width, _WIDTH), np.float32) / np.float32(width)


def _chance_radii(points: Points, rng: np.random.Generator) -> Callable[[np.ndarray], np.ndarray] | None:
    """A function for the radius around a row within which it would seldom have a neighbour by chance.

    In a draw, the ratio of the second nearest distance to the nearest gives the data's dimension m (Facco et al. 2017).
    If the nearest is typically at s, then among n rows about one in a hundred has a neighbour within s (1 / n)^(1 / m).
    The radius is that, or s / 2 if less. Where rows lie closer, a row's second nearest in a draw takes the place of s.
    """
    draws = points[np.stack([rng.choice(len(points), _DRAWN, replace=False) for _ in range(_DRAWS)])].astype(float)
    gaps = _squared_gaps(draws, draws) + np.diag([np.inf] * _DRAWN)
    # Of the copies that a draw holds after all, one is kept.
    limits = np.sort(gaps.min(2))[:, _DRAWN * 3 // 4, None, None] * _FAR_NEARER**2
    kept = ~np.tril(gaps <= limits).any(2)
    if kept.sum(1).min() < 3:
        return None
    first, second = np.sqrt(np.sort(np.where(kept[:, None], gaps, np.inf)[kept])[:, :2].T)
    spacing, inverse_dimension = np.sort([first, np.log2(second / first)])[:, len(first) // 2]
    factor, cleanest = min(0.5, len(points) ** -inverse_dimension), draws[at := kept.sum(1).argmin()][kept[at]]

    def radii(rows: np.ndarray) -> np.ndarray:
        return factor * np.minimum(np.sqrt(np.sort(_squared_gaps(rows.astype(float), cleanest))[:, 1]), spacing)

    return partial(map_rows, radii)


def _squared_gaps(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.maximum(squared_norms(rows)[..., None] + squared_norms(others)[..., None, :] - 2 * rows @ others.mT, 0)


def connected(count: int, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """For each of `count` nodes, the first node that the edges lead to from it."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(starts), bool), (starts, ends)), (count, count))
    parts = csgraph.connected_components(graph, directed=False)[1]
    return np.unique(parts, return_index=True)[1][parts]
