"""Deep kNN (Sun et al. 2022): the distance to the k-th nearest reference, between unit-length features."""

import numpy as np

from latent_ood.detectors.common import State
from latent_ood.embedding import Embedding
from latent_ood.kernels.knn import Index, checked_ranks
from latent_ood.kernels.rows import unit_rows


def fit(reference: Embedding, *, k: int = 1) -> State:
    [k] = checked_ranks([k], len(reference))
    return {"reference": Index(unit_rows(reference.need("features"))), "k": np.array(k)}


def search(state: State, inputs: Embedding) -> tuple[np.ndarray, np.ndarray]:
    distances, rows = state["reference"].search(unit_rows(inputs.need("features")), sorted({1, int(state["k"])}))
    return distances[:, -1], rows[:, 0]


def score(state: State, inputs: Embedding) -> np.ndarray:
    return state["reference"].search(unit_rows(inputs.need("features")), [int(state["k"])])[0][:, 0]


def leave_one_out(state: State) -> np.ndarray:
    """Each reference row's score among the others."""
    index = state["reference"]
    [k] = checked_ranks(int(state["k"]), len(index.rows), leave_out=True)
    return index.search(index.rows, [k + 1])[0][:, 0]
