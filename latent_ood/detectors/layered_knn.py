"""kNN distances in several layers of a network, multiplied.

A fine-tuned latent separates the known classes but forgets what they have in common; a frozen middle stage remembers
it. In each layer, the directions in which a class varies are damped first, so that distance measures what is new.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from latent_ood.detectors.common import State, inner_layers, natural_order, option
from latent_ood.embedding import PERTURBED, Embedding
from latent_ood.errors import InputError
from latent_ood.kernels.arrays import Array, namespace, root
from latent_ood.kernels.knn import Index, checked_ranks
from latent_ood.kernels.moments import class_means, is_wide, scatter
from latent_ood.kernels.rows import map_rows, unit_rows

REMEMBERS = "directions"


def fit(reference: Embedding, *, layers: Mapping[str, float] | Sequence[str] | None = None, k: int = 1) -> State:
    """`layers` maps names to their weights in the geometric mean. Without labels, all rows are one class."""
    layers = _default_layers(reference) if layers is None else layers
    weights = layers if isinstance(layers, Mapping) else dict.fromkeys(np.atleast_1d(layers).tolist(), 1.0)
    if not weights:
        raise InputError("layers must name at least one layer")
    [k] = checked_ranks([k], len(reference))
    labelled = reference.labelled()
    labels = np.zeros(len(labelled)) if labelled.labels is None else labelled.labels
    state = State(k=k, layers=tuple(weights))
    state["weights"] = np.array([option("a layer's weight", weight, 0) for weight in weights.values()])
    for name in weights:
        rows = unit_rows(labelled.need(name))
        state[f"{name}/mean"] = rows.mean(0, float)
        state[f"{name}/basis"], state[f"{name}/damping"] = _within_class_whitening(rows, labels)
        state[f"{name}/reference"] = Index(_whitened(state, name, reference))
    return state


def chosen_by_values(reference: Embedding, options: Mapping[str, object]) -> dict[str, object]:
    """Defaults that a compiled `fit` could not work out, since it cannot compare layers."""
    return {"layers": _default_layers(reference)} if options.get("layers") is None else {}


def _default_layers(reference: Embedding) -> dict[str, float]:
    """The features, and the last layer before them. Of numbered stages, the last is taken to be the features' own."""
    if not (names := [name for name in reference.layers if name != PERTURBED]):
        raise InputError("layered_knn needs a network's inner layers: give images and --model, or what `embed` returns")
    stages = sorted((name for name in names if name.startswith("stage")), key=natural_order)
    last = stages[-2] if len(stages) > 1 else (inner_layers(reference) or names)[-1]
    middle = "frozen_stage3" if "frozen_stage3" in names else last
    # The latent's log distances spread about twice as widely as the frozen stage's, so this gives them an equal say.
    return {"features": 1.0, middle: 2.0}


def search(state: State, inputs: Embedding) -> tuple[Array, Array]:
    """The nearest row is that of the first layer."""
    product, nearest = 1, []
    for name, weight in zip(state["layers"], state["weights"] / state["weights"].sum(), strict=True):
        distances, rows = state[f"{name}/reference"].search(_whitened(state, name, inputs), sorted({1, state["k"]}))
        product *= root(distances[:, -1], weight)
        nearest.append(rows[:, 0])
    return product, nearest[0]


def score(state: State, inputs: Embedding) -> Array:
    return search(state, inputs)[0]


def _within_class_whitening(rows: Array, labels: np.ndarray) -> tuple[Array, Array]:
    """The axes of the pooled covariance, and how much of each to remove. Its mean variance is the shrinkage."""
    xp, (_, index, means) = namespace(rows), class_means(rows, labels)
    if is_wide(rows):
        _, spread, basis = xp.linalg.svd(rows - means[index], full_matrices=False)
        variances = xp.square(spread)
    else:
        variances, axes = xp.linalg.eigh(scatter(rows, means, index)[0])
        basis = axes.T
    shrinkage = xp.maximum(variances.sum() / rows.shape[1], 1e-20)  # identical rows leave nothing to damp
    return basis, 1 - xp.sqrt(shrinkage / (xp.maximum(variances, 0) + shrinkage))


def _whitened(state: State, name: str, inputs: Embedding) -> Array:
    given, basis, damping = inputs.need(name), state[f"{name}/basis"], state[f"{name}/damping"]
    (count, width), depth = given.shape, len(basis)
    # For many rows, making one matrix of the two takes fewer multiplications than it saves.
    removal = (basis.T * damping) @ basis if count * (2 * depth - width) > depth * width else None

    def of_block(block: Array) -> Array:
        rows = unit_rows(block.astype(float)) - state[f"{name}/mean"]
        removed = (rows @ basis.T * damping) @ basis if removal is None else rows @ removal
        return unit_rows(rows - removed).astype(np.float32)

    return map_rows(of_block, given, least=512)
