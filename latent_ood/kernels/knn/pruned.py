"""The search of a batch of groups on the host. Each group skips the rows that a lower bound rules out for it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from latent_ood.kernels.knn import codes, sketch
from latent_ood.kernels.knn.groups import Batch, Cells, spread
from latent_ood.kernels.knn.proof import Shortlist, measure, rounding
from latent_ood.kernels.knn.scan import Scan

_MOST_LEFT = 0.6  # of the rows; a group that keeps more is quicker to search whole
_MOST_LEFT_BY_CODES = 0.35  # beside which their own product takes a quarter of the time of a whole search


class Start(NamedTuple):
    """What the rows nearest to each group's centre show."""

    batch: Batch
    queries: np.ndarray
    closeness: np.ndarray  # [groups, n]
    seeds: np.ndarray  # [groups, count]: those rows
    shortlist: Shortlist
    reach: np.ndarray  # the squared distance beyond which no row matters to a query

    @classmethod
    def of(cls, scan: Scan, queries: np.ndarray, cells: Cells, count: int, batch: Batch) -> "Start":
        own, closeness, last = queries.take(batch.queries, 0), cells.closeness(batch), max(scan.ks)
        seeds = np.argpartition(closeness, -count)[:, -count:]
        shortlist = scan.shortlist_by_group(own, batch, seeds)
        reach = shortlist.estimates(last - 1) + rounding(shortlist, last, own.shape[1])
        return cls(batch, own, closeness, seeds, shortlist, reach)

    def but_seeds(self, marks: np.ndarray) -> list[np.ndarray]:
        """Each group's marked rows."""
        np.put_along_axis(marks, self.seeds, False, 1)
        return list(map(np.flatnonzero, marks))


Bound = Callable[[Start], list[np.ndarray]]  # each group's further rows


def by_sketches(
    basis: sketch.Basis, queries: np.ndarray, reference: np.ndarray, cells: Cells, start: Start
) -> list[np.ndarray]:
    own = queries.take(start.batch.queries, 0)
    marks = cells.reached(start.batch, start.closeness, sketch.leading(own), basis.radii(own, start.reach))
    probes, pairs = sketch.as_probes(own, start.reach), zip(start.batch.parts, start.but_seeds(marks), strict=True)
    return [sketch.within_reach(probes[part], reference, rows) for part, rows in pairs]


def by_codes(reference: codes.Codes, start: Start) -> list[np.ndarray]:
    return start.but_seeds(reference.reached(start.queries, start.reach, start.batch.parts))


def are_codes_worthwhile(start: Start, reference: np.ndarray, mean: np.ndarray) -> bool:
    """Whether they would rule out enough of a sample for this batch. It does not need JAX."""
    own, sample = start.queries - mean, spread(reference, 256) - mean
    squares = np.vecdot(own, own)[:, None] - 2 * own @ sample.T + np.vecdot(sample, sample)
    radii = np.sqrt(np.maximum(start.reach, 0)) + 2 * codes.encoded(start.queries, mean)[1][1]
    is_left = np.logical_or.reduceat(squares <= np.square(radii)[:, None], [part.start for part in start.batch.parts])
    return is_left.mean(1)[start.batch.owners].mean() < _MOST_LEFT_BY_CODES


def search(scan: Scan, bound: Bound, start: Start) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Distances, rows, and whether they are found, which they are not where the bound ruled out too little."""
    others, owners = bound(start), start.batch.owners
    is_pruned = np.array([len(rows) <= _MOST_LEFT * len(scan.reference) for rows in others])
    others = [rows if pruned else rows[:0] for rows, pruned in zip(others, is_pruned, strict=True)]
    shortlist = scan.extended(start.shortlist, start.queries, start.batch, others)
    distances, nearest, proven = measure(start.queries, scan.reference, shortlist, scan.ks)
    for group in set(owners[~proven & is_pruned[owners]].tolist()):
        at, rows = ~proven & (owners == group), np.concatenate([start.seeds[group], others[group]])
        distances[at], nearest[at] = scan.searched_again(start.queries[at], shortlist.of(at), rows)
    return distances, nearest, is_pruned[owners]
