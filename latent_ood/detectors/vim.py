"""Virtual-logit matching (Wang et al. 2022): what lies outside the principal subspace, less the energy."""

import numpy as np

from latent_ood.detectors.common import State, by_class, log_sum_exp, option
from latent_ood.embedding import Embedding
from latent_ood.kernels.arrays import Array, cholesky_inverse, namespace, resolution, root, transposed
from latent_ood.kernels.moments import is_wide, mean_row, scatter, typical_size
from latent_ood.kernels.principal import eigenpairs
from latent_ood.kernels.rows import map_rows, squared_norms
from latent_ood.parallel import plain_blas

REMEMBERS = "directions"


def fit(reference: Embedding, *, dimension: int | None = None) -> State:
    """The subspace's `dimension` is by default half the width, or half the rows if they are fewer."""
    head, rows = reference.need("head"), reference.need("features")
    xp, most, unit = namespace(rows), min(rows.shape), typical_size(rows)
    dimension = most // 2 if dimension is None else option("dimension", dimension, 0, most, whole=True)
    with plain_blas():
        origin, mean = _origin(head.weights.astype(float), head.bias), mean_row(rows)
    state = State(origin=origin.astype(rows.dtype))
    if is_wide(rows):
        _, spread, axes = xp.linalg.svd((rows.astype(float) - origin) / unit, full_matrices=False)
        state["inside"], total = axes[:dimension].T.astype(rows.dtype), squared_norms(spread) / len(rows)
    else:
        covariance, offset = scatter(rows, mean, unit=unit)[0], (mean - origin) / unit
        axes = eigenpairs(covariance, lambda x: xp.arange(len(x)) >= dimension, rows.dtype, offset)[1]
        state["outside"] = transposed(axes[dimension:])
        total = covariance.trace() + squared_norms(offset)
    logit, residual = map_rows(
        lambda x: xp.column_stack([by_class(head(x)).max(1), _residual(state, x)]), rows, least=512
    ).mean(0)
    # A residual at the level of rounding, as from features of low rank, must not be blown up to the logits' size.
    residual = xp.maximum(residual, 1e-4 * unit * xp.sqrt(total))
    return State(state, weight=xp.asarray(abs(logit) / xp.where(residual == 0, 1, residual)))


def score(state: State, inputs: Embedding) -> Array:
    head = inputs.need("head")
    return map_rows(
        lambda x: state["weight"] * _residual(state, x) - log_sum_exp(head(x)), inputs.need("features"), least=512
    )


def _origin(weights: Array, bias: Array) -> Array:
    """The nearest point at which the logits are nearest to 0, from the smaller of the two Gram matrices."""
    if len(weights) < len(bias):
        return -_solved(weights @ weights.T, weights @ bias)
    return -weights @ _solved(weights.T @ weights, bias)


def _solved(gram: Array, target: Array) -> Array:
    """By the pseudo-inverse. The host takes Cholesky's quicker inverse, if the traces prove that to be the same."""
    xp, cutoff = namespace(gram), resolution(gram)
    if xp is np and cutoff * gram.trace() * squared_norms(upper := cholesky_inverse(gram)).sum() < 1:
        return upper @ (target @ upper)
    return xp.linalg.pinv(gram, cutoff, hermitian=True) @ target


def _residual(state: State, rows: Array) -> Array:
    points = rows - state["origin"]
    if "outside" in state:
        return root(squared_norms(points @ state["outside"]))
    return root(squared_norms(points - points @ state["inside"] @ state["inside"].T))
