"""Deep kNN (Sun et al. 2022): the distance to the k-th nearest reference, between unit-length features."""

import numpy as np

from latent_ood.embedding import Embedding
from latent_ood.kernels.knn import checked_ranks, kth_neighbor_distance
from latent_ood.kernels.rows import unit_rows


def fit(reference: Embedding, *, k: int = 1) -> dict[str, np.ndarray]:
    [k] = checked_ranks([k], len(reference))
    return {"reference": unit_rows(reference.features), "k": np.array(k)}


def score(state: dict[str, np.ndarray], inputs: Embedding) -> np.ndarray:
    return kth_neighbor_distance(unit_rows(inputs.features), state["reference"], int(state["k"]))
