"""The squared Mahalanobis distance to the nearest class mean, under one pooled covariance (Lee et al. 2018).

`normalize` scales rows to unit length first (Müller and Hein 2025). `relative` subtracts the distance under one
Gaussian for all classes (Ren et al. 2021). Each column is measured in its own spread, so its unit does not matter;
normalized rows share one unit. The covariance is then shrunk toward its mean variance, by Ledoit and Wolf's share or
`shrinkage`, so that few rows and dead units do not matter either.
"""

import numpy as np

from latent_ood.detectors.common import State, option, switch
from latent_ood.embedding import Embedding
from latent_ood.errors import InputError
from latent_ood.kernels.arrays import (
    Array,
    cholesky_inverse,
    namespace,
    repeated_while,
    resolution,
    times_upper,
    with_diagonal,
)
from latent_ood.kernels.moments import class_means, column_spreads, is_wide, scatter
from latent_ood.kernels.rows import map_rows, squared_norms, unit_rows

REMEMBERS = "columns"

_LEAST_SHRINKAGE = 1e-6


def fit(
    reference: Embedding, *, normalize: bool = False, relative: bool = False, shrinkage: float | None = None
) -> State:
    """Without labels, all rows are one class."""
    state, reference = State(normalize=switch("normalize", normalize)), reference.labelled()
    rows = _rows(state, reference)
    labels = reference.need("labels") if switch("relative", relative) else reference.labels
    xp, (count, width), wide = namespace(rows), rows.shape, is_wide(rows)
    _, index, means = class_means(rows, np.zeros(count) if labels is None else labels)
    if relative and len(means) < 2:
        raise InputError("the relative Mahalanobis distance needs at least two classes")
    units, shares = _units(rows, means, index, normalize), np.bincount(index) / count
    if wide:
        residuals = (rows - means[index]) / units
        _, spread, basis = xp.linalg.svd(residuals, full_matrices=False)
        covariance, squares = spread**2 / count, squared_norms(residuals)  # along the basis, and 0 across it
    else:
        covariance, squares = scatter(rows, means, index, units)
    variance = xp.where(squares.mean() > 1e-6, squares.mean() / width, 1)  # or every row sits on its class's mean
    covariance, squares = covariance / variance, squares / variance
    share = _ledoit_wolf(covariance, squares, width) if shrinkage is None else option("shrinkage", shrinkage, 0, 1)
    share, units = xp.asarray(share, float), units * xp.sqrt(variance)
    if wide:
        share = xp.maximum(share, _LEAST_SHRINKAGE)
        damping = 1 - xp.sqrt(share / ((1 - share) * covariance + share))
        whitening = {"gains": 1 / (units * xp.sqrt(share)), "basis": basis, "damping": damping}
    else:
        whitening = {"whitening": _whitening(covariance, share) / units[:, None]}
    center = (shares @ means).astype(rows.dtype)
    whitened = _whitened(whitening, means - center)
    state.update({name: x.astype(rows.dtype) for name, x in whitening.items()})
    state.update(center=center, means=whitened.astype(rows.dtype))
    if relative:
        # Once whitened, the one Gaussian differs from the classes' only in the span of their means.
        _, spread, axes = xp.linalg.svd(np.sqrt(shares)[:, None] * whitened, full_matrices=False)
        state.update(axes=axes.T.astype(rows.dtype), spread=spread)
    return state


def score(state: State, inputs: Embedding) -> Array:
    half_norms = squared_norms(state["means"]) / 2

    def of_block(block: Array) -> Array:
        points = _whitened(state, block - state["center"])
        nearest = state["means"][(points @ state["means"].T - half_norms).argmax(1)]
        if "axes" not in state:
            return squared_norms(points - nearest)
        along, means = points @ state["axes"], nearest @ state["axes"]
        return squared_norms(along - means) - squared_norms(along / (1 + state["spread"] ** 2) ** 0.5)

    return map_rows(of_block, _rows(state, inputs), least=1024 if "whitening" in state else 64)


def _rows(state: State, record: Embedding) -> Array:
    return unit_rows(record.need("features")) if state["normalize"] else record.need("features")


def _units(rows: Array, means: Array, index: np.ndarray, are_shared: bool) -> Array:
    """Of each column. One that is always 0 shows no unit, and takes the others' median."""
    xp, spreads = namespace(rows), column_spreads(rows, means, index)
    # A column that no class varies in must not magnify the rounding of the means.
    spreads = xp.maximum(spreads, xp.maximum(1e-3 * xp.ptp(means, 0), resolution(rows) * xp.abs(means).max(0)))
    median = xp.sort(spreads)[-1 - xp.count_nonzero(spreads) // 2]
    return xp.where((spreads == 0) | are_shared, xp.where(median > 0, median, 1), spreads)


def _whitened(whitening: dict[str, Array], offsets: Array) -> Array:
    if "whitening" in whitening:
        return times_upper(offsets, whitening["whitening"])
    points = offsets * whitening["gains"]
    return points - (points @ whitening["basis"].T * whitening["damping"]) @ whitening["basis"]


def _ledoit_wolf(covariance: Array, squares: Array, width: int) -> Array:
    """The covariance's own noise, over its distance from a multiple of the identity. Its eigenvalues will do for it."""
    xp, size = namespace(covariance), squared_norms(covariance).sum()
    noise, distance = (xp.square(squares).mean() - size) / len(squares), size - squares.mean() ** 2 / width
    return xp.where(distance > 0, xp.clip(noise / distance, _LEAST_SHRINKAGE, 1), 1)


def _whitening(covariance: Array, share: Array) -> Array:
    """For a mean variance of 1. A share below the covariance's rounding is raised until it leaves an inverse."""
    xp = namespace(covariance)

    def attempt(share: Array) -> tuple[Array, Array]:
        return share, cholesky_inverse(with_diagonal((1 - share) * covariance, share))

    return repeated_while(
        lambda last: (last[0] < 1) & xp.isnan(last[1].diagonal()).any(),
        lambda last: attempt(xp.clip(10 * last[0], xp.finfo(share.dtype).eps, 1)),
        attempt(share),
    )[1]
