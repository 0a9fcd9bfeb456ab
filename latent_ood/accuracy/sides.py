"""A batch beside its source, made ready for the statistics of `evidence`.

The source's rows are weighted to the batch's mix of classes. If nothing else has changed, the two sides are then alike.
"""

from typing import NamedTuple

import numpy as np

from latent_ood.accuracy.batch import Batch, fit_temperature, sampled, softmax
from latent_ood.kernels.rows import lengths, squared_norms, unit_rows

_DEPTH = 64  # principal directions
_BASIS_ROWS = 300  # of each side, to find them


class Side(NamedTuple):
    predictions: np.ndarray
    logits: np.ndarray  # centred, at the source's temperature
    lengths: np.ndarray  # of the features
    points: np.ndarray  # the features' directions, in coordinates where the source's classes have a spread near 1
    members: np.ndarray  # [rows, classes]: each row's weight, in the column of its prediction

    def chosen(self, table: np.ndarray) -> np.ndarray:
        """Each row's entry for its predicted class."""
        return table[np.arange(len(table)), self.predictions]

    def mean(self, values: np.ndarray, prior_rows: float = 1e-3, prior: np.ndarray | None = None) -> np.ndarray:
        """For each predicted class. It is drawn toward `prior`, or else the mean of all, as by so many further rows."""
        totals, sizes = values @ self.members, self.members.sum(0)
        return (totals + prior_rows * (totals.sum() / sizes.sum() if prior is None else prior)) / (sizes + prior_rows)


class Sides(NamedTuple):
    given: Batch  # the sample that the rest is of
    batch: Side
    source: Side
    labels: np.ndarray  # the source's
    class_means: np.ndarray  # of the source's points; for a class that it lacks, of the batch's with that prediction
    source_shares: np.ndarray  # a class that the source lacks has an average share
    shares: np.ndarray  # the batch's known shares, or else the source's
    mix: np.ndarray  # the batch's known shares, or else those that its probabilities imply

    def posterior(self, side: Side) -> np.ndarray:
        """Each row's probability of being right, if only the mix of classes has changed."""
        probabilities, factors = softmax(side.logits), self.mix / self.source_shares
        return side.chosen(probabilities * factors) / (probabilities @ factors)


def prepared(batch: Batch) -> Sides:
    batch = sampled(batch)
    labels, classes = batch.source_labels, batch.logits.shape[2]
    sizes, known = np.bincount(labels, minlength=classes), batch.known_shares
    source_shares = np.where(sizes, sizes, len(labels) / classes).astype(np.float32)
    source_shares /= source_shares.sum()
    shares = source_shares if known is None else (0.999 * known + 0.001 / classes).astype(np.float32)

    # One row counts as mislabelled, so that a flawless source has a temperature too.
    temperature = fit_temperature(batch.source_logits[0], labels, smoothing=1 / len(labels))
    given = batch.logits[0], batch.source_logits[0]
    logits = [(x - x.mean(1, float, keepdims=True)) / temperature for x in given]
    logits = [(x * min(1, 1e9 / (np.abs(x).max() or 1))).astype(np.float32) for x in logits]  # room for their squares
    # Against the source's mean probabilities, not its shares, so that a classifier's bias is not read as a new mix.
    usual = np.where(sizes, softmax(logits[1]).mean(0) + np.float32(1e-6), source_shares)
    mix = source_shares * _implied_factors(softmax(logits[0]), usual) if known is None else shares
    mix = mix / mix.sum()
    weights = (mix / source_shares)[labels] + np.float32(1e-3)
    weights *= weights.sum() / (weights @ weights)  # their sum is now the effective number of rows
    predictions = [x.argmax(1) for x in given]
    members = _one_hot(predictions[0], classes), _one_hot(predictions[1], classes) * weights[:, None]

    if batch.features is None or batch.source_features is None:
        features, directions = logits, [at_length_of(*logits), logits[1]]
    else:
        features = [batch.features, batch.source_features]
        directions = [unit_rows(x).astype(np.float32) for x in features]
    points = _points(directions[0], directions[1], labels, classes)
    own, borrowed = centers(_one_hot(labels, classes), points[1]), centers(members[0], points[0])
    both = map(Side, predictions, logits, (lengths(x).astype(float) for x in features), points, members)
    means = np.where(sizes[:, None], own, borrowed)
    return Sides(batch, next(both), next(both), labels, means, source_shares, shares, mix)


def at_length_of(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Scaled as a whole to the others' mean length."""
    return rows / (lengths(rows).mean() or 1) * lengths(others).mean()


def centers(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The mean of the rows under each column of weights."""
    return weights.T @ rows / (weights.sum(0)[:, None] + np.float32(1e-3))


def whitening(covariance: np.ndarray, shrinkage: float = 0.5) -> np.ndarray:
    values, vectors = np.linalg.eigh(covariance.astype(float))
    return (vectors / np.sqrt(np.maximum(values, 0) + shrinkage * values.mean() + 1e-9)).astype(np.float32)


def _one_hot(labels: np.ndarray, classes: int) -> np.ndarray:
    return (labels[:, None] == np.arange(classes)).astype(np.float32)


def _implied_factors(probabilities: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The factors on the shares with the most likelihood, by expectation and maximisation (Saerens et al. 2002)."""
    factors = np.ones_like(shares)
    for _ in range(20):
        counts = factors * (1 / (probabilities @ factors) @ probabilities)
        factors = np.maximum(counts / len(probabilities) / shares, 1e-6)
    return factors


def _points(batch: np.ndarray, source: np.ndarray, labels: np.ndarray, classes: int) -> list[np.ndarray]:
    """Both sides in their principal directions, centred on the source and whitened by the spread within its classes."""
    center = source.mean(0)
    scale = np.sqrt(squared_norms(source - center).mean()) or 1
    sides = [((x - center) / scale).clip(-1e3, 1e3) for x in (batch, source)]
    if len(center) > _DEPTH:
        some = np.concatenate([x[:: 1 + len(x) // _BASIS_ROWS] for x in sides])
        basis = np.random.default_rng(0).standard_normal((len(center), _DEPTH), np.float32)
        for _ in range(2):
            basis = np.linalg.qr(some.T @ (some @ basis))[0]
        sides = [x @ basis for x in sides]
    residuals = sides[1] - centers(_one_hot(labels, classes), sides[1])[labels]
    whiten = whitening(residuals.T @ residuals / len(residuals))
    return [x @ whiten for x in sides]
