"""Finding the rows that are copies of one item, such as a video's frames, when nobody has said so.

A few rows drawn at random are seldom copies of each other, so they show how far apart independent rows lie. Rows that
lie much nearer than that are linked, and each connected set of them is an item.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from latent_ood.embedding import Embedding
from latent_ood.kernels.arrays import Array, full_precision
from latent_ood.kernels.knn import Index
from latent_ood.kernels.rows import map_rows, row_identities, squared_norms, unit_rows

# If a smaller share of the rows have copies, they raise the false-alarm rate by no more than about that share.
_HARMLESS_SHARE = 0.1

_WIDTH = 64  # of the random projection in which rows are compared
_DRAWN, _DRAWS = 100, 4  # rows in a draw; with fewer than about 70 items, most of them would be copies
_FEWEST_IDS = 20  # fewer name something that new data will share, such as a camera
_LINKS = 8  # from each row, in one round


class Copies(NamedTuple):
    """For the rows of some records in turn, the number of a first row."""

    distinct: np.ndarray  # that is identical to each
    items: np.ndarray  # of the same item


def find_copies(records: list[Embedding], by_direction: bool) -> Copies | None:
    """None if few of the last record's rows have a copy. Rows are copies if they are near, or if they share an id."""
    last = records[-1]
    if not (shared := [name for name in records[0].matrices() if name in last.matrices()]):
        return None
    matrices = [record.need(shared[0]) for record in records]
    identities = np.concatenate(row_identities(*matrices))
    # No method remembers the reference's logits, so only identical ones matter there.
    near = _near_sets(matrices, by_direction) if shared[0] == "features" else _near_sets(matrices[-1:], False)
    ids = [names for names in (last.ids, last.shared_ids) if names is not None and _has_repeats(names)]
    if near is None and not ids and not _has_repeats(identities):
        return None
    items = distinct = _first_alike(identities)
    if near is not None:
        items = _joined(items, near)
        if records[0].labels is not None:
            items = np.where(_is_most_of_a_class(items, records[0].labels), distinct, items)
    for names in ids:
        is_missing = names == "" if names.dtype.kind == "U" else names != names
        numbers = np.where(is_missing, np.arange(len(names)), _first_alike(names))
        if len(np.unique((linked := _joined(items, numbers))[-len(last) :])) >= _FEWEST_IDS:
            items = linked
    is_copied = np.bincount(items)[items[-len(last) :]] > 1
    return Copies(distinct, items) if is_copied.mean() >= _HARMLESS_SHARE else None


def _has_repeats(names: np.ndarray) -> bool:
    ordered = np.sort(names)
    return bool((ordered[1:] == ordered[:-1]).any())


def _first_alike(names: np.ndarray) -> np.ndarray:
    _, first, index = np.unique(names, return_index=True, return_inverse=True)
    return first[index]


def _joined(items: np.ndarray, names: np.ndarray) -> np.ndarray:
    """`items`, with rows of one name joined too. The `names` are those of the last rows."""
    rows, start = np.arange(len(items)), len(items) - len(names)
    return _connected(len(items), np.r_[rows, rows[start:]], np.r_[items, start + _first_alike(names)])


def _is_most_of_a_class(items: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Marks the sets that are a collapsed class, and no item. The `labels` are those of the first rows."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    pairs, counts = np.unique(items[: len(labels)] * len(sizes) + classes, return_counts=True)
    return np.isin(items, pairs[4 * counts > 3 * sizes[pairs % len(sizes)]] // len(sizes))


def _near_sets(matrices: list[Array], by_direction: bool) -> np.ndarray | None:
    """Each row's connected set, or None if a draw shows that few rows of the last matrix have a near copy."""
    points, rng = _comparable(matrices, by_direction), np.random.default_rng(0)
    if len(points) < _DRAWN or (radii := _chance_radii(points, rng)) is None:
        return None
    drawn = points[len(points) - 1 - rng.choice(len(matrices[-1]), min(_DRAWN, len(matrices[-1])), replace=False)]
    if (Index(points).search(drawn, [2])[0][:, 0] < radii(drawn)).mean() < _HARMLESS_SHARE / 2:
        return None
    sets = np.arange(len(points))
    while True:  # again among one row of each set, in case a row's nearest few were all copies of one frame
        leaders, index = np.unique(sets, return_inverse=True)
        distances, nearest = Index(own := points[leaders]).search(own, range(1, min(_LINKS, len(own)) + 1))
        rows, places = np.nonzero(distances < np.minimum((reach := radii(own))[:, None], reach[nearest]))
        if len(np.unique(merged := _connected(len(own), rows, nearest[rows, places]))) == len(leaders):
            return sets
        sets = leaders[merged][index]


def _comparable(matrices: list[Array], by_direction: bool) -> np.ndarray:
    """Rows as a detector tells them apart: by direction, or else with each column in units of its own spread."""
    sample = np.asarray(matrices[0][:: 1 + len(matrices[0]) // 256])
    projection, center = _projection(sample.shape[1]), sample[0]
    if not by_direction:
        spread = sample.std(0, float)
        projection = (projection / np.where(spread > 0, spread, np.inf)[:, None]).astype(sample.dtype)

    def of_block(block: Array) -> Array:
        return unit_rows(block @ projection) if by_direction else (block - center) @ projection

    with full_precision(*matrices):
        points = np.concatenate([np.asarray(map_rows(of_block, rows, least=1024), np.float32) for rows in matrices])
    return np.nan_to_num(points, copy=False).clip(-1e6, 1e6, out=points)  # a wild row is far enough there


@cache
def _projection(width: int) -> np.ndarray:
    if width <= _WIDTH:
        return np.eye(width, dtype=np.float32)
    return np.random.default_rng(0).standard_normal((width, _WIDTH), np.float32) / np.float32(width)


def _chance_radii(points: np.ndarray, rng: np.random.Generator) -> Callable[[np.ndarray], np.ndarray] | None:
    """A function for the radius around a row within which it would seldom have a neighbour by chance.

    In a draw, the ratio of the second nearest distance to the nearest gives the data's dimension m (Facco et al. 2017).
    If the nearest is typically at s, then among n rows about one in a hundred has a neighbour within s (1 / n)^(1 / m).
    The radius is that, or s / 2 if less. Where rows lie closer, a row's second nearest in a draw takes the place of s.
    """
    nearest, draws = [], []
    for _ in range(_DRAWS):
        drawn = points[rng.choice(len(points), _DRAWN, replace=False)].astype(float)
        squares = squared_norms(drawn)
        gaps = np.sqrt(np.maximum(squares + squares[:, None] - 2 * drawn @ drawn.T, 0)) + np.diag([np.inf] * _DRAWN)
        # Of the copies that the draw holds after all, one is kept.
        kept = ~np.tril(gaps <= np.quantile(gaps.min(1), 0.75) / 4).any(1)
        if kept.sum() < 3:
            return None
        nearest.append(np.sort(gaps[kept][:, kept])[:, :2])
        draws.append(drawn[kept].astype(np.float32))
    first, second = np.concatenate(nearest).T
    factor, cleanest = min(0.5, len(points) ** -np.median(np.log2(second / first))), Index(min(draws, key=len))
    return lambda rows: factor * np.minimum(cleanest.search(rows, [2])[0][:, 0], np.median(first))


def _connected(count: int, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """For each of `count` nodes, the first node that the edges lead to from it."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(starts), bool), (starts, ends)), (count, count))
    parts = csgraph.connected_components(graph, directed=False)[1]
    return np.unique(parts, return_index=True)[1][parts]
