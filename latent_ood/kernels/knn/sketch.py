"""Lower bounds on distances, from a few principal directions.

A point's sketch is its coordinates along them, and the length of what is left. The inner product of two sketches is at
least that of their points. A latent's spectrum falls steeply, so that rules most rows out for a group of like queries.
"""

from typing import NamedTuple

import numpy as np

from latent_ood.kernels.arrays import cholesky_inverse, with_diagonal
from latent_ood.kernels.knn.groups import spread
from latent_ood.kernels.rows import blocks, map_rows, squared_norms

_LEADING = 31  # directions, by which queries are grouped
_SAMPLE = 1024
_MOST_SURVIVING = 0.1  # of the rows, for one query; a group of them keeps several times as many


class Basis(NamedTuple):
    mean: np.ndarray
    directions: np.ndarray  # [width, depth]: orthonormal, but shorter where the reference has no more

    @property
    def slack(self) -> float:
        """The relative rounding of a projection's square."""
        width, depth = self.directions.shape
        return (2 * depth**0.5 + 4) * (width + 8) * 2.0**-24

    def radii(self, sketches: np.ndarray, reach: np.ndarray) -> np.ndarray:
        """How far from each one's coordinates lie those of a row that is within its squared distance `reach`."""
        return (1 + self.slack) * np.sqrt(np.maximum(reach, 0)) + 2 * self.slack * np.sqrt(2 * sketches[:, -2])

    def leading(self, rows: np.ndarray) -> np.ndarray:
        """The points that `groups` works on, roughly, without whole sketches."""
        directions = self.directions[:, :_LEADING]
        along = map_rows(lambda block: block @ directions, rows, least=512) - self.mean @ directions
        return np.column_stack([along, np.ones(len(rows))]).astype(np.float32)

    def sketch(self, rows: np.ndarray) -> np.ndarray:
        """[n, depth + 3]: the sketch, half the squared norm, and 1. Each errs to the side of a lower distance."""
        slack = self.slack

        def of_block(block: np.ndarray) -> np.ndarray:
            centered = (block - self.mean).astype(np.float32, copy=False)
            along, squares = centered @ self.directions, squared_norms(centered)
            left = np.sqrt(np.maximum((1 + slack) * squares - squared_norms(along), 0))
            return np.column_stack([along, left, (0.5 - slack) * squares, np.ones_like(left)])

        return map_rows(of_block, rows, least=512)


def fit_basis(reference: np.ndarray) -> Basis:
    """By subspace iteration on a sample."""
    sample = spread(reference, _SAMPLE)
    mean = sample.mean(0)
    sample = (sample - mean).astype(np.float32)
    sample /= np.abs(sample).max() or 1
    directions = sample[: reference.shape[1] // 8].T
    for _ in range(2):
        directions = _orthonormal((sample.T @ (sample @ directions)).astype(float)).astype(np.float32)
    return Basis(mean, directions)


def _orthonormal(columns: np.ndarray) -> np.ndarray:
    """By Cholesky, in a quarter of the time of QR. The ridge only shortens them, and the bounds hold for that too."""
    gram = columns.T @ columns
    return columns @ cholesky_inverse(with_diagonal(gram, 1e-12 * gram.trace() + 1e-300))


def is_worthwhile(basis: Basis, queries: np.ndarray, reference: np.ndarray, k: int) -> bool:
    """Whether the bounds rule out enough for a few of the queries, on a sample of the reference."""
    rows = spread(queries, 32), reference[:: len(reference) // _SAMPLE][-_SAMPLE:]
    (own, others), (centered, other_centered) = map(basis.sketch, rows), (x - basis.mean for x in rows)
    exact, bounds = centered @ other_centered.T - others[:, -2], own[:, :-2] @ others[:, :-2].T - others[:, -2]
    rank = 2 + k * len(others) // len(reference)
    surviving = (bounds >= np.partition(exact, -rank)[:, -rank, None]).mean(1)
    return np.sort(surviving)[len(own) // 2] < _MOST_SURVIVING + rank / len(others)


def leading(sketches: np.ndarray) -> np.ndarray:
    """The points that `groups` works on."""
    return np.column_stack([sketches[:, : min(_LEADING, sketches.shape[1] - 3)], sketches[:, -1]])


def as_probes(queries: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """A probe's product with the sketch of a row is negative only if that is beyond the squared distance `reach`."""
    probes = queries.copy()
    probes[:, -2], probes[:, -1] = -1, 0.5005 * reach + 1e-35 - queries[:, -2]
    return probes


def within_reach(probes: np.ndarray, reference: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Those of the `rows` that any probe may reach."""
    parts = blocks(len(rows), 2**18 // len(probes))
    return rows[np.concatenate([(probes @ reference.take(rows[part], 0).T).max(0) for part in parts]) >= 0]
