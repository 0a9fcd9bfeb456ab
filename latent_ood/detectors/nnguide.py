"""Nearest-neighbour guidance (Park et al. 2023): confidence, times similarity to the k most similar confident rows.

Confidence is the log-sum-exp of the logits, and similarity is the cosine times the reference row's confidence.
"""

from latent_ood.detectors.common import State, log_sum_exp
from latent_ood.embedding import Embedding
from latent_ood.kernels.arrays import Array, namespace
from latent_ood.kernels.knn import Index, checked_ranks
from latent_ood.kernels.rows import map_rows, squared_norms, unit_rows

NEEDS_RAW_LOGITS = True
REMEMBERS = "directions"


def fit(reference: Embedding, *, k: int = 10) -> State:
    [k] = checked_ranks([k], len(reference))
    confidence, rows = map_rows(log_sum_exp, reference.need("logits")), unit_rows(reference.need("features"))
    xp = namespace(rows, confidence)
    top = xp.where(confidence.any(), xp.abs(confidence).max(), 1)
    rows *= (confidence / top)[:, None]
    # One more column brings every row to length 1, so that the largest inner products are the nearest neighbours.
    bank = map_rows(lambda x: xp.column_stack([x, xp.sqrt(xp.maximum(1 - squared_norms(x), 0))]), rows)
    return State(bank=Index(bank), top=top, k=k)


def score(state: State, inputs: Embedding) -> Array:
    xp = namespace(inputs.need("features"))
    queries = map_rows(lambda x: xp.pad(unit_rows(x), ((0, 0), (0, 1))), inputs.need("features"))
    distances, _ = state["bank"].search(queries, range(1, state["k"] + 1))
    guidance = state["top"] * (squared_norms(queries) + 1 - xp.square(distances).mean(1, float)) / 2
    return -guidance * map_rows(log_sum_exp, inputs.need("logits"))
