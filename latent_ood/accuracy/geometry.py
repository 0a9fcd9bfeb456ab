"""The default estimate: a few small networks that weigh the statistics of `evidence`.

`scripts/fit_estimator.py` fits them, on other classifiers under other shifts. The file that it writes names the
statistics that they take, and records the run.
"""

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from latent_ood.accuracy.batch import Estimate
from latent_ood.accuracy.evidence import gather
from latent_ood.accuracy.sides import Sides
from latent_ood.kernels.arrays import Array, namespace

WEIGHTS = Path(__file__).with_name("geometry.npz")
_DEVIATIONS = 1.645  # to each side, for 90% of a normal distribution

Weights = Mapping[str, Array]


class Fitted(NamedTuple):
    members: list[Weights]  # a network each
    statistics: list[str]  # the names of their inputs
    widening: float  # of their margins, so that they cover datasets that were left out of the fit
    record: dict[str, object]  # what made them


@functools.cache
def fitted(file: Path = WEIGHTS) -> Fitted:
    """The networks in a file of `scripts/fit_estimator.py`, by default the shipped one."""
    with np.load(file) as stored:
        arrays = dict(stored)
    description = json.loads(arrays.pop("description").tobytes())
    return Fitted([dict(zip(arrays, each, strict=True)) for each in zip(*arrays.values(), strict=True)], **description)


def forward(
    weights: Weights, statistics: Array, mean: Callable[[Array], Array], owners: Array
) -> tuple[Array, Array, Array]:
    """Each predicted class's precision; each batch's accuracy; and [batches, 2], how far below and above it may be.

    The rows are predicted classes, and `owners` numbers their batches. `mean` gives each batch's share-weighted mean
    of its rows.
    """
    xp = namespace(statistics, *weights.values())

    def layer(name: str, rows: Array) -> Array:
        return rows @ weights[f"{name}/kernel"] + weights[f"{name}/bias"]

    def in_context(name: str, rows: Array) -> Array:
        return xp.maximum(layer(name, rows) + layer(f"{name}_context", mean(rows))[owners], 0)

    def sigmoid(x: Array) -> Array:
        return (1 + xp.tanh(x / 2)) / 2

    inputs = xp.clip((statistics - weights["mean"]) / weights["deviation"], -4, 4)
    both = xp.concat([in_context("second", in_context("first", inputs)), inputs], axis=1)
    precisions = sigmoid(layer("precision", both))
    margins = sigmoid(layer("margins", xp.maximum(layer("doubt", mean(both)), 0)))
    return precisions[:, 0], mean(precisions)[:, 0], margins


def reach(value: Array, margins: Array, size: Array) -> Array:
    """[batches, 2]: the margins, as shares of the way to 0 and to 1, joined with the sampling error of `size` rows."""
    xp, smoothed = namespace(value, margins), (value * size + 1) / (size + 2)
    chance = _DEVIATIONS * xp.sqrt(smoothed * (1 - smoothed) / size)
    return xp.hypot(margins * xp.stack([value, 1 - value], 1), chance[:, None])


def pooled(values: Array, margins: Array) -> tuple[Array, Array]:
    """Of several networks, along the first axis. Where they disagree, a batch is unlike those of their fit."""
    value = np.mean(values, 0, float)
    doubt = _DEVIATIONS * np.std(values, 0)[:, None] / np.maximum(np.stack([value, 1 - value], 1), 1e-6)
    return value, np.hypot(np.mean(margins, 0), doubt)


def geometry(sides: Sides) -> Estimate:
    """The shipped networks' estimate, with its 90% interval."""
    members, names, widening, _ = fitted()
    _, statistics, shares, size = gather(sides, names)
    outputs = (forward(weights, statistics, lambda rows: shares[None] @ rows, np.zeros(1, int)) for weights in members)
    _, values, margins = zip(*outputs, strict=True)
    value, margin = pooled(values, margins)
    [[below, above]] = reach(value, widening * margin, np.array([size]))
    return Estimate(*np.clip(value + np.array([0, -below, above]), 0, 1).tolist())
