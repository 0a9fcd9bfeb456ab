"""The squared Mahalanobis distance to the nearest class mean, under one pooled covariance (Lee et al. 2018).

`normalize` scales rows to unit length first (Müller and Hein 2025). `relative` subtracts the distance under one
Gaussian for all classes (Ren et al. 2021). The covariance is shrunk toward its mean variance, by Ledoit and Wolf's
share or `shrinkage`, so that neither few rows, dead units nor the features' scale matter.
"""

import numpy as np

from latent_ood.detectors.common import State, class_means, option, scatter, switch
from latent_ood.embedding import Embedding
from latent_ood.errors import InputError
from latent_ood.kernels.rows import map_rows, squared_norms, unit_rows

_LEAST_SHRINKAGE = 1e-6


def fit(
    reference: Embedding, *, normalize: bool = False, relative: bool = False, shrinkage: float | None = None
) -> State:
    """Without labels, all rows are one class."""
    state: State = {"normalize": np.array(switch("normalize", normalize))}
    rows = _rows(state, reference)
    labels = reference.need("labels") if switch("relative", relative) else reference.labels
    _, index, means = class_means(rows, np.zeros(len(rows)) if labels is None else labels)
    if relative and len(means) < 2:
        raise InputError("the relative Mahalanobis distance needs at least two classes")
    shares = np.bincount(index) / len(rows)
    center = (shares @ means).astype(rows.dtype)
    within, squares = scatter(rows, means, index)
    offsets = means - center
    between = offsets.T * shares @ offsets
    # Rows that all sit on their class's mean leave only the means to give a scale.
    variance = (within.trace() or between.trace() or np.square(means).sum() or 1) / len(within)
    share = (
        _ledoit_wolf(within / variance, squares / variance)
        if shrinkage is None
        else option("shrinkage", shrinkage, 0, 1)
    )
    whitening = _whitening(within, variance, float(share))
    state |= {"center": center, "whitening": whitening.astype(rows.dtype)}
    state["means"] = (offsets @ whitening).astype(rows.dtype)
    if relative:
        # Once whitened, the one Gaussian differs from the classes' only in the span of their means.
        _, spread, axes = np.linalg.svd(np.sqrt(shares)[:, None] * offsets @ whitening, False)
        state |= {"axes": axes.T.astype(rows.dtype), "spread": spread}
    return state


def score(state: State, inputs: Embedding) -> np.ndarray:
    half_norms = squared_norms(state["means"]) / 2

    def of_block(block: np.ndarray) -> np.ndarray:
        points = (block - state["center"]) @ state["whitening"]
        nearest = state["means"][(points @ state["means"].T - half_norms).argmax(1)]
        if "axes" not in state:
            return squared_norms(points - nearest)
        along, means = points @ state["axes"], nearest @ state["axes"]
        return squared_norms(along - means) - squared_norms(along / np.sqrt(1 + np.square(state["spread"])))

    return map_rows(of_block, _rows(state, inputs), least=1024)


def _rows(state: State, record: Embedding) -> np.ndarray:
    return unit_rows(record.need("features")) if state["normalize"] else record.need("features")


def _ledoit_wolf(covariance: np.ndarray, squares: np.ndarray) -> float:
    """The covariance's own noise, over its distance from a multiple of the identity."""
    size = np.square(covariance).sum()
    noise, distance = (
        (np.square(squares).mean() - size) / len(squares),
        size - covariance.trace() ** 2 / len(covariance),
    )
    return float(np.clip(noise / distance, _LEAST_SHRINKAGE, 1)) if distance > 0 else 1.0


def _whitening(covariance: np.ndarray, variance: float, share: float) -> np.ndarray:
    try:
        return _inverse(np.linalg.cholesky((1 - share) * covariance + share * variance * np.eye(len(covariance))).T)
    except np.linalg.LinAlgError:  # the shrinkage is below the covariance's rounding
        return _whitening(covariance, variance, min(1, 10 * share))


def _inverse(upper: np.ndarray) -> np.ndarray:
    """Of a triangular matrix, by halves. NumPy's takes eight times the work, and SciPy's brings a second BLAS."""
    if (half := len(upper) // 2) < 32:
        return np.linalg.inv(upper)
    first, second = _inverse(upper[:half, :half]), _inverse(upper[half:, half:])
    return np.block([[first, -first @ upper[:half, half:] @ second], [np.zeros((len(second), half)), second]])
