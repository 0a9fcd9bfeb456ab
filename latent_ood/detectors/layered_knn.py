"""kNN distances in several layers of a network, multiplied.

A fine-tuned latent separates the known classes but forgets what they have in common; a frozen middle stage remembers
it. In each layer, the directions in which a class varies are damped first, so that distance measures what is new.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from latent_ood.embedding import Embedding
from latent_ood.errors import InputError
from latent_ood.kernels.knn import checked_ranks, kth_neighbor_distance
from latent_ood.kernels.rows import unit_rows

# The latent's log distances spread about twice as widely as the frozen stage's, so this gives them an equal say.
_DEFAULT_LAYERS = {"features": 1.0, "frozen_stage3": 2.0}


def fit(
    reference: Embedding, *, layers: Mapping[str, float] | Sequence[str] = _DEFAULT_LAYERS, k: int = 1
) -> dict[str, np.ndarray]:
    """`layers` maps names to their weights in the geometric mean. Without labels, all rows are one class."""
    weights = layers if isinstance(layers, Mapping) else dict.fromkeys(np.atleast_1d(layers).tolist(), 1.0)
    if not weights or not all(0 < weight < np.inf for weight in weights.values()):
        raise InputError(f"layers must name at least one layer, each with a weight above 0, not {layers!r}")
    [k] = checked_ranks([k], len(reference))
    labels = np.zeros(len(reference)) if reference.labels is None else reference.labels
    state = {"k": np.array(k), "layers": np.array(list(weights)), "weights": np.array(list(weights.values()), float)}
    for name in weights:
        rows = unit_rows(reference.need(name).astype(np.float64))
        state[f"{name}/mean"] = rows.mean(0)
        state[f"{name}/basis"], state[f"{name}/damping"] = _within_class_whitening(rows, labels)
        state[f"{name}/reference"] = _whitened(state, name, reference)
    return state


def score(state: dict[str, np.ndarray], inputs: Embedding) -> np.ndarray:
    product = np.ones(len(inputs))
    for name, weight in zip(state["layers"].tolist(), state["weights"] / state["weights"].sum(), strict=True):
        product *= (
            kth_neighbor_distance(_whitened(state, name, inputs), state[f"{name}/reference"], int(state["k"])) ** weight
        )
    return product


def _within_class_whitening(rows: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The axes of the pooled covariance, and how much of each to remove. Its mean variance is the shrinkage."""
    _, index, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    sums = np.zeros((len(sizes), rows.shape[1]))
    np.add.at(sums, index, rows)
    _, spread, basis = np.linalg.svd(rows - (sums / sizes[:, None])[index], full_matrices=False)
    shrinkage = max(np.square(spread).sum() / rows.shape[1], 1e-20)  # identical rows leave nothing to damp
    return basis, 1 - np.sqrt(shrinkage / (np.square(spread) + shrinkage))


def _whitened(state: dict[str, np.ndarray], name: str, inputs: Embedding) -> np.ndarray:
    rows, basis = unit_rows(inputs.need(name).astype(np.float64)) - state[f"{name}/mean"], state[f"{name}/basis"]
    return unit_rows(rows - (rows @ basis.T * state[f"{name}/damping"]) @ basis).astype(np.float32)
