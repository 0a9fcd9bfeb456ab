"""Winograd's algorithm (Lavin and Gray, 2016), as matrices.

Along one axis, four outputs of a three-tap filter are `write @ ((taps @ kernel) * (read @ inputs))`: six products, not
twelve. Along both, a 4x4 tile takes 36 in place of 144.
"""

from typing import NamedTuple

import numpy as np

TILE = 4
# Near 1 and in reciprocal pairs, these round several times less than the usual 0, ±1 and ±2.
_POINTS = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])


class Filter(NamedTuple):
    """How a tile is computed along one axis."""

    read: np.ndarray  # [products, inputs]
    taps: np.ndarray  # [products, size of the kernel]
    write: np.ndarray  # [outputs, products]


def minimal_filter(size: int) -> Filter:
    """Toom and Cook's product of polynomials, from their values at `_POINTS` and at infinity, transposed."""
    products = TILE + size - 1

    def values(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[: products - 1], terms, increasing=True), np.eye(terms)[-1]])

    return Filter(np.linalg.inv(values(products)).T, values(size), values(TILE).T)
