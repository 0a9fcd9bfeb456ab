"""Lower bounds on distances, from a few principal directions.

A point's sketch is its coordinates along them, and the length of what is left. The inner product of two sketches is at
least that of their points. A latent's spectrum falls steeply, so that rules most rows out for a group of like queries.
"""

from typing import NamedTuple

import numpy as np

from latent_ood.kernels.rows import blocks, map_rows, squared_norms

GROUP = 128  # queries
_SAMPLE = 1024
_LEAST_VARIANCE = 0.5  # the share that the directions must hold, for the bounds to be worth their cost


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


def fit_basis(reference: np.ndarray) -> Basis | None:
    """By subspace iteration on a sample. None where the spectrum is too flat."""
    rng, depth = np.random.default_rng(0), reference.shape[1] // 8
    sample = reference[np.sort(rng.choice(len(reference), min(len(reference), max(_SAMPLE, 8 * depth)), replace=False))]
    mean = sample.mean(0)
    sample = (sample - mean).astype(np.float32)
    sample /= np.abs(sample).max() or 1
    directions = sample[rng.choice(len(sample), depth, replace=False)].T
    for _ in range(2):
        directions = np.linalg.qr((sample.T @ (sample @ directions)).astype(np.float64))[0].astype(np.float32)
    kept = np.square(sample @ directions).sum() > _LEAST_VARIANCE * np.square(sample).sum()
    return Basis(mean, directions) if kept else None


def similar_groups(sketches: np.ndarray) -> list[np.ndarray]:
    """Row numbers, in groups of about `GROUP`, by a few rounds of k-means."""
    points = sketches[:, : min(32, sketches.shape[1] - 3)].copy()
    centers = points[np.random.default_rng(0).choice(len(points), -(-len(points) // GROUP), replace=False)]
    for _ in range(3):
        offsets = squared_norms(centers) / 2
        nearest = map_rows(lambda block, c=centers, o=offsets: (block @ c.T - o).argmax(1).astype(np.uint16), points)
        order, sizes = np.argsort(nearest, kind="stable"), np.bincount(nearest)
        sizes = sizes[sizes > 0]
        starts = np.cumsum(sizes) - sizes
        centers = np.add.reduceat(points[order], starts) / sizes[:, None].astype(np.float32)
    return [group[part] for group in np.split(order, starts[1:]) for part in blocks(len(group), 4 * GROUP)]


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
