"""Thresholds on outlier scores. A score above the threshold is an outlier; one equal to it is not."""

import math
from fractions import Fraction

import numpy as np

from latent_ood.errors import InputError


def _as_written(alpha: float) -> Fraction:
    # In floating point, (1 - 0.07) * 1000 is 929.99..., and its floor is off by one.
    if not 0 < alpha < 1:
        raise InputError(f"alpha must be between 0 and 1, not {alpha}")
    return Fraction(str(alpha))


def algorithm1_threshold(leave_one_out_scores: np.ndarray, alpha: float) -> float:
    """Algorithm 1 of Rainey et al.: the ⌊(1 - α) n⌋-th smallest of the reference's own scores.

    It promises nothing for new data: the network has seen the reference, and noisy copies of one chip are each
    other's neighbours.
    """
    rank = math.floor((1 - _as_written(alpha)) * len(leave_one_out_scores))
    if rank < 1:
        raise InputError(f"alpha={alpha} leaves no inlier among {len(leave_one_out_scores)} reference rows")
    return float(np.sort(leave_one_out_scores)[rank - 1])


def require_calibration_size(count: int, alpha: float) -> None:
    needed = math.ceil(1 / _as_written(alpha)) - 1
    if count < needed:
        raise InputError(f"alpha={alpha} needs at least {needed} independent calibration items, not {count}")


def conformal_threshold(scores: np.ndarray, alpha: float, groups: np.ndarray | None = None) -> float:
    """A threshold that flags new data like the held-out `scores` at an expected rate of at most α.

    Rows of one group, such as noisy copies of a chip, share one unit of weight. With G groups, a score's p-value
    is (1 + the weight of calibration scores at or above it) / (G + 1), and it is flagged when that is at most α.
    """
    _, group, sizes = np.unique(
        np.arange(len(scores)) if groups is None else groups, return_inverse=True, return_counts=True
    )
    require_calibration_size(len(sizes), alpha)
    descending = np.argsort(scores)[::-1]
    weight_at_or_above = np.cumsum(1 / sizes[group[descending]])
    allowed = float(_as_written(alpha) * (len(sizes) + 1) - 1) + 1e-9  # sums of thirds must count as whole
    return float(scores[descending[np.searchsorted(weight_at_or_above, allowed, side="right")]])


def cross_fitted_thresholds(
    scores: np.ndarray, groups: np.ndarray, query_groups: np.ndarray, alpha: float, folds: int
) -> np.ndarray:
    """A conformal threshold for each query, such that no group helps to set its own.

    A query from a calibration group gets the threshold of the other folds, and any other query that of all.
    """
    thresholds = np.full(len(query_groups), conformal_threshold(scores, alpha, groups))
    names = np.random.RandomState(0).permutation(np.unique(groups))
    for fold in range(folds):
        queries = np.isin(query_groups, names[fold::folds])
        if queries.any():
            others = ~np.isin(groups, names[fold::folds])
            thresholds[queries] = conformal_threshold(scores[others], alpha, groups[others])
    return thresholds
