"""From a shortlist by rounded products to exact distances, with proof that no other row could change them."""

from typing import Any, NamedTuple

import numpy as np

from latent_ood.kernels.arrays import Array, namespace
from latent_ood.kernels.rows import blocks, squared_norms

TOLERANCE = 4e-5  # relative, on a distance


class Shortlist(NamedTuple):
    """Each query's nearest rows by the product, nearest first. Points are relative to some origin."""

    scores: Array  # [m, count]: q·r - |r|² / 2
    rows: Array  # [m, count]
    query_squares: Array  # [m]: |q|²

    def of(self, queries: np.ndarray) -> "Shortlist":
        return Shortlist(*(part[queries] for part in self))

    def estimates(self, place: Any = slice(None)) -> Array:
        """Of squared distances."""
        return (self.query_squares - 2 * self.scores[:, place].T).T


def shortlist_length(ks: tuple[int, ...], width: int) -> int:
    """Neighbours lie closer together at larger ranks, and a wider product rounds more."""
    return max(ks) + 2 + (max(ks) + 8) // 16 + width // 512


def rounding(shortlist: Shortlist, k: Any, width: float) -> Array:
    """Bounds the error of the estimate of any row that is no farther than the k-th: [m], or [m, len(k)] for several.

    At distance t that is (width + 8) u (|q| + |r|)², with u = 2^-24 and |r| <= |q| + t.
    """
    xp, unit, squares = namespace(shortlist.scores), (width + 8) * 2.0**-24, shortlist.query_squares
    farthest = xp.sqrt(xp.maximum(shortlist.estimates(k - 1).T + 8 * unit * squares, 0) / (1 - 2 * unit))
    return unit * xp.square(2 * xp.sqrt(squares) + farthest).T


def measure(
    queries: np.ndarray, reference: np.ndarray, shortlist: Shortlist, ks: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """On the host: distances and rows [m, len(ks)], and whether each query's are proven."""
    own, last = np.array(ks) - 1, shortlist.rows.shape[1] - 1
    errors, nearest = rounding(shortlist, own + 1, queries.shape[1]), shortlist.rows[:, own]
    squares, proven = _squares(queries, reference, nearest), np.ones(len(queries), bool)
    # Mostly, the rows on either side of a rank are too far from it for the rounding to have misplaced them.
    none_farther = (own == 0) | (shortlist.estimates(own - 1) + errors <= squares)
    none_nearer = shortlist.estimates(np.minimum(own + 1, last)) - errors >= squares
    if len(at := np.flatnonzero(~(none_farther & none_nearer).all(1))):
        rows, estimates = shortlist.rows[at], shortlist.of(at).estimates()
        # A row that is not in doubt is on the right side of each rank already, so its estimate may stand.
        listed, places = estimates.astype(squares.dtype), _doubtful(estimates, own, errors[at])
        listed[:, own] = squares[at]
        listed.put(places, _squares(queries, reference, rows.take(places)[:, None], at[places // (last + 1)]))
        order = np.argsort(listed, 1)[:, own]
        squares[at], nearest[at] = (
            np.maximum(np.take_along_axis(listed, order, 1), 0),
            np.take_along_axis(rows, order, 1),
        )
        # A row beyond the shortlist has an estimate no lower than the last one's.
        is_clear = estimates[:, -1:] - errors[at] >= squares[at] * (1 - 2 * TOLERANCE)
        proven[at] = (is_clear | (squares[at] == 0)).all(1)
    return np.sqrt(squares), nearest, proven


def _doubtful(estimates: np.ndarray, own: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Flat places, other than the ranks' `own`, whose rows may belong there."""
    marks = np.zeros(estimates.shape, bool)
    for place, error in zip(own, errors.T, strict=True):
        marks |= np.abs(estimates - estimates[:, place, None]) <= 2 * error[:, None]
    marks[:, own] = False
    return np.flatnonzero(marks)


def _squares(queries: np.ndarray, reference: np.ndarray, rows: np.ndarray, at: np.ndarray | None = None) -> np.ndarray:
    """By differences, from each query, or those `at` some numbers, to its `rows`."""
    squares = np.empty(rows.shape, np.result_type(queries, reference))
    for part in blocks(len(rows), max(1, 2**19 // (queries.shape[1] * rows.shape[1]))):
        differences = reference.take(rows[part], 0).astype(squares.dtype, copy=False)
        differences -= (queries[part] if at is None else queries.take(at[part], 0))[:, None]
        squares[part] = squared_norms(differences)
    return squares
