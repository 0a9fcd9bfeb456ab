"""The squared Mahalanobis distance to the nearest class mean, under one pooled covariance (Lee et al. 2018).

`normalize` scales rows to unit length first (Müller and Hein 2025). `relative` subtracts the distance under one Gaussian
for all classes (Ren et al. 2021). The covariance is shrunk toward its mean variance, by Ledoit and Wolf's share unless
`shrinkage` is given, so that neither few rows, dead units nor the features' scale matter.
"""

import numpy as np
from scipy import linalg

from latent_ood.detectors.common import State, class_means, option, scatter, switch
from latent_ood.embedding import Embedding
from latent_ood.errors import InputError
from latent_ood.kernels.knn import Index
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
    shrunk = (1 - share) * within + share * variance * np.eye(len(within))
    whitening = _whitening(shrunk)
    state |= {"center": center, "whitening": whitening.astype(rows.dtype)}
    state["means"] = Index((offsets @ whitening).astype(rows.dtype))
    if relative:
        # Once whitened, the one Gaussian differs from the classes' only in the span of their means.
        _, spread, axes = np.linalg.svd(np.sqrt(shares)[:, None] * offsets @ whitening, False)
        state |= {"axes": axes.T, "spread": spread}
    return state


def score(state: State, inputs: Embedding) -> np.ndarray:
    def of_block(block: np.ndarray) -> np.ndarray:
        points = (block - state["center"]) @ state["whitening"]
        if not (finite := np.isfinite(squared_norms(points))).all():
            return np.where(finite, 0, np.nan)  # for the caller to name the row
        distances, nearest = state["means"].search(points, [1])
        if "axes" not in state:
            return np.square(distances[:, 0], dtype=np.float64)
        along, means = points @ state["axes"], state["means"].rows[nearest[:, 0]] @ state["axes"]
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


def _whitening(covariance: np.ndarray) -> np.ndarray:
    return linalg.lapack.dtrtri(linalg.cholesky(covariance, check_finite=False))[0]
