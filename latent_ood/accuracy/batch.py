"""What every estimator takes, and the steps that they share."""

from typing import NamedTuple

import numpy as np
from scipy import optimize

from latent_ood.kernels.rows import sampled_rows

_MOST_VALUES = 2**22  # rows times classes; beyond it a sample of the rows is as good
_MOST_ROWS = 4000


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
    """A fraction, and its 90% interval if the estimator has one."""

    value: float
    low: float | None = None
    high: float | None = None


def softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    np.exp(np.maximum(shifted, -60, out=shifted), out=shifted)  # smaller values are subnormal in products, and slow
    shifted /= shifted.sum(-1, keepdims=True)
    return shifted


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The divisor of the logits with the most likelihood, within a factor of 100 of their spread."""
    rows = slice(None, None, 1 + logits.size // 2**20)
    margins = logits[rows] - np.take_along_axis(logits[rows], labels[rows, None], 1)
    spread = float(margins.std(1).mean()) or 1.0

    def slope(log_factor: float) -> float:
        return float(np.vecdot(softmax(margins * float(np.exp(log_factor) / spread)), margins).mean() / spread)

    low, high = np.log([0.01, 100])
    best = low if slope(low) >= 0 else high if slope(high) <= 1e-9 else optimize.brentq(slope, low, high, xtol=1e-4)
    return spread / float(np.exp(best))


def sampled(batch: Batch) -> Batch:
    """Few enough rows and seeds that the cost stays flat."""
    most = int(np.clip(_MOST_VALUES // batch.logits.shape[2], 2000, _MOST_ROWS))
    rows, source_rows = (sampled_rows(x.shape[1], most) for x in batch[:2])
    features = [
        None if x is None else x[at] for x, at in ((batch.features, rows), (batch.source_features, source_rows))
    ]
    seeds = batch.logits[:4, rows], batch.source_logits[:4, source_rows]
    return Batch(*seeds, batch.source_labels[source_rows], features[0], features[1], batch.known_shares)


def calibrated(logits: np.ndarray, source_logits: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Both, centred and at the source's temperature."""
    temperature = fit_temperature(source_logits, labels)
    return [
        ((x - x.mean(1, keepdims=True)) / temperature).clip(-1e6, 1e6).astype(np.float32)
        for x in (logits, source_logits)
    ]


def reweighted(probabilities: np.ndarray, shares: np.ndarray, rounds: int = 15) -> np.ndarray:
    """What probabilities would be if only the classes' shares had changed (Saerens et al. 2002)."""
    factors = np.ones_like(shares)
    for _ in range(rounds):
        factors = np.maximum(
            factors * (1 / (probabilities @ factors) @ probabilities) / len(probabilities) / shares, 1e-6
        )
    return probabilities * factors / (probabilities @ factors)[:, None]
