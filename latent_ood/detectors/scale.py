"""Activation scaling (Xu et al. 2024): the energy, after multiplying a row by exp(its sum / that of its largest).

The largest are those above the row's own `quantile`. Where they sum to 0 or less, the ratio is taken as 1.
"""

from latent_ood.detectors.common import State, log_sum_exp, option
from latent_ood.embedding import Embedding
from latent_ood.kernels.arrays import Array, namespace
from latent_ood.kernels.rows import map_rows


def fit(reference: Embedding, *, quantile: float = 0.85) -> State:
    width = len(reference.need("head").weights)
    return State(smaller=min(width - 1, round(width * float(option("quantile", quantile, 0, 1)))))


def score(state: State, inputs: Embedding) -> Array:
    head = inputs.need("head")

    def of_block(block: Array) -> Array:
        xp = namespace(block)
        largest = xp.sort(block, 1)[:, state["smaller"] :].sum(1)
        ratio = xp.where(largest > 0, block.sum(1) / xp.where(largest > 0, largest, 1), 1)
        return -log_sum_exp(xp.exp(ratio)[:, None] * (block @ head.weights) + head.bias)

    return map_rows(of_block, inputs.need("features"), least=512)
