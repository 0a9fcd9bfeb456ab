"""Finding the rows that are copies of one item, such as a video's frames, when nobody has said so.

A few rows drawn at random are seldom copies of each other, so they show how far apart independent rows lie. Rows that
lie much nearer than that are linked. So are a stretch of like rows in the order given, and rows that share an id. Each
connected set is an item.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from latent_ood.embedding import Embedding
from latent_ood.kernels.arrays import Array, full_precision
from latent_ood.kernels.knn import Index
from latent_ood.kernels.rows import map_rows, row_identities, squared_norms, unit_rows

# If a smaller share of the rows have copies, they raise the false-alarm rate by no more than about that share.
_HARMLESS_SHARE = 0.1
# Fewer sets are something that new data will share, such as cameras or classes.
FEWEST_ITEMS = 20

_WIDTH = 64  # of the random projection in which rows are compared
_DRAWN, _DRAWS = 100, 4  # rows in a draw; with fewer than about 70 items, most of them would be copies
_FAR_NEARER = 0.25
_LINKS = 8  # from each row, in one round


class Copies(NamedTuple):
    """For the rows of some records in turn, the number of a first row."""

    distinct: np.ndarray  # that is identical to each
    items: np.ndarray  # of the same item


def find_copies(records: list[Embedding], by_direction: bool) -> Copies | None:
    """None if few of the last record's rows have a copy. If all records have groups, those replace any guess."""
    if not (shared := [name for name in records[0].matrices() if name in records[-1].matrices()]):
        return None
    matrices, count = [record.need(shared[0]) for record in records], len(records[-1])
    identities = np.concatenate(row_identities(*matrices))
    if are_grouped := all(record.groups is not None for record in records):
        links = [np.concatenate([record.groups.astype(str) for record in records])]
    else:
        # No method remembers the reference's logits, so only identical ones matter there.
        compared = matrices if shared[0] == "features" else matrices[-1:]
        points = _comparable(compared, by_direction and shared[0] == "features")
        links = [x for x in (_near_sets(points, count), _runs(points), *_repeating_ids(records)) if x is not None]
    if not links and not _has_repeats(identities):
        return None
    items = distinct = _first_alike(identities)
    for names in links:
        if len(np.unique(linked := _joined(items, names))) >= FEWEST_ITEMS or are_grouped:
            items = linked
    if links and not are_grouped and _are_classes(items[: len(records[0])], records[0]):
        items = distinct
    return Copies(distinct, items) if (np.bincount(items)[items[-count:]] > 1).mean() >= _HARMLESS_SHARE else None


def _repeating_ids(records: list[Embedding]) -> Iterator[np.ndarray]:
    """For the last records' rows. An id that never repeats may only number its own file's rows."""
    for field in ("ids", "shared_ids"):
        columns = takewhile(lambda x: x is not None and _has_repeats(x), (getattr(x, field) for x in records[::-1]))
        if own := [names.astype(str) for names in columns][::-1]:
            names = np.concatenate(own)
            yield np.where(np.isin(names, ("", "nan")), np.arange(len(names)), _first_alike(names))


def _runs(points: np.ndarray) -> np.ndarray | None:
    """Numbers the stretches of like rows, if most rows lie far nearer to the next than to one drawn at random."""
    rng = np.random.default_rng(0)
    rows, others = rng.integers(max(1, len(points) - 1), size=(2, _DRAWN))
    limit = np.median(squared_norms(points[rows] - points[others])) * _FAR_NEARER**2
    if len(points) < 2 or not np.quantile(squared_norms(points[rows] - points[rows + 1]), 0.6) < limit:
        return None
    return np.r_[0, np.cumsum(squared_norms(np.diff(points, axis=0)) >= limit)]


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


def _are_classes(items: np.ndarray, record: Embedding) -> bool:
    """Whether nine in ten linked rows are in a set that holds most of a class. Classes collapse, and do recur.

    Without labels, a classifier's predictions serve if it predicts most of its classes.
    """
    labels = record.labels
    if labels is None and record.has_logits:
        labels = np.asarray((logits := record.need("logits")).argmax(1))
        labels = labels if 2 * len(np.unique(labels)) > logits.shape[1] else None
    if labels is None or not (is_linked := np.bincount(items)[items] > 1).any():
        return False
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    pairs, counts = np.unique(items * len(sizes) + classes, return_counts=True)
    return bool(np.isin(items[is_linked], pairs[2 * counts > sizes[pairs % len(sizes)]] // len(sizes)).mean() >= 0.9)


def _near_sets(points: np.ndarray, count: int) -> np.ndarray | None:
    """Each row's connected set, or None if a draw shows that few of the last `count` rows have a near copy."""
    rng = np.random.default_rng(0)
    if len(points) < _DRAWN or (radii := _chance_radii(points, rng)) is None:
        return None
    drawn = points[len(points) - 1 - rng.choice(count, min(_DRAWN, count), replace=False)]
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
        kept = ~np.tril(gaps <= np.quantile(gaps.min(1), 0.75) * _FAR_NEARER).any(1)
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
