"""Deep kNN (Sun et al. 2022): the distance to the k-th nearest reference, between unit-length features.

A zero row has no direction, so it counts as at right angles to every other row. Left at the origin, one such reference
would cap every score at 1.
"""

import numpy as np

from latent_ood.detectors.common import State
from latent_ood.embedding import Embedding
from latent_ood.kernels.arrays import Array, namespace, updated
from latent_ood.kernels.knn import Index, checked_ranks
from latent_ood.kernels.rows import squared_norms, unit_rows

REMEMBERS = "directions"


def fit(reference: Embedding, *, k: int = 1) -> State:
    [k] = checked_ranks([k], len(reference))
    rows = unit_rows(reference.need("features"))
    is_zero = squared_norms(rows) == 0
    rows = updated(rows, np.s_[:, 0], namespace(rows).where(is_zero, 3, rows[:, 0]))  # beyond any unit row's reach
    return State(reference=Index(rows), k=k, zeros=is_zero.sum(dtype=float))


def search(state: State, inputs: Embedding) -> tuple[Array, Array]:
    return _search(state, inputs, sorted({1, int(state["k"])}))


def score(state: State, inputs: Embedding) -> Array:
    return _search(state, inputs, [state["k"]])[0]


def _search(state: State, inputs: Embedding, ranks: list[int]) -> tuple[Array, Array]:
    queries = unit_rows(inputs.need("features"))
    distances, rows = state["reference"].search(queries, ranks)
    xp = namespace(distances)
    of_zero = xp.asarray(2**0.5 * (state["zeros"] < state["k"]), distances.dtype)
    return xp.where(squared_norms(queries) == 0, of_zero, xp.minimum(distances[:, -1], 2)), rows[:, 0]


def leave_one_out(state: State) -> Array:
    """Each reference row's score among the others."""
    index = state["reference"]
    [k] = checked_ranks(state["k"], len(index.rows), leave_out=True)
    return index.search(index.rows, [k + 1])[0][:, 0]
