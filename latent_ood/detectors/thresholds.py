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


def calibration_size(alpha: float) -> int:
    """The fewest independent items with which a p-value can reach α."""
    return math.ceil(1 / _as_written(alpha)) - 1


def conformal_p_values(scores: np.ndarray, calibration: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """(1 + the weight of held-out scores at or above each score) / (G + 1), for G groups.

    Rows of one group, such as noisy copies of a chip, share one unit of weight.
    """
    _, group, sizes = np.unique(
        np.arange(len(calibration)) if groups is None else groups, return_inverse=True, return_counts=True
    )
    descending = np.argsort(-calibration)
    weights = np.cumsum([0, *1 / sizes[group[descending]]]).round(8)  # sums of thirds must come out whole
    return (1 + weights[np.searchsorted(-calibration[descending], -scores, side="right")]) / (len(sizes) + 1)


def conformal_threshold(scores: np.ndarray, alpha: float, groups: np.ndarray | None = None) -> float:
    """The largest score whose p-value exceeds α. At most α of new data like `scores` is above it, in expectation."""
    count = len(scores if groups is None else np.unique(groups))
    if count < calibration_size(alpha):
        raise InputError(
            f"alpha={alpha} needs at least {calibration_size(alpha)} independent calibration items, not {count}"
        )
    return float(scores[conformal_p_values(scores, scores, groups) > alpha].max())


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
