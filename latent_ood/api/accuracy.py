"""Accuracy without labels: the estimators by name."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from latent_ood.accuracy import baselines
from latent_ood.accuracy.batch import Batch, Estimate
from latent_ood.accuracy.unshifted import geometry_unless_unshifted
from latent_ood.errors import InputError
from latent_ood.io.accuracy_input import as_accuracy_batch
from latent_ood.io.labels import Classes

ESTIMATORS: dict[str, Callable[[Batch], Estimate]] = {
    "geometry": geometry_unless_unshifted,
    "confidence": baselines.confidence,
    "atc": baselines.atc,
    "agreement": baselines.agreement,
    "cot": baselines.cot,
    "dispersion": baselines.dispersion,
}


def estimate_accuracy(
    logits: ArrayLike,
    source_logits: ArrayLike,
    source_labels: ArrayLike,
    features: ArrayLike | None = None,
    source_features: ArrayLike | None = None,
    classes: Classes = None,
    class_shares: ArrayLike | Mapping | None = None,
    method: str | None = None,
) -> Estimate:
    """Estimates how accurate a classifier is on unlabelled rows, from a labelled source. Each side needs 30 rows.

    Args:
        logits: [n, classes], a binary classifier's [n], or [seeds, n, classes]. The estimate is for the first seed.
            Probabilities and their logarithms serve as well.
        source_logits: like `logits`, of m rows of in-distribution data that the classifier did not train on.
        source_labels: [m]. Rows labelled -1 are left out.
        features: [n, width], the first seed's latents.
        source_features: [m, width], the same for the source.
        classes: the logits' names, unless labels are column numbers or sort into the logits' order.
        class_shares: of the true classes among the n rows, if known: one for each column, or a dict by class.
        method: geometry (the default), or one with no interval: confidence, atc, agreement, cot, dispersion.

    Returns:
        An `Estimate`. Its 90% interval is empirical, and no guarantee.

    Raises:
        InputError: if the method is unknown, shapes disagree, a side has too few rows, or a value is not finite.

    Example:
        >>> rng, labels = np.random.default_rng(0), np.arange(1000) % 10
        >>> means = rng.normal(size=(10, 32))
        >>> source, noisy = (means[labels] + noise * rng.normal(size=(1000, 32)) for noise in (1.5, 2.5))
        >>> estimate = lo.estimate_accuracy(noisy @ means.T, source @ means.T, labels, noisy, source)
        >>> truth = float(np.mean((noisy @ means.T).argmax(1) == labels))
        >>> estimate.low < truth < estimate.high
        True
    """
    method = method or "geometry"
    if method not in ESTIMATORS:
        raise InputError(f"unknown method {method!r}; choose from {', '.join(ESTIMATORS)}")
    batch = as_accuracy_batch(logits, source_logits, source_labels, features, source_features, classes, class_shares)
    return ESTIMATORS[method](batch)


def every_estimate(*arrays: np.ndarray) -> dict[str, Estimate]:
    """By each method that the arguments of `estimate_accuracy`, with features, allow."""
    batch = as_accuracy_batch(*arrays)
    return {name: method(batch) for name, method in ESTIMATORS.items() if name != "agreement" or len(batch.logits) > 1}
