"""Activation scaling (Xu et al. 2024): the energy, after multiplying a row by exp(its sum / that of its largest).

The largest are those above the row's own `quantile`. Where they sum to 0 or less, the ratio is taken as 1.
"""

import numpy as np

from latent_ood.detectors.common import State, log_sum_exp, option
from latent_ood.embedding import Embedding
from latent_ood.kernels.rows import map_rows


def fit(reference: Embedding, *, quantile: float = 0.85) -> State:
    width = len(reference.need("head").weights)
    return {"smaller": np.array(min(width - 1, round(width * float(option("quantile", quantile, 0, 1)))))}


def score(state: State, inputs: Embedding) -> np.ndarray:
    head, smaller = inputs.need("head"), int(state["smaller"])

    def of_block(block: np.ndarray) -> np.ndarray:
        largest = np.sort(block, 1)[:, smaller:].sum(1)
        ratio = np.where(largest > 0, block.sum(1) / largest, 1)
        return -log_sum_exp(np.exp(ratio)[:, None] * (block @ head.weights) + head.bias)

    return map_rows(of_block, inputs.need("features"), least=512)
