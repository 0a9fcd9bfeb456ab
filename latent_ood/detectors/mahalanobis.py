"""The squared Mahalanobis distance to the nearest class mean, under one pooled covariance (Lee et al. 2018).

`normalize` scales rows to unit length first (Müller and Hein 2025). `relative` subtracts the distance under one
Gaussian for all classes (Ren et al. 2021). The covariance is shrunk toward its mean variance, by Ledoit and Wolf's
share or `shrinkage`, so that neither few rows, dead units nor the features' scale matter.
"""

import numpy as np

from latent_ood.detectors.common import State, option, switch
from latent_ood.embedding import Embedding
from latent_ood.errors import InputError
from latent_ood.kernels.arrays import Array, cholesky_inverse, namespace, repeated_while
from latent_ood.kernels.moments import class_means, scatter, typical_size
from latent_ood.kernels.rows import map_rows, squared_norms, unit_rows

_LEAST_SHRINKAGE = 1e-6


def fit(
    reference: Embedding, *, normalize: bool = False, relative: bool = False, shrinkage: float | None = None
) -> State:
    """Without labels, all rows are one class."""
    state = State(normalize=switch("normalize", normalize))
    rows = _rows(state, reference)
    labels = reference.need("labels") if switch("relative", relative) else reference.labels
    _, index, means = class_means(rows, np.zeros(len(rows)) if labels is None else labels)
    if relative and len(means) < 2:
        raise InputError("the relative Mahalanobis distance needs at least two classes")
    xp, unit, shares = namespace(rows), typical_size(rows), np.bincount(index) / len(rows)
    center = (shares @ means).astype(rows.dtype)
    within, squares = scatter(rows, means, index, unit)
    offsets = (means - center) / unit
    # Rows that all sit on their class's mean leave only the means to give a scale.
    spreads = xp.asarray([within.trace(), shares @ squared_norms(offsets), xp.square(means / unit).sum(), 1])
    variance = spreads[(spreads != 0).argmax()] / len(within)
    within, squares = within / variance, squares / variance
    share = _ledoit_wolf(within, squares) if shrinkage is None else option("shrinkage", shrinkage, 0, 1)
    whitening = _whitening(within, xp.asarray(share, float)) / xp.sqrt(variance)
    whitened = offsets @ whitening
    state.update(center=center, whitening=(whitening / unit).astype(rows.dtype), means=whitened.astype(rows.dtype))
    if relative:
        # Once whitened, the one Gaussian differs from the classes' only in the span of their means.
        _, spread, axes = xp.linalg.svd(np.sqrt(shares)[:, None] * whitened, full_matrices=False)
        state.update(axes=axes.T.astype(rows.dtype), spread=spread)
    return state


def score(state: State, inputs: Embedding) -> Array:
    half_norms = squared_norms(state["means"]) / 2

    def of_block(block: Array) -> Array:
        points = (block - state["center"]) @ state["whitening"]
        nearest = state["means"][(points @ state["means"].T - half_norms).argmax(1)]
        if "axes" not in state:
            return squared_norms(points - nearest)
        along, means = points @ state["axes"], nearest @ state["axes"]
        return squared_norms(along - means) - squared_norms(along / (1 + state["spread"] ** 2) ** 0.5)

    return map_rows(of_block, _rows(state, inputs), least=1024)


def _rows(state: State, record: Embedding) -> Array:
    return unit_rows(record.need("features")) if state["normalize"] else record.need("features")


def _ledoit_wolf(covariance: Array, squares: Array) -> Array:
    """The covariance's own noise, over its distance from a multiple of the identity."""
    xp, size = namespace(covariance), squared_norms(covariance).sum()
    noise = (xp.square(squares).mean() - size) / len(squares)
    distance = size - covariance.trace() ** 2 / len(covariance)
    return xp.where(distance > 0, xp.clip(noise / distance, _LEAST_SHRINKAGE, 1), 1)


def _whitening(covariance: Array, share: Array) -> Array:
    """For a mean variance of 1. A share below the covariance's rounding is raised until it leaves an inverse."""
    xp = namespace(covariance)

    def attempt(share: Array) -> tuple[Array, Array]:
        return share, cholesky_inverse((1 - share) * covariance + share * xp.eye(len(covariance)))

    return repeated_while(
        lambda last: (last[0] < 1) & xp.isnan(last[1]).any(),
        lambda last: attempt(xp.clip(10 * last[0], xp.finfo(share.dtype).eps, 1)),
        attempt(share),
    )[1]
