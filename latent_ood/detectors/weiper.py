"""WeiPer+KLD (Granz et al. 2024): how far the histograms of a row's values lie from the reference's mean histograms.

One histogram is of the features. The other is of the logits under `repeats` copies of the head, in each of which every
class's weights are moved at random by `distance` times their length. The score is the first's symmetric KL divergence,
plus `logit_weight` times the second's, less `msp_weight` times the copies' mean largest probability.
"""

from collections.abc import Callable

import numpy as np

from latent_ood.detectors.common import State, option
from latent_ood.embedding import Embedding, Head
from latent_ood.kernels.arrays import Array, namespace
from latent_ood.kernels.distribution import row_histograms
from latent_ood.kernels.rows import lengths, map_rows, sampled_rows, unit_rows

_BINS, _WINDOW = 100, 20  # a row's histograms are smoothed over the window
_FLOORS = np.float32([[0.01], [0.025]])  # added to every bin, of the features and of the logits
_MOST_LOGITS = 10_000  # of all copies together, unless `repeats` is given
_MOST_ROWS = 2048  # that set the bins and the mean histograms


def fit(
    reference: Embedding,
    *,
    repeats: int | None = None,
    distance: float = 2.1,
    logit_weight: float = 1,
    msp_weight: float = 1,
) -> State:
    """`repeats` is by default 100, or as many as give 10,000 logits if that is fewer."""
    head, rows = reference.need("head"), reference.need("features")
    xp, (width, classes), rows = namespace(rows), head.weights.shape, rows[sampled_rows(len(rows), _MOST_ROWS)]
    repeats = int(np.clip(_MOST_LOGITS // classes, 1, 100)) if repeats is None else repeats
    repeats, distance = option("repeats", repeats, 0, whole=True), float(option("distance", distance, 0))
    directions = unit_rows(np.random.default_rng(0).standard_normal((classes * repeats, width), np.float32))
    weights = head.weights.T[:, None]
    moved = weights + distance * lengths(weights)[..., None] * directions.reshape(classes, repeats, width)
    state = State(
        weights=moved.reshape(-1, width).T.astype(rows.dtype), bias=head.bias.repeat(repeats).astype(rows.dtype)
    )
    state.update(logit_weight=option("logit_weight", logit_weight, 0), msp_weight=option("msp_weight", msp_weight, 0))

    def extremes(*values: Array) -> Array:
        return xp.stack([xp.stack([x.min(1), x.max(1)], 1) for x in values], 1)

    found = _in_blocks(extremes, state, rows)
    low, span = found.min((0, 2)), xp.ptp(found, (0, 2))
    step = xp.where(span > 0, span, 1) / _BINS
    state.update(first=low + step / 2, step=step)
    usual = _in_blocks(lambda *values: _histograms(state, values), state, rows).mean(0)
    return State(state, usual=_floored(usual))


def score(state: State, inputs: Embedding) -> Array:
    xp, classes = namespace(rows := inputs.need("features")), len(inputs.need("head").bias)
    smoothing = _moving_average()

    def of_block(*values: Array) -> Array:
        own = _floored((_histograms(state, values).reshape(-1, _BINS) @ smoothing).reshape(-1, 2, _BINS))
        of_features, of_logits = ((own - state["usual"]) * xp.log(own / state["usual"])).sum(2).T
        logits = values[1].reshape(len(own), classes, len(state["bias"]) // classes)
        confidence = (1 / xp.exp(logits - logits.max(1, keepdims=True)).sum(1)).mean(1)
        return of_features + state["logit_weight"] * of_logits - state["msp_weight"] * confidence

    return _in_blocks(of_block, state, rows)


def _in_blocks(function: Callable[[Array, Array], Array], state: State, rows: Array) -> Array:
    """Of the features and all copies' logits. The product takes many rows, and the function as few as fit the cache."""
    head, width = Head(state["weights"], state["bias"]), max(state["weights"].shape)
    return map_rows(lambda x: map_rows(function, x, beside=[head(x)], width=width), rows, least=512, width=width)


def _histograms(state: State, values: tuple[Array, ...]) -> Array:
    """[rows, 2, bins]"""
    places = ((x - first) / step for x, first, step in zip(values, state["first"], state["step"], strict=True))
    return namespace(*values).stack([row_histograms(x, _BINS) for x in places], 1)


def _floored(histograms: Array) -> Array:
    raised = histograms + _FLOORS
    return raised / raised.sum(-1, keepdims=True)


def _moving_average() -> np.ndarray:
    """As a matrix. Beyond the ends, the last bin repeats."""
    sources = np.arange(_BINS) + np.arange(_WINDOW)[:, None] - (_WINDOW - 1) // 2
    return np.eye(_BINS, dtype=np.float32)[sources.clip(0, _BINS - 1)].mean(0).T
