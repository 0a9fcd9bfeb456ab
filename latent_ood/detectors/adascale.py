"""AdaSCALE (Regmi 2025): `scale`, with a quantile for each row that falls as the row gets less stable.

`embed(images, perturbed=True)` gives the features of each image after a small perturbation. A row's instability is
10 times the shift of its largest 1% of features, plus the perturbed values of its largest 5%. Its rank among the
reference's sets the quantile, from `high` for the most stable to `low`. With r the positive features' sum over that of
those above the quantile, the score is the energy of the features times exp(r), or with `on_logits`, of the logits
times r².
"""

import numpy as np

from latent_ood.detectors.common import State, log_sum_exp, option, switch
from latent_ood.embedding import PERTURBED, Embedding
from latent_ood.errors import InputError
from latent_ood.kernels.arrays import Array, namespace
from latent_ood.kernels.rows import map_rows, sampled_rows

NEEDS_PERTURBED = True

_MOST_ROWS = 5000  # that a row is ranked among


def fit(reference: Embedding, *, low: float = 0.6, high: float = 0.65, on_logits: bool = False) -> State:
    """The default quantiles are the mildest that the author tries. Higher ones fail on some networks."""
    width, (rows, moved) = len(reference.need("head").weights), _matrices(reference)
    if option("low", low, 0, 1) > option("high", high, 0, 1):
        raise InputError(f"low must be at most high, {high}, not {low}")
    xp, chosen = namespace(rows, moved), sampled_rows(len(reference), _MOST_ROWS)
    known = map_rows(lambda x, other: _instability(x, other, xp.sort(x, 1)), rows, chosen, beside=[moved], width=width)
    # By rank: how many features lie below the quantile.
    smaller = np.round(width * np.linspace(high, low, len(chosen) + 1)).clip(0, width - 1).astype(np.int32)
    return State(instabilities=xp.sort(known), smaller=smaller, on_logits=switch("on_logits", on_logits))


def score(state: State, inputs: Embedding) -> Array:
    head, (rows, perturbed) = inputs.need("head"), _matrices(inputs)
    xp, width = namespace(rows, perturbed), len(head.weights)

    def of_block(block: Array, moved: Array) -> Array:
        ordered = xp.sort(block, 1)
        ranks = xp.searchsorted(state["instabilities"], _instability(block, moved, ordered), "right")
        positive, is_large = xp.maximum(ordered, 0), xp.arange(width) >= xp.asarray(state["smaller"])[ranks, None]
        largest = (positive * is_large).sum(1)
        ratio = xp.where(largest > 0, positive.sum(1) / xp.where(largest > 0, largest, 1), 1)[:, None]
        if state["on_logits"]:
            return -log_sum_exp(ratio**2 * head(block))
        return -log_sum_exp(xp.exp(ratio) * (block @ head.weights) + head.bias)

    return map_rows(of_block, rows, least=256, beside=[perturbed], width=max(head.weights.shape))


def _matrices(record: Embedding) -> tuple[Array, Array]:
    rows, moved = record.need("features"), record.layers.get(PERTURBED)
    if moved is None:
        raise InputError(
            "adascale needs the features of perturbed images too: give images and a model, "
            "or what `embed(images, perturbed=True)` returns"
        )
    if moved.shape != rows.shape:
        raise InputError(f"the {PERTURBED} features are {moved.shape[1]} wide, and the features {rows.shape[1]}")
    return rows, moved


def _instability(rows: Array, moved: Array, ordered: Array) -> Array:
    shift = _sum_at_largest(abs(moved - rows), rows, ordered, percent=1)
    return 10 * shift + _sum_at_largest(namespace(moved).maximum(moved, 0), rows, ordered, percent=5)


def _sum_at_largest(values: Array, rows: Array, ordered: Array, percent: int) -> Array:
    """Where each row is largest. Features that tie for the last places share them, so no device's sort decides."""
    count = max(1, rows.shape[1] * percent // 100)
    last = ordered[:, -count, None]
    ties, places = rows == last, (ordered[:, -count:] == last).sum(1)
    return (values * (rows > last)).sum(1) + (values * ties).sum(1) * (places / ties.sum(1)).astype(values.dtype)
