"""A check on the estimate for a batch that can hardly be told from the source, once the classes' shares may differ.

Each class is then about as accurate as it is on the source, whatever the fitted networks make of this classifier.
"""

from typing import NamedTuple

import numpy as np

from latent_ood.accuracy.batch import Batch, Estimate, calibrated, reweighted, sampled, softmax
from latent_ood.kernels.rows import squared_norms

_PROJECTIONS = 8


class _Likeness(NamedTuple):
    accuracy: float  # the source's, with its classes in the batch's shares
    error: float  # its standard error, as a forecast for this batch
    gap: float  # the largest Kolmogorov-Smirnov distance between the two
    size: float  # the effective number of rows in that test


def drawn_to_source_accuracy(estimate: Estimate, batch: Batch) -> Estimate:
    """Draws the estimate toward the source's accuracy, as far as the batch is like it and large enough to show that."""
    accuracy, error, gap, size = _likeness(sampled(batch))
    # The gap must be within chance, or small outright. The limits were chosen on the pool that fitted the networks.
    alike = max(np.interp(gap * size**0.5, [1.6, 2.1], [1, 0]), np.interp(gap, [0.08, 0.12], [1, 0]))
    trust, error = alike * np.interp(size, [40, 120], [0, 1]), max(error, 0.16 * gap)
    # Up to the gap's share of the rows may be foreign, and all wrong. So below, the networks keep that much say.
    value = np.clip(estimate.value, accuracy - max(error, gap / 2), accuracy + error)
    low = min(accuracy - 2.5 * error, max(estimate.low or 0, accuracy - gap))
    own = value, min(low, value - error), accuracy + 2 * error
    return Estimate(*(trust * np.clip(own, 0, 1) + (1 - trust) * np.array(estimate)).tolist())


def _likeness(batch: Batch) -> _Likeness:
    """Under the known shares; or else under the source's or fitted ones, whichever suit the batch better."""
    labels, count = batch.source_labels, batch.logits.shape[1]
    scaled, source_scaled = calibrated(batch.logits[0], batch.source_logits[0], labels)
    sizes, correct = np.bincount(labels, minlength=scaled.shape[1]), source_scaled.argmax(1) == labels
    features = [side for side in (batch.features, batch.source_features) if side is not None]
    latents = np.concatenate(features) if features else None
    summaries = _summaries(np.concatenate([scaled, source_scaled]), latents)
    order = np.argsort(summaries, 1)
    untied = np.diff(np.take_along_axis(summaries, order, 1), append=np.inf) > 0

    def under(shares: np.ndarray) -> _Likeness:
        weights = shares[labels] / sizes[labels] + 1e-12
        unmatched, weights = 1 - weights.sum(), weights / weights.sum()  # classes that the source lacks
        steps = np.concatenate([np.full(count, 1 / count), -weights])
        gap = max(np.abs(steps[order].cumsum(1)[untied]).max(), unmatched)
        accuracy, size = weights @ correct, 1 / (1 / count + weights @ weights)
        smoothed = (accuracy * size + 1) / (size + 2)
        return _Likeness(float(accuracy), float(np.sqrt(smoothed * (1 - smoothed) / size)), float(gap), float(size))

    candidates = [batch.shares]
    if batch.known_shares is None:
        candidates.append(reweighted(softmax(scaled), (sizes + 1e-3).astype(np.float32) / len(labels), 50).mean(0))
    return min(map(under, candidates), key=lambda found: found.gap * found.size**0.5)


def _summaries(logits: np.ndarray, latents: np.ndarray | None) -> np.ndarray:
    """[summaries, rows]: confidence, lengths and random projections, of both sides' rows alike."""
    second, first = np.partition(logits, -2)[:, -2:].T
    rows = logits if latents is None else (latents / (np.abs(latents).max() or 1)).astype(np.float32)
    centered = rows - rows.mean(0)
    directions = np.random.default_rng(0).standard_normal((rows.shape[1], _PROJECTIONS), np.float32)
    return np.vstack([first - second, first, squared_norms(rows), squared_norms(centered), (centered @ directions).T])
