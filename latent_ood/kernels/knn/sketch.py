"""Lower bounds on distances, from a few principal directions.

A point's sketch is its coordinates along them, and the length of what is left. The inner product of two sketches is at
least that of their points. A latent's spectrum falls steeply, so that rules most rows out for a group of like queries.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from latent_ood.kernels.rows import blocks, map_rows, squared_norms

GROUP = 128  # queries
_SAMPLE = 1024
_MOST_SURVIVING = 0.1  # of the rows, for one query; a group of them keeps several times as many


class Basis(NamedTuple):
    mean: np.ndarray
    directions: np.ndarray  # [width, depth], orthonormal

    def sketch(self, rows: np.ndarray) -> np.ndarray:
        """[n, depth + 3]: the sketch, half the squared norm, and 1. Each errs to the side of a lower distance."""
        width, depth = self.directions.shape
        slack = (2 * depth**0.5 + 4) * (width + 8) * 2.0**-24  # the relative rounding of a projection's square

        def of_block(block: np.ndarray) -> np.ndarray:
            centered = (block - self.mean).astype(np.float32, copy=False)
            along, squares = centered @ self.directions, squared_norms(centered)
            left = np.sqrt(np.maximum((1 + slack) * squares - squared_norms(along), 0))
            return np.column_stack([along, left, (0.5 - slack) * squares, np.ones_like(left)])

        return map_rows(of_block, rows, least=512)


def _sample(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[np.sort(np.random.default_rng(0).choice(len(rows), min(len(rows), count), replace=False))]


def fit_basis(reference: np.ndarray) -> Basis:
    """By subspace iteration on a sample."""
    sample = _sample(reference, _SAMPLE)
    mean = sample.mean(0)
    sample = (sample - mean).astype(np.float32)
    sample /= np.abs(sample).max() or 1
    directions = _sample(sample, reference.shape[1] // 8).T
    for dtype in (np.float32, np.float64):
        directions = np.linalg.qr((sample.T @ (sample @ directions)).astype(dtype))[0].astype(np.float32)
    return Basis(mean, directions)


def is_worthwhile(basis: Basis, queries: np.ndarray, reference: np.ndarray, k: int) -> bool:
    """Whether the bounds rule out enough for a few of the queries, on a sample of the reference."""
    rows = _sample(queries, 32), reference[:: len(reference) // _SAMPLE][-_SAMPLE:]
    (own, others), (centered, other_centered) = map(basis.sketch, rows), (x - basis.mean for x in rows)
    exact, bounds = centered @ other_centered.T - others[:, -2], own[:, :-2] @ others[:, :-2].T - others[:, -2]
    rank = 2 + k * len(others) // len(reference)
    surviving = (bounds >= np.partition(exact, -rank)[:, -rank, None]).mean(1)
    return np.median(surviving) < _MOST_SURVIVING + rank / len(others)


def similar_groups(sketches: np.ndarray) -> list[np.ndarray]:
    """Row numbers, in groups of about `GROUP`, by three rounds of k-means. Importing SciPy's would take longer."""
    points = sketches[:, : min(32, sketches.shape[1] - 3)].copy()
    centers = points[np.random.default_rng(0).choice(len(points), -(-len(points) // GROUP), replace=False)]
    for _ in range(3):
        nearest = map_rows(partial(_nearest_center, centers), points)
        order, sizes = np.argsort(nearest, kind="stable"), np.bincount(nearest)
        sizes = sizes[sizes > 0]
        starts = np.cumsum(sizes) - sizes
        centers = np.add.reduceat(points[order], starts) / sizes[:, None].astype(np.float32)
    return [group[part] for group in np.split(order, starts[1:]) for part in blocks(len(group), 4 * GROUP)]


def _nearest_center(centers: np.ndarray, points: np.ndarray) -> np.ndarray:
    return (points @ centers.T - squared_norms(centers) / 2).argmax(1).astype(np.uint16)  # which sorts fastest


def nearest_to_group(queries: np.ndarray, reference: np.ndarray, count: int) -> np.ndarray:
    """The rows whose sketches lie nearest to the mean of the queries'."""
    center = queries.mean(0)
    center[-2:] = -1, 0
    scores = reference @ center
    return np.flatnonzero(scores >= np.partition(scores, -count)[-count])


def within_reach(queries: np.ndarray, reference: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """Marks each row that may be within its squared distance `reach` of any query."""
    probes = queries.copy()
    probes[:, -2], probes[:, -1] = -1, 0.5005 * reach + 1e-35 - queries[:, -2]
    parts = blocks(len(reference), 2**17 // len(probes))
    return np.concatenate([(probes @ reference[part].T).max(0) for part in parts]) >= 0
