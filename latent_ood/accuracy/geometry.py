"""The default estimate: a few small networks that weigh the statistics of `evidence`.

`scripts/fit_estimator.py` fits their weights, on other classifiers under other shifts.
"""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from latent_ood.accuracy.batch import Batch, Estimate
from latent_ood.accuracy.evidence import Evidence, gather
from latent_ood.accuracy.familiar import drawn_to_source_accuracy

WEIGHTS = Path(__file__).with_name("geometry.npz")


def forward(weights: dict[str, Any], statistics: Any, pooled: Callable[[Any], Any]) -> tuple[Any, Any, Any]:
    """Each predicted class's precision; then, repeated for each, the accuracy and how far below and above it may be.

    `pooled` replaces each class's row by the share-weighted mean of its batch. The arrays are NumPy's or JAX's.
    """
    xp = statistics.__array_namespace__()

    def layer(name: str, *inputs: Any) -> Any:
        return xp.concat(inputs, axis=-1) @ weights[f"{name}/kernel"] + weights[f"{name}/bias"]

    def sigmoid(x: Any) -> Any:
        return (1 + xp.tanh(x / 2)) / 2

    inputs = xp.clip((statistics - weights["mean"]) / weights["deviation"], -4, 4)
    first = xp.maximum(layer("first", inputs, pooled(inputs)), 0)
    second = xp.maximum(layer("second", first, pooled(first)), 0)
    precision = sigmoid(layer("precision", second, inputs))
    margins = sigmoid(layer("margins", xp.maximum(layer("doubt", pooled(second), pooled(first)), 0)))
    return precision[:, 0], pooled(precision)[:, 0], margins


def weigh(stored: dict[str, np.ndarray], evidence: Evidence) -> tuple[float, float, float]:
    """The accuracy, and its margins below and above."""

    def pooled(rows: np.ndarray) -> np.ndarray:
        return np.broadcast_to(evidence.shares @ rows, rows.shape)

    members = ({name: array[member] for name, array in stored.items()} for member in range(len(stored["mean"])))
    _, values, margins = zip(*(forward(weights, evidence.statistics, pooled) for weights in members), strict=True)
    value, doubt = np.mean(values, 0)[0], np.std(values, 0)[0]
    # Where the networks disagree, the batch is unlike those that they were fitted on.
    below, above = np.hypot(np.mean(margins, 0)[0], 1.645 * doubt)
    return float(value), float(below), float(above)


@functools.cache
def _stored() -> tuple[dict[str, np.ndarray], float]:
    with np.load(WEIGHTS) as file:
        return {name: file[name].astype(np.float32) for name in file if name != "widening"}, float(file["widening"])


def geometry(batch: Batch) -> Estimate:
    """The networks' estimate and interval, checked against the source's accuracy where the batch is like it."""
    stored, widening = _stored()
    value, below, above = weigh(stored, gather(batch))
    chance = 1.645 * math.sqrt(value * (1 - value) / batch.logits.shape[1])  # which matters in a small batch
    below, above = (max(widening * margin, chance) for margin in (below, above))
    return drawn_to_source_accuracy(Estimate(value, max(0.0, value - below), min(1.0, value + above)), batch)
