"""What a detector keeps of its held-out rows' classes, to compare a batch with."""

from typing import Any

import numpy as np

from latent_ood.detectors.parts import Baseline
from latent_ood.embedding import Embedding
from latent_ood.kernels.arrays import Array, namespace
from latent_ood.kernels.compiling import compiled
from latent_ood.kernels.moments import class_means
from latent_ood.kernels.rows import sampled_rows, squared_norms, unit_rows

_CLUSTERS = 16
_ROWS_A_CENTRE = 100


def baseline_of(
    reference: Embedding, held_out: Embedding, labels: np.ndarray | None, names: Any, **facts: bool
) -> Baseline:
    """`labels` are the held-out rows' places among the `names`, or -1."""
    may_lack_logits = reference.head is None and "features" in reference.matrices()  # a batch may
    centres, centre_names = _centres(reference) if may_lack_logits else (None, None)
    return Baseline(
        predicted=np.asarray(held_out.need("logits")).argmax(1) if held_out.has_logits else None,
        nearest=None if centres is None else nearest_centres(held_out.features, centres),
        centres=centres,
        centre_names=centre_names,
        labels=labels,
        label_names=None if labels is None else np.asarray(names),
        **facts,
    )


def nearest_centres(features: Array, centres: np.ndarray) -> np.ndarray:
    return np.asarray(_nearest_to_directions(features, centres), int)


@compiled
def _nearest_to_directions(features: Array, centres: Array) -> Array:
    return _closeness(unit_rows(features), centres).argmax(1)


def _closeness(rows: Array, centres: Array) -> Array:
    return rows @ centres.T - squared_norms(centres) / 2


def _centres(reference: Embedding) -> tuple[np.ndarray, np.ndarray | None]:
    """The means of the reference's classes, with their names. Without labels, clusters stand in for classes."""
    chosen = np.arange(len(reference))
    if reference.labels is not None and reference.unlabelled is not None:
        chosen = chosen[~reference.unlabelled]
    if reference.labels is not None and 1 < (count := len(np.unique(reference.labels[chosen]))) <= len(chosen) / 2:
        chosen = chosen[sampled_rows(len(chosen), _ROWS_A_CENTRE * max(count, _CLUSTERS))]
        names, numbers = np.unique(reference.labels[chosen], return_inverse=True)
        return np.asarray(_mean_directions(reference.features, chosen, classes=numbers.tobytes()), np.float32), names
    chosen = np.random.RandomState(0).permutation(len(reference))[: _ROWS_A_CENTRE * _CLUSTERS]
    centres, have_rows = map(np.asarray, _clusters(reference.features, chosen))
    return centres[have_rows], None


@compiled
def _mean_directions(features: Array, chosen: Array, *, classes: bytes) -> Array:
    """Classes decide shapes, so they come as bytes, which `jit` can compare."""
    return class_means(unit_rows(features[chosen]), np.frombuffer(classes, np.intp))[2]


@compiled
def _clusters(features: Array, chosen: Array) -> tuple[Array, Array]:
    """Lloyd's k-means, of directions: the centres, and whether each has kept any row."""
    xp, rows = namespace(features), unit_rows(features[chosen]).astype(np.float32)
    centres = rows[:_CLUSTERS]
    sizes = xp.ones(len(centres), np.float32)
    for _ in range(8):
        nearest = xp.where(sizes > 0, _closeness(rows, centres), -xp.inf).argmax(1)
        members = xp.eye(len(centres), dtype=np.float32)[nearest]
        sizes = members.sum(0)
        centres = members.T @ rows / xp.maximum(sizes, 1)[:, None]
    return centres, sizes > 0
