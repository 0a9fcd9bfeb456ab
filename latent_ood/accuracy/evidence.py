"""What a batch shows of its own accuracy: statistics of each predicted class, and of the whole.

Each is free of the features' width and scale, and most are relative to the same figure on the source. They answer three
questions. How far have the rows moved from the source? Would they keep their class if the shift were undone? And do
they spread as a few whole classes do, or as all the classes do when they collapse together?

The batch's size and density are left out on purpose: with them, a large batch of a few classes passes for a collapse.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from latent_ood.accuracy.batch import Batch, calibrated, reweighted, sampled, softmax
from latent_ood.kernels.knn import Index
from latent_ood.kernels.rows import squared_norms, unit_rows

_DEPTH = 64  # principal directions
_NEIGHBORS = 5

Statistics = dict[str, np.ndarray]


class Evidence(NamedTuple):
    shares: np.ndarray  # [predicted classes]
    statistics: np.ndarray  # [predicted classes, names]
    names: tuple[str, ...]


class _Space(NamedTuple):
    """Principal coordinates, centred on the source, in which its classes have a spread near 1."""

    target: np.ndarray
    source: np.ndarray
    means: np.ndarray  # of the source's classes
    statistics: Statistics  # of what the coordinates leave out, for each target row


def gather(batch: Batch) -> Evidence:
    """Every statistic, for each class that is predicted. The fitted networks take them in this order."""
    classes = batch.logits.shape[2]
    predicted_shares = np.bincount(batch.logits[0].argmax(1), minlength=classes) / batch.logits.shape[1]
    batch = sampled(batch)
    logits, source_logits, labels = batch.logits[0], batch.source_logits[0], batch.source_labels
    predictions, source_predictions = logits.argmax(1), source_logits.argmax(1)
    source_shares = _smoothed(batch._replace(known_shares=None).shares)
    shares = _smoothed(batch.shares)
    scaled, source_scaled = calibrated(logits, source_logits, labels)
    target = scaled if batch.features is None else batch.features
    space = _space(target, source_scaled if batch.source_features is None else batch.source_features, labels, classes)
    _, near = _neighbors(space.target, None)

    probabilities, source_correct = softmax(scaled), source_predictions == labels
    source_confidence = softmax(source_scaled).max(1)
    # Undoing the shift: in the logits if the shares are as assumed, then in the latent, with and without that.
    stretch = _stretch(scaled, source_scaled)
    rebalanced = _balanced(stretch * scaled, shares)
    refitted, separation = _refit(space.target, rebalanced, shares)
    agreement, ensemble = _other_seeds(batch, predictions, shares)
    teacher = _propagated((refitted + rebalanced + ensemble) / 3, near, shares)
    free, free_shares, moved = _moved_mixture(space, probabilities, source_shares)
    votes = {
        "confidence": probabilities,
        "transport": _balanced(np.float32(20) * probabilities, shares),
        "rebalanced": rebalanced,
        "refitted": refitted,
        "mixture": free,
        "source_means": softmax(_likelihoods(space.target, space.means) / 2),
        "neighbors": rebalanced[near].mean(1),
        "recentered": softmax(stretch * (scaled - scaled.mean(0))),
        "reweighted": reweighted(probabilities, source_shares),
        "other_seeds": ensemble,
        "teacher": teacher,
        "refitted_and_confidence": refitted * probabilities,
        "teacher_and_mixture": teacher * free,
    }

    distances, nearest = _neighbors(space.target, space.source)
    source_gaps, source_near = _neighbors(space.source, None)
    by_row = {f"vote_of_{name}": vote[np.arange(len(vote)), predictions] for name, vote in votes.items()} | {
        "is_confident": probabilities.max(1) >= np.quantile(source_confidence, 1 - source_correct.mean()),
        "source_neighbors_agree": (labels[nearest] == predictions[:, None]).mean(1),
        "own_neighbors_agree": (predictions[near] == predictions[:, None]).mean(1),
        "distance_to_source": _log(distances[:, 0] / (np.median(source_gaps[:, 0]) + 1e-3)),
        "is_outlier": distances[:, 0] > np.quantile(source_gaps[:, 0], 0.95),
        **space.statistics,
        "other_seeds_agree": agreement,
        "teacher_confidence": teacher.max(1),
        "refitted_like_rebalanced": np.vecdot(refitted, rebalanced),
        "refitted_like_other_seeds": np.vecdot(refitted, ensemble),
        "refitted_like_neighbors": np.vecdot(refitted, refitted[near].mean(1)),
    }
    members, source_members = _one_hot(predictions, classes), _one_hot(source_predictions, classes)
    by_class = {
        **dict(zip(by_row, _means(members, np.column_stack([*by_row.values()]).astype(np.float32)).T, strict=True)),
        "predicted_share": _log(predicted_shares / shares),
        "mixture_share": _log(free_shares / shares),
        "most_precision": np.minimum(1, shares / (predicted_shares + 1e-9)),
        "source_precision": _precisions(source_predictions, source_correct, classes),
        **_class_geometry(space, members, labels),
        **_against_own_class(
            (members, space.target, distances.mean(1), probabilities.max(1), scaled.max(1)),
            (source_members, space.source, source_gaps.mean(1), source_confidence, source_scaled.max(1)),
        ),
        "prominence": _prominence(scaled, source_scaled),
    }
    whole = {
        "source_accuracy": source_correct.mean(),
        "source_confidence": source_confidence.mean(),
        "source_smoothness": (source_predictions[source_near] == source_predictions[:, None]).mean(),
        "fewness_of_classes": 1 / np.sqrt(classes),
        "fewness_of_source_rows": np.sqrt(min(1, classes / len(labels))),
        "has_features": batch.features is not None,
        "has_shares": batch.known_shares is not None,
        "has_other_seeds": len(batch.logits) > 1,
        "predicted_shares_gap": np.abs(predicted_shares - shares).sum() / 2,
        "source_shares_gap": np.abs(source_shares - shares).sum() / 2,
        "mixture_shares_gap": np.abs(free_shares - shares).sum() / 2,
        "stretch": _log(stretch),
        "separation": _log(separation / _refit(space.source, softmax(source_scaled), source_shares, 1)[1]),
        **moved,
        **_spread(space),
    }
    table = np.column_stack([*by_class.values(), np.tile(np.array([*whole.values()], float), (classes, 1))])
    found = predicted_shares[present := np.unique(predictions)]
    return Evidence(found / found.sum(), table[present].astype(np.float32), (*by_class, *whole))


def _log(ratio: ArrayLike) -> np.ndarray:
    return np.log(np.clip(ratio, 0.02, 50))


def _smoothed(shares: np.ndarray) -> np.ndarray:
    return (0.999 * shares + 0.001 / len(shares)).astype(np.float32)


def _stretch(scaled: np.ndarray, source_scaled: np.ndarray) -> np.float32:
    """The factor that would give the logits the source's spread."""
    return np.float32(np.clip(source_scaled.std(0).mean() / (scaled.std(0).mean() + 1e-9), 0.5, 3))


def _one_hot(labels: np.ndarray, classes: int) -> np.ndarray:
    return (labels[:, None] == np.arange(classes)).astype(np.float32)


def _means(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return weights.T @ rows / (weights.sum(0)[:, None] + np.float32(1e-3))


def _precisions(predictions: np.ndarray, correct: np.ndarray, classes: int) -> np.ndarray:
    hits, counts = np.bincount(predictions, correct, classes), np.bincount(predictions, None, classes)
    return (hits + 3 * correct.mean()) / (counts + 3)


def _whitening(covariance: np.ndarray, shrinkage: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(covariance.astype(np.float64))
    return (vectors / np.sqrt(np.maximum(values, 0) + shrinkage * values.mean() + 1e-9)).astype(np.float32)


def _space(target: np.ndarray, source: np.ndarray, labels: np.ndarray, classes: int) -> _Space:
    center = source.mean(0)
    lengths = [np.sqrt(squared_norms(x)) for x in (target, source)]
    scale = np.sqrt(np.square(source - center, dtype=np.float64).sum(1).mean()) or 1
    target, source = ((x - center) / x.dtype.type(scale) for x in (target, source))
    target, source = (x.clip(-1e3, 1e3).astype(np.float32) for x in (target, source))
    squares = [squared_norms(x) for x in (target, source)]
    if source.shape[1] > _DEPTH:
        basis = np.random.default_rng(0).standard_normal((source.shape[1], _DEPTH), np.float32)
        for _ in range(2):
            basis = np.linalg.qr(source.T @ (source @ basis))[0]
        target, source = target @ basis, source @ basis
    left = [np.maximum(whole - squared_norms(x), 0) + 0.01 for whole, x in zip(squares, (target, source), strict=True)]
    statistics = {name: _log(x / (own.mean() or 1)) for name, (x, own) in (("length", lengths), ("residual", left))}
    means = _means(_one_hot(labels, classes), source)
    residuals = source - means[labels]
    whiten = _whitening(residuals.T @ residuals / len(source), 0.5)
    return _Space(target @ whiten, source @ whiten, means @ whiten, statistics)


def _neighbors(queries: np.ndarray, reference: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Between directions from the source's centre. With no reference, among the other queries."""
    first, units = 1 + (reference is None), unit_rows(queries)
    return Index(units if reference is None else unit_rows(reference)).search(units, range(first, first + _NEIGHBORS))


def _balanced(logits: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Probabilities with a factor for each class, so that they sum to about its share (Sinkhorn's iteration)."""
    kernel, factors = softmax(logits - logits.mean(0)) + np.float32(1e-20), np.ones(len(shares), np.float32)
    for _ in range(25):
        factors = shares * len(kernel) / (1 / (kernel @ factors) @ kernel)
        factors = np.maximum(factors / factors.max(), 1e-15)
    return kernel * factors / (kernel @ factors)[:, None]


def _likelihoods(rows: np.ndarray, means: np.ndarray) -> np.ndarray:
    return rows @ means.T - squared_norms(means) / 2


def _refit(rows: np.ndarray, weights: np.ndarray, shares: np.ndarray, rounds: int = 4) -> tuple[np.ndarray, float]:
    """Linear discriminants fitted to the batch's own soft labels, in turn; and how far apart they leave the classes."""
    rows = rows - rows.mean(0)
    total = rows.T @ rows / len(rows)
    for _ in range(rounds):
        means = _means(weights, rows)
        whiten = _whitening(total - means.T * weights.mean(0) @ means, 0.5)
        weights = _balanced(_likelihoods(rows @ whiten, means @ whiten) / 2, shares)
    return weights, float(weights.mean(0) @ squared_norms(means @ whiten)) + 1e-3


def _moved_mixture(space: _Space, weights: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray, Statistics]:
    """Fits the batch as the source's classes in any shares, all shrunk and moved alike: x = scale · mean + offset."""
    rows, center = space.target, space.target.mean(0)
    size = shares @ squared_norms(space.means) + 1e-3
    weights = (weights + _balanced(_likelihoods(rows, space.means) / 2, shares)) / 2
    for _ in range(8):
        found = weights.mean(0)
        means = space.means - found @ space.means
        covariance = np.vdot(weights.T @ (rows - center), means) / len(rows)
        scale = (covariance + 0.02 * size) / (found @ squared_norms(means) + 0.02 * size)
        weights = softmax(_likelihoods(rows - center, np.float32(scale) * means) / 2 + np.log(found + 1e-6))
    offset = center - weights.mean(0) @ space.means
    moved = {"mixture_scale": scale, "mixture_offset": offset @ offset / size, "center_offset": center @ center / size}
    return weights, weights.mean(0), {name: _log(value) for name, value in moved.items()}


def _other_seeds(batch: Batch, predictions: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The share of them that agree on each row, and their mean rebalanced probabilities. Zeros if there are none."""
    agreement, ensemble = np.zeros(len(predictions)), np.zeros(batch.logits.shape[1:], np.float32)
    for seed, logits in enumerate(batch.logits[1:], 1):
        source = batch.source_logits[seed % len(batch.source_logits)]
        scaled, source_scaled = calibrated(logits, source, batch.source_labels)
        agreement += logits.argmax(1) == predictions
        ensemble += _balanced(_stretch(scaled, source_scaled) * scaled, shares)
    return agreement / max(1, len(batch.logits) - 1), ensemble / max(1, len(batch.logits) - 1)


def _propagated(weights: np.ndarray, near: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Soft labels after they have spread among neighbours in the batch."""
    spread = weights
    for _ in range(4):
        spread = 0.3 * weights + 0.7 * spread[near].mean(1)
    return _balanced(2 * np.log(spread + np.float32(1e-3)), shares)


def _class_geometry(space: _Space, members: np.ndarray, labels: np.ndarray) -> Statistics:
    """Where each predicted class lies beside its source class, and how widely it spreads."""
    means, lengths = _means(members, space.target), squared_norms(space.means) + 1e-3
    within = squared_norms(space.source - space.means[labels]).mean() + 1e-3
    spread = _means(members, squared_norms(space.target)[:, None])[:, 0] - squared_norms(means)
    return {
        "mean_cosine": np.vecdot(unit_rows(means), unit_rows(space.means)),
        "recentered_mean_cosine": np.vecdot(unit_rows(means - space.target.mean(0)), unit_rows(space.means)),
        "mean_projection": np.clip(np.vecdot(means, space.means) / lengths, -1, 3),
        "mean_distance": _log(squared_norms(means - space.means) / lengths),
        "class_spread": _log(spread / within),
    }


def _against_own_class(target: tuple[np.ndarray, ...], source: tuple[np.ndarray, ...]) -> Statistics:
    """Each predicted class against the source's rows with that prediction: some classes are tight or sure by nature.

    Both sides are (members, coordinates, and each row's distance to its neighbours, confidence and largest logit).
    """

    def summary(members: np.ndarray, rows: np.ndarray, *figures: np.ndarray, prior: float) -> tuple[np.ndarray, ...]:
        centers, counts = _means(members, rows), members.sum(0)
        spreads = squared_norms(rows - members @ centers) * (members @ (counts / np.maximum(counts - 1, 1)))
        table = np.column_stack([spreads, *figures])
        return centers, (members.T @ table + prior * table.mean(0)) / (counts[:, None] + prior)

    (centers, own), (source_centers, usual) = summary(*target, prior=0.5), summary(*source, prior=3)
    chance = 1 / (target[0].sum(0) + 1) + 1 / (source[0].sum(0) + 1)
    moved = squared_norms(centers - source_centers) / (usual[:, 0] + 1e-3) - chance
    names = "spread_ratio", "gap_ratio", "confidence_ratio", "logit_ratio"
    ratios = dict(zip(names, _log((own + 1e-3) / (usual + 1e-3)).T, strict=True))
    return ratios | {"center_move": _log(moved + 0.1), "usual_confidence": usual[:, 2]}


def _prominence(scaled: np.ndarray, source_scaled: np.ndarray) -> np.ndarray:
    """How much each class's logit varies, against the typical class's: a class that is absent varies little."""
    ratios = (scaled.std(0) + 1e-6) / (source_scaled.std(0) + 1e-6)
    return _log(ratios / ratios.mean())


def _spread(space: _Space) -> Statistics:
    """The batch's variance along the source's discriminants: a subset loses a few of them, a collapse all alike."""
    count = min(len(space.means) - 1, space.means.shape[1], 24)
    axes = np.linalg.eigh(space.means.T @ space.means)[1][:, -count:]
    target, source = space.target @ axes, space.source @ axes
    whitened = target @ _whitening(source.T @ source / len(source), 0)
    ratios = np.linalg.eigvalsh(np.atleast_2d(np.cov(whitened, rowvar=False)))
    outside = [x.var(0).sum() - part.var(0).sum() + 0.1 for x, part in ((space.target, target), (space.source, source))]
    quartiles = _log(np.quantile(ratios, [0, 0.25, 0.5, 0.75, 1]))
    return {f"variance_quartile_{number}": value for number, value in enumerate(quartiles)} | {
        "variance_mean": _log(ratios.mean()),
        "variance_unevenness": _log(ratios).std(),
        "variance_outside": _log(outside[0] / outside[1]),
    }
