"""`auto` as docs/reference/auto.md defines it, in float64, for a labelled reference of up to 750 rows."""

import numpy as np
from scipy import linalg, special
from scipy.spatial.distance import cdist
from sklearn.preprocessing import normalize as unit

NEW_CLASS = np.array([0, 2, 1, 1]) / 4


def log_distances(rows, labels, others):
    rows, others = unit(rows), unit(others)
    means = {label: rows[labels == label].mean(0) for label in set(labels)}
    covariance = np.cov((rows - [means[label] for label in labels]).T, bias=True)
    whiten = linalg.inv(linalg.sqrtm(np.eye(len(covariance)) + covariance / covariance.diagonal().mean()).real)
    new, *targets = ((x - rows.mean(0)) @ whiten for x in (others, rows, np.array(list(means.values()))))
    angles = cdist(unit(new), unit(targets[0]))
    to_row = np.linalg.norm(new - targets[0][angles.argmin(1)], axis=1), angles.min(1)
    to_class = cdist(new, targets[1]).min(1), cdist(unit(new), unit(targets[1])).min(1)
    return np.log(np.maximum([*to_row, *to_class], 1e-300)).T


def winsorized(values):
    inner = np.clip(values, *np.percentile(values, [10, 90], 0))
    return inner.mean(0), inner.std(0) / 0.824


def auto(fit, new):
    names = ["features", *(name for name in fit.layers if name != "perturbed")]
    _, labels, sizes = np.unique(fit.labels, return_inverse=True, return_counts=True)

    def distances(fitted, record):
        """[layers, rows, 4]"""
        layers = ((fit.matrices()[name][fitted], record.matrices()[name]) for name in names)
        return np.array([log_distances(rows, labels[fitted], others) for rows, others in layers])

    own, logs = (np.log(np.linalg.norm(x.features, axis=1)) for x in (fit, new))
    low, high = np.percentile(own, [0.5, 99.5])
    length = 100 * np.maximum(np.maximum(low - logs, logs - high) - np.log(2), 0) ** 2
    found = distances(labels >= 0, new)
    if len(labels) < 50:
        return found.mean(0) @ NEW_CLASS + length

    folds = np.random.RandomState(0).permutation(len(labels)) % 5
    left_out = distances(folds != 0, fit[folds == 0])
    center, spread = (x[:, None] for x in winsorized(left_out.swapaxes(0, 1)))
    left_out, found = (left_out - center) / spread, (found - center) / spread

    known, unknown = [], []
    for third in range(3):
        is_new = np.isin(labels, sorted(range(len(sizes)), key=lambda label: -sizes[label])[third::3])
        evidence = (distances(~is_new & (folds != third + 1), fit) / spread @ NEW_CLASS).T
        baseline = winsorized(tried := evidence[~is_new & (folds == third + 1)])[0]
        known += list(tried - baseline)
        unknown += list(evidence[is_new] - baseline)
    shares = np.clip(winsorized(unknown)[0] / winsorized(known)[1], 0.01, 3) ** 4
    weights = shares / winsorized((left_out @ NEW_CLASS).T)[1]

    energies = [x.logits.mean(1) - special.logsumexp(x.logits, 1) for x in (fit, fit[folds == 0], new)]
    middle, deviation = winsorized(energies[0])
    new_class = [weights @ (x @ NEW_CLASS) for x in (left_out, found)]
    doubts = [np.arcsinh((x - middle) / deviation) for x in energies[1:]]
    sums = [x / winsorized(new_class[0])[1] + 0.4 * doubt for x, doubt in zip(new_class, doubts, strict=True)]
    new_look = found[..., ::2].sum((0, 2)) / winsorized(left_out[..., ::2].sum((0, 2)))[1]
    return np.logaddexp(2 * sums[1] / winsorized(sums[0])[1], 2 * (new_look - 1)) / 2 + length
