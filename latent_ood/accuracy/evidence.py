"""What a batch shows of its own accuracy: named statistics of each predicted class, or of the whole.

Each function answers one question, and `docs/reference/accuracy.md` says what each name means.
To add a statistic, put it in one of their dicts and run `scripts/fit_estimator.py`, which prints what each is worth.

The batch's size is left out on purpose. With it, the networks learn that small batches are the ones of few classes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from latent_ood.accuracy.batch import Batch, softmax
from latent_ood.accuracy.sides import Sides, at_length_of, centers, whitening
from latent_ood.kernels.knn import Index
from latent_ood.kernels.rows import squared_norms, unit_rows

_NEIGHBORS = 5
_MOST_AXES = 24

Statistics = dict[str, ArrayLike]


class Evidence(NamedTuple):
    names: list[str]
    statistics: np.ndarray  # [predicted classes, names]
    shares: np.ndarray  # [predicted classes]
    size: float  # a proportion of so many rows has the sampling error of both sides together


def gather(sides: Sides, names: Sequence[str] = ()) -> Evidence:
    """The statistics of these names, or else all."""
    found = _if_unshifted(sides) | _movement(sides) | _neighbors(sides) | _if_undone(sides) | _shape(sides)
    found |= _setting(sides.given, sides)
    counts, names = sides.batch.members.sum(0), list(names or found)
    table = np.column_stack([np.broadcast_to(found[name], len(counts)) for name in names]).astype(np.float32)
    size = 1 / (1 / counts.sum() + 1 / sides.source.members.sum())
    return Evidence(names, table[counts > 0], counts[counts > 0] / counts.sum(), float(size))


def _log(ratio: ArrayLike) -> np.ndarray:
    return np.log(np.clip(ratio, 0.02, 50))


def _both(sides: Sides, own: np.ndarray, source: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By predicted class, the batch's mean and the source's: some classes are tight or sure by nature."""
    return sides.batch.mean(own), sides.source.mean(source, prior_rows=2)


def _if_unshifted(sides: Sides) -> Statistics:
    """How often would each prediction be right, if only the mix of classes had changed?"""
    batch, source = sides.batch, sides.source
    is_right, posterior = source.predictions == sides.labels, batch.mean(sides.posterior(batch))
    bias = np.average(is_right - sides.posterior(source), weights=source.members.sum(1))
    confidences = (side.chosen(softmax(side.logits)) for side in (batch, source))
    predicted = batch.members.mean(0) + 1e-9
    return {
        "unshifted_precision": source.mean(is_right, 10, np.clip(posterior + bias, 0, 1)),
        "confidence_change": np.subtract(*_both(sides, *confidences)),
        "predicted_share": _log(predicted / sides.shares),
        "implied_share": _log(sides.mix / predicted),
    }


def _squares_about(means: np.ndarray, points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each point's squared distance from its label's mean, enlarged for its own part in that mean."""
    sizes = np.bincount(labels)[labels]
    return squared_norms(points - means[labels]) * sizes / np.maximum(sizes - 1, 1)


def _movement(sides: Sides) -> Statistics:
    """How far have the rows moved from the source's? A move is a squared distance, less what chance alone gives."""
    batch, source, means = sides.batch, sides.source, sides.class_means
    counts, source_counts, weights = batch.members.sum(0), source.members.sum(0), source.members.sum(1)
    own = centers(batch.members, batch.points)
    usual = np.where(source_counts[:, None] > 0.5, centers(source.members, source.points), means)
    squares = _squares_about(means, source.points, sides.labels) + 1e-3
    usual_spread = source.mean(squares, prior_rows=2)
    spread = batch.mean(_squares_about(own, batch.points, batch.predictions), 1, usual_spread)
    offset = batch.points.mean(0) - np.average(source.points, 0, weights)
    batch_move = offset @ offset / np.average(squares, 0, weights) - 1 / counts.sum() - 1 / weights.sum()
    class_move = squared_norms(own - usual) / usual_spread - 1 / (counts + 1e-3) - 1 / (source_counts + 1)
    unit = source.lengths.mean() or 1
    return {
        "batch_move": _log(batch_move + 0.03),
        "class_move": _log(class_move + 0.1),
        "class_spread": _log(spread / usual_spread),
        "class_projection": np.clip(np.vecdot(own, means) / (squared_norms(means) + 1e-3), -1, 3),
        "length": _log(np.divide(*_both(sides, batch.lengths / unit + 1e-9, source.lengths / unit + 1e-9))),
    }


def _neighbors(sides: Sides) -> Statistics:
    """Do a row's nearest rows have its class? They are found by direction from the source's centre."""
    batch, source = sides.batch, sides.source
    own, others = unit_rows(batch.points), unit_rows(source.points)
    nearest, but_itself, index = range(1, _NEIGHBORS + 1), range(2, _NEIGHBORS + 2), Index(others)
    (distances, across), (usual, within) = index.search(own, nearest), index.search(others, but_itself)
    among = Index(own).search(own, but_itself)[1]

    def change(votes: np.ndarray, source_votes: np.ndarray) -> np.ndarray:
        agree = ((x == side.predictions[:, None]).mean(1) for x, side in ((votes, batch), (source_votes, source)))
        return np.subtract(*_both(sides, *agree))

    return {
        "distance": _log(np.divide(*_both(sides, distances.mean(1) + 0.01, usual.mean(1) + 0.01))),
        "source_neighbors": change(sides.labels[across], sides.labels[within]),
        "own_neighbors": change(batch.predictions[among], source.predictions[within]),
    }


def _if_undone(sides: Sides) -> Statistics:
    """Would the rows keep their class if the shift were undone?"""
    batch, usual = sides.batch, sides.source.logits
    logits = at_length_of(batch.logits, usual)
    stretch = np.clip(usual.std(0).mean() / (logits.std(0).mean() + 1e-9), 0.5, 3)
    rebalanced = _balanced(stretch * logits, sides.shares)
    refitted, separation = _refitted(batch.points, rebalanced, sides.shares)
    free_separation = _refitted(batch.points, softmax(batch.logits))[1]
    return {
        "if_rescaled": batch.mean(batch.chosen(softmax(logits))),
        "if_recentered": batch.mean(batch.chosen(softmax(stretch * (logits - logits.mean(0) + usual.mean(0))))),
        "if_rebalanced": batch.mean(batch.chosen(rebalanced)),
        "if_refitted": batch.mean(batch.chosen(refitted)),
        "stretch": _log(stretch),
        "free_separation": _log(free_separation / separation),
    }


def _shape(sides: Sides) -> Statistics:
    """Are they a few whole classes, or all classes collapsed? A subset loses some directions, and a collapse all."""
    own, others, means = sides.batch.points, sides.source.points, sides.class_means
    axes = np.linalg.eigh(means.T @ means)[1][:, -min(len(means) - 1, _MOST_AXES) :]
    along, source_along = own @ axes, others @ axes
    whitened = along @ whitening(source_along.T @ source_along / len(others), 1e-6)
    variances = _log(np.linalg.eigvalsh(np.atleast_2d(np.cov(whitened, rowvar=False))))
    outside = [x.var(0).sum() - part.var(0).sum() + 0.1 for x, part in ((own, along), (others, source_along))]
    return {
        "largest_variance": variances.max(),
        "uneven_variance": variances.std(),
        "other_variance": _log(outside[0] / outside[1]),
    }


def _setting(batch: Batch, sides: Sides) -> Statistics:
    """What was given?"""
    classes, others = batch.logits.shape[2], batch.logits[1:].argmax(2)
    return {
        "other_seeds_differ": sides.batch.mean((others != sides.batch.predictions).sum(0) / max(1, len(others))),
        "few_source_rows": (1 + np.bincount(sides.labels, minlength=classes)) ** -0.5,
        "class_share": np.sqrt(sides.shares),
        "few_classes": classes**-0.5,
        "has_features": batch.features is not None,
        "has_shares": batch.known_shares is not None,
    }


def _balanced(logits: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Probabilities with a factor for each class, so that they sum to about its share (Sinkhorn's iteration)."""
    kernel, factors = softmax(logits - logits.mean(0)) + np.float32(1e-20), np.ones(len(shares), np.float32)
    for _ in range(25):
        factors = shares * len(kernel) / (1 / (kernel @ factors) @ kernel)
        factors = np.maximum(factors / factors.max(), 1e-15)
    return kernel * factors / (kernel @ factors)[:, None]


def _refitted(rows: np.ndarray, weights: np.ndarray, shares: np.ndarray | None = None) -> tuple[np.ndarray, float]:
    """Soft labels from linear discriminants that are fitted to them in turn; and how far apart the classes end up.

    The classes are held to their `shares`, if any are given.
    """
    rows = rows - rows.mean(0)
    total = rows.T @ rows / len(rows)
    for _ in range(3):
        means, found = centers(weights, rows), weights.mean(0)
        whiten = whitening(total - means.T * found @ means)
        means = means @ whiten
        logits = (rows @ (whiten @ means.T) - squared_norms(means) / 2) / 2
        weights = softmax(logits + np.log(found + 1e-6)) if shares is None else _balanced(logits, shares)
    return weights, float(weights.mean(0) @ squared_norms(means)) + 1e-3
