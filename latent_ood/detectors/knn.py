"""Deep kNN (Sun et al. 2022): the distance to the k-th nearest reference, between unit-length features.

A zero row has no direction, so it counts as at right angles to every other row. Left at the origin, one such reference
would cap every score at 1.
"""

import numpy as np

from latent_ood.detectors.common import State
from latent_ood.embedding import Embedding
from latent_ood.kernels.knn import Index, checked_ranks
from latent_ood.kernels.rows import squared_norms, unit_rows


def fit(reference: Embedding, *, k: int = 1) -> State:
    [k] = checked_ranks([k], len(reference))
    rows = unit_rows(reference.need("features"))
    zeros = np.flatnonzero(squared_norms(rows) == 0)
    rows[zeros, 0] = 3  # beyond the reach of any unit row
    return {"reference": Index(rows), "k": np.array(k), "zeros": np.array(len(zeros))}


def search(state: State, inputs: Embedding) -> tuple[np.ndarray, np.ndarray]:
    return _search(state, inputs, sorted({1, int(state["k"])}))


def score(state: State, inputs: Embedding) -> np.ndarray:
    return _search(state, inputs, [int(state["k"])])[0]


def _search(state: State, inputs: Embedding, ranks: list[int]) -> tuple[np.ndarray, np.ndarray]:
    queries = unit_rows(inputs.need("features"))
    distances, rows = state["reference"].search(queries, ranks)
    scores = np.minimum(distances[:, -1], 2)
    scores[squared_norms(queries) == 0] = 0 if state["zeros"] >= state["k"] else np.sqrt(2)
    return scores, rows[:, 0]


def leave_one_out(state: State) -> np.ndarray:
    """Each reference row's score among the others."""
    index = state["reference"]
    [k] = checked_ranks(int(state["k"]), len(index.rows), leave_out=True)
    return index.search(index.rows, [k + 1])[0][:, 0]
