"""What every estimator takes, and the steps that they share."""

from typing import NamedTuple

import numpy as np

from latent_ood.kernels.rows import sampled_rows

_MOST_ROWS = 3000  # beyond it a sample is as good


class Batch(NamedTuple):
    logits: np.ndarray  # [seeds, n, classes]; the first seed is the one in question
    source_logits: np.ndarray  # [seeds, m, classes], of labelled held-out data
    source_labels: np.ndarray  # [m], columns of the logits
    features: np.ndarray | None = None  # [n, width], the first seed's
    source_features: np.ndarray | None = None
    known_shares: np.ndarray | None = None  # of the classes among the n

    @property
    def shares(self) -> np.ndarray:
        """The classes' known shares, or else the source's."""
        if self.known_shares is not None:
            return self.known_shares
        return np.bincount(self.source_labels, minlength=self.logits.shape[2]) / len(self.source_labels)


class Estimate(NamedTuple):
    """What `estimate_accuracy` returns: a fraction, and its 90% interval if the estimator has one.

    Attributes:
        value: the estimated accuracy. From `dispersion` it is a score, and not an accuracy.
        low: the interval's lower end, or None.
        high: its upper end, or None.

    Example:
        >>> labels = np.arange(500) % 5
        >>> source, new = 2 * np.eye(5)[labels] + np.random.default_rng(0).normal(size=(2, 500, 5))
        >>> estimate = lo.estimate_accuracy(new, source, labels, method="confidence")
        >>> round(estimate.value, 1), estimate.low
        (0.8, None)
    """

    value: float
    low: float | None = None
    high: float | None = None


def softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    np.exp(np.maximum(shifted, -60, out=shifted), out=shifted)  # smaller values are subnormal in products, and slow
    shifted /= shifted.sum(-1, keepdims=True)
    return shifted


def fit_temperature(logits: np.ndarray, labels: np.ndarray, smoothing: float = 0) -> float:
    """The divisor of the logits with the most likelihood, within a factor of 100 of their spread.

    `smoothing` is the share of each label that is dealt evenly to all classes.
    """
    rows = slice(None, None, 1 + logits.size // 2**19)
    margins = logits[rows] - np.take_along_axis(logits[rows], labels[rows, None], 1)
    spread = float(margins.std(1, float).mean()) or 1.0
    margins = (margins / spread).astype(np.float32)
    target, factor, step = smoothing * margins.mean() + 1e-9, 1.0, 10.0
    for _ in range(15):  # bisects on the likelihood's slope
        factor *= step if np.vecdot(softmax(factor * margins), margins).mean() <= target else 1 / step
        step **= 0.5
    return spread / factor


def sampled(batch: Batch) -> Batch:
    """Few enough rows and seeds that the cost stays flat."""
    rows, source_rows = (sampled_rows(x.shape[1], _MOST_ROWS) for x in batch[:2])
    features = [
        None if x is None else x[at] for x, at in ((batch.features, rows), (batch.source_features, source_rows))
    ]
    seeds = batch.logits[:4, rows], batch.source_logits[:4, source_rows]
    return Batch(*seeds, batch.source_labels[source_rows], features[0], features[1], batch.known_shares)
