"""Figures of merit over scores and predictions. A larger score means more outlying."""

from collections.abc import Sequence

import numpy as np

from latent_ood.errors import InputError
from latent_ood.kernels.arrays import Array, namespace

METRICS = ("auroc", "aupr_in", "aupr_out", "fpr95_id_positive", "fpr95_ood_positive")


def mean_class_accuracy(predictions: np.ndarray, labels: np.ndarray) -> float:
    """The mean over the classes present in `labels`."""
    return float(np.mean([(predictions[labels == label] == label).mean() for label in np.unique(labels)]))


def auroc(id_scores: np.ndarray, ood_scores: np.ndarray) -> float:
    """The chance that an OOD score exceeds an in-distribution one, with ties counting half."""
    return figures(id_scores, ood_scores)["auroc"]


def figures(id_scores: np.ndarray, ood_scores: np.ndarray) -> dict[str, float]:
    return dict(zip(METRICS, Ranks(id_scores, ood_scores).metrics().tolist(), strict=True))


def risk_by_coverage(scores: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """The error rate among the 1, 2, ... lowest scores. Tied inputs share their errors."""
    _, index, sizes = np.unique(scores, return_inverse=True, return_counts=True)
    return np.repeat(np.bincount(index, ~correct) / sizes, sizes).cumsum() / np.arange(1, len(scores) + 1)


def roc_curve(id_scores: np.ndarray, ood_scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shares of each set that are flagged, as the threshold falls through every score."""
    limits = np.unique(np.concatenate([id_scores, ood_scores, [-np.inf]]))[::-1]
    first, second = (1 - np.searchsorted(np.sort(x), limits, "right") / len(x) for x in (id_scores, ood_scores))
    return first, second


def bootstrap(pairs: Sequence[tuple[np.ndarray, np.ndarray]], resamples: int, seed: int = 0) -> np.ndarray:
    """[resamples, pairs, metrics]. Every pair scores the same inputs, and gets the same draw of them."""
    if not isinstance(resamples, int | np.integer) or resamples < 1:
        raise InputError(f"resamples must be a whole number from 1, not {resamples!r}")
    rng, ranked, values = np.random.RandomState(seed), [Ranks(*pair) for pair in pairs], []
    for _ in range(resamples):
        counts = [np.bincount(rng.randint(size, size=size), minlength=size) for size in map(len, pairs[0])]
        values.append([ranks.metrics(counts) for ranks in ranked])
    return np.array(values)


def interval(drawn: np.ndarray) -> np.ndarray:
    return np.quantile(drawn, [0.025, 0.975], axis=0)


class Ranks:
    """Two sets of scores, sorted once, so that a resample needs only counting."""

    def __init__(self, known: Array, unknown: Array) -> None:
        xp = self._xp = namespace(known, unknown)
        self._orders = xp.argsort(known), xp.argsort(unknown)
        known, unknown = xp.asarray(known)[self._orders[0]], xp.asarray(unknown)[self._orders[1]]
        # For each score, how many of a set lie below it, or below and at it.
        self._id_below, self._id_through = (xp.searchsorted(known, unknown, side) for side in ("left", "right"))
        self._ood_below, self._ood_through = xp.searchsorted(unknown, unknown), xp.searchsorted(unknown, known, "right")
        self._own_through = xp.searchsorted(known, known, "right")

    def metrics(self, counts: Sequence[np.ndarray] | None = None) -> Array:
        """`counts` are how often each score of each set is drawn; by default, once."""
        xp, (n, m) = self._xp, map(len, self._orders)
        known, unknown = (
            xp.ones(len(order), int) if counts is None else counts[side][order]
            for side, order in enumerate(self._orders)
        )
        known_sum, unknown_sum = (xp.cumulative_sum(x, include_initial=True) for x in (known, unknown))
        below, id_accepted = known_sum[self._id_below], known_sum[self._own_through]
        ood_accepted, flagged = unknown_sum[self._ood_through], m - unknown_sum[self._ood_below]
        return xp.stack(
            [
                (unknown * (below + known_sum[self._id_through]).astype(float)).sum() / (2.0 * n * m),
                (known * (id_accepted / xp.maximum(id_accepted + ood_accepted, 1))).sum() / n,
                (unknown * (flagged / xp.maximum(flagged + (n - below), 1))).sum() / m,
                ood_accepted[xp.searchsorted(known_sum[1:], -(-19 * n // 20))] / m,
                1 - below[xp.searchsorted(unknown_sum, m // 20, "right") - 1] / n,
            ]
        )
