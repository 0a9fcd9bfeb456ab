"""Rectified activations (Sun et al. 2021): the energy, after clipping features at a quantile of the reference's."""

from latent_ood.detectors.common import State, log_sum_exp, option
from latent_ood.embedding import Embedding
from latent_ood.kernels.arrays import Array, namespace
from latent_ood.kernels.distribution import ranked_value
from latent_ood.kernels.rows import map_rows

_MOST_VALUES = 2**25  # beyond it, evenly spaced rows give the quantile


def fit(reference: Embedding, *, quantile: float = 0.9) -> State:
    reference.need("head")
    rows = reference.need("features")
    xp, sample = namespace(rows), rows[:: -(-rows.size // _MOST_VALUES)]
    rank = int(option("quantile", quantile, 0, 1) * (sample.size - 1))
    return State(ceiling=xp.asarray(ranked_value(sample, rank)))


def score(state: State, inputs: Embedding) -> Array:
    head, rows = inputs.need("head"), inputs.need("features")
    return -map_rows(lambda x: log_sum_exp(head(namespace(x).minimum(x, state["ceiling"]))), rows, least=512)
