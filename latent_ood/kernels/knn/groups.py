"""Groups of like queries, and the part of the reference that each can reach.

Points here are a few leading coordinates, and then a 1. A centre c ends in -|c|² / 2, so that its product with a
point, their closeness, is largest for the nearest centre.
"""

from collections import defaultdict
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

import numpy as np

from latent_ood.kernels.rows import blocks, map_rows, squared_norms
from latent_ood.parallel import usable_cores

SIZE = 96  # queries in a group, on average
_ROUNDS = 3  # of k-means
_SAMPLE = 32  # queries to a centre, in those rounds
_FEWEST = 32  # groups, if each has some queries; fewer would each span several clusters


class Batch(NamedTuple):
    """Groups that are searched together. A NumPy call for each small step of each would keep the threads waiting."""

    queries: np.ndarray  # their numbers, a group after another
    owners: np.ndarray  # each one's group
    parts: list[slice]  # each group's queries
    cells: np.ndarray  # each group's centre

    @classmethod
    def of(cls, groups: list[tuple[int, np.ndarray]]) -> "Batch":
        cells, members = zip(*groups, strict=True)
        sizes = list(map(len, members))
        parts = list(starmap(slice, pairwise(accumulate(sizes, initial=0))))
        return cls(np.concatenate(members), np.repeat(np.arange(len(sizes)), sizes), parts, np.array(cells))


def spread(rows: np.ndarray, count: int) -> np.ndarray:
    """A sample that any order of the rows leaves fair, by the golden ratio. `np.random` is slow to import."""
    return rows.take((np.arange(count) * (5**0.5 - 1) / 2 % 1 * len(rows)).astype(np.intp), 0)


def similar_groups(points: np.ndarray, batch_size: int) -> tuple[np.ndarray, list[Batch]]:
    """Centres, and batches of the groups around them. It is k-means; SciPy's is slow to import."""
    count = max(-(-len(points) // SIZE), min(_FEWEST, len(points) // 24))
    sample = spread(points, _SAMPLE * count)
    centers = _as_centers(sample[:count])
    for _ in range(_ROUNDS):
        order, starts = _by_center(centers, sample)
        centers = _as_centers(np.add.reduceat(sample.take(order, 0), starts))
    order, starts = _by_center(centers, points)
    members = enumerate(np.split(order, starts[1:]))
    groups = [(cell, own[part]) for cell, own in members for part in blocks(len(own), 4 * SIZE)]
    centers = _as_centers(np.add.reduceat(points.take(order, 0), starts))
    return centers, _packed(groups, max(1, min(batch_size, -(-len(points) // usable_cores()))))


def _packed(groups: list[tuple[int, np.ndarray]], size: int) -> list[Batch]:
    """Largest first, each into the first batch with room."""
    batches, room = defaultdict(list), np.full(len(groups), size)
    for group in sorted(groups, key=lambda group: -len(group[1])):
        place = (room >= min(size, len(group[1]))).argmax()
        batches[place].append(group)
        room[place] -= len(group[1])
    return list(map(Batch.of, batches.values()))


def _as_centers(sums: np.ndarray) -> np.ndarray:
    means = sums[:, :-1] / sums[:, -1:]
    return np.column_stack([means, squared_norms(means) / -2])


def _nearest(centers: np.ndarray, points: np.ndarray) -> np.ndarray:
    return map_rows(lambda block: (block @ centers.T).argmax(1), points)


def _by_center(centers: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An order of the points, and where in it those of each centre start."""
    nearest = _nearest(centers, points).astype(np.uint16)  # which sorts fastest
    sizes = np.bincount(nearest)
    return np.argsort(nearest, kind="stable"), (np.cumsum(sizes) - sizes)[sizes > 0]


class Cells:
    """The reference's points, each in the cell of its nearest centre."""

    def __init__(self, centers: np.ndarray, points: np.ndarray) -> None:
        self._centers, self._points, self._homes = centers, points, _nearest(centers, points)
        self._at_home = np.concatenate(
            [np.vecdot(points[part], centers.take(self._homes[part], 0)) for part in blocks(len(points), 2**14)]
        )

    def closeness(self, batch: Batch) -> np.ndarray:
        """[groups, n]: of each row to each group's centre."""
        return self._centers[batch.cells] @ self._points.T

    def reached(self, batch: Batch, closeness: np.ndarray, queries: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """[groups, n]: whether a row may be within its radius of any query of the group.

        A row is no nearer to a query than it is along the line between their centres. On that line, a point lies at
        the difference of its closeness to the two, over their gap. The radii must allow for the coordinates' errors.
        """
        centers, starts = self._centers[:, :-1], [part.start for part in batch.parts]
        gaps, lengths = np.sqrt(squared_norms(centers - centers[batch.cells, None])), np.sqrt(squared_norms(centers))
        own = self._centers @ queries.T
        own -= own[batch.cells[batch.owners], np.arange(len(queries))]
        farthest = np.maximum.reduceat(own + radii * gaps.T.take(batch.owners, 1), starts, 1).T
        longest = np.maximum.reduceat(np.sqrt(squared_norms(queries[:, :-1])) + radii, starts) + lengths[batch.cells]
        rounding = 4 * (queries.shape[1] + 8) * 2.0**-24 * np.square(longest[:, None] + lengths) + 1e-35
        return self._at_home - closeness <= (farthest + rounding).take(self._homes, 1)
