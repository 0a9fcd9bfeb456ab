"""Virtual-logit matching (Wang et al. 2022): what lies outside the principal subspace, less the energy."""

import numpy as np

from latent_ood.detectors.common import State, by_class, log_sum_exp, mean_row, option, scatter
from latent_ood.embedding import Embedding
from latent_ood.kernels.rows import map_rows


def fit(reference: Embedding, *, dimension: int | None = None) -> State:
    """The subspace's `dimension` is by default half the width, or half the rows if they are fewer."""
    head, rows = reference.need("head"), reference.need("features")
    most = min(rows.shape)
    dimension = most // 2 if dimension is None else int(option("dimension", dimension, 0, most, whole=True))
    origin, mean = _origin(head.weights.astype(np.float64), head.bias), mean_row(rows)
    moments = scatter(rows, mean)[0] + np.outer(mean - origin, mean - origin)
    outside = np.linalg.eigh(moments)[1][:, : rows.shape[1] - dimension]
    state = {"origin": origin.astype(rows.dtype), "outside": outside.astype(rows.dtype)}
    logit, residual = map_rows(
        lambda x: np.column_stack([by_class(head(x)).max(1), _residual(state, x)]), rows, least=512
    ).mean(0)
    # A residual at the level of rounding, as from features of low rank, must not be blown up to the logits' size.
    return state | {"weight": np.array(abs(logit) / (max(residual, 1e-4 * np.sqrt(moments.trace())) or 1))}


def score(state: State, inputs: Embedding) -> np.ndarray:
    head = inputs.need("head")
    return map_rows(
        lambda x: state["weight"] * _residual(state, x) - log_sum_exp(head(x)), inputs.need("features"), least=512
    )


def _origin(weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """The nearest point at which the logits are nearest to 0, from the smaller of the two Gram matrices."""
    if len(weights) < len(bias):
        return -np.linalg.pinv(weights @ weights.T, 1e-12, hermitian=True) @ (weights @ bias)
    return -weights @ (np.linalg.pinv(weights.T @ weights, 1e-12, hermitian=True) @ bias)


def _residual(state: State, rows: np.ndarray) -> np.ndarray:
    outside = (rows - state["origin"]) @ state["outside"]
    return np.sqrt(np.vecdot(outside, outside))
