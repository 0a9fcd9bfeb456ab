"""Rectified activations (Sun et al. 2021): the energy, after clipping features at a quantile of the reference's."""

import numpy as np

from latent_ood.detectors.common import State, log_sum_exp, option
from latent_ood.embedding import Embedding
from latent_ood.kernels.rows import map_rows

_MOST_VALUES = 2**25  # beyond it, evenly spaced rows give the quantile


def fit(reference: Embedding, *, quantile: float = 0.9) -> State:
    reference.need("head")
    rows = reference.need("features")
    values = rows[:: -(-rows.size // _MOST_VALUES)].flatten()
    rank = int(option("quantile", quantile, 0, 1) * (len(values) - 1))
    values.sort()  # `partition` is several times slower when most values are 0
    return {"ceiling": np.array(values[rank])}


def score(state: State, inputs: Embedding) -> np.ndarray:
    head = inputs.need("head")
    return -map_rows(lambda x: log_sum_exp(head(np.minimum(x, state["ceiling"]))), inputs.need("features"), least=512)
