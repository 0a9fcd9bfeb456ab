"""A batch that cannot be told from its source needs no fitted networks: each class is as accurate as it is there."""

import numpy as np

from latent_ood.accuracy.batch import Batch, Estimate
from latent_ood.accuracy.geometry import geometry, reach
from latent_ood.accuracy.sides import Side, Sides, prepared
from latent_ood.kernels.rows import squared_norms

_LEVEL = 0.05  # of the test, over all its summaries
_COORDINATES = 8


def geometry_unless_unshifted(batch: Batch) -> Estimate:
    """The networks' estimate, or `if_unshifted` where that holds and its interval is the narrower."""
    sides = prepared(batch)
    found = (each for each in (geometry(sides), if_unshifted(sides)) if each)
    return min(found, key=lambda each: (each.high or 0) - (each.low or 0))


def if_unshifted(sides: Sides) -> Estimate | None:
    """The source's accuracy in the batch's mix of classes, unless a Kolmogorov-Smirnov test tells the two apart.

    The interval is the sampling error. Below, it also allows the test's gap: that share of rows may be foreign.
    """
    count, weights = len(sides.batch.points), sides.source.members.sum(1, float)
    summaries = np.hstack([_summaries(sides.batch), _summaries(sides.source)])
    order, steps = summaries.argsort(1), np.concatenate([np.full(count, 1 / count), -weights / weights.sum()])
    untied = np.diff(np.take_along_axis(summaries, order, 1), append=np.inf) > 0
    gap, size = np.abs(steps[order].cumsum(1)[untied]).max(), 1 / (1 / count + 1 / weights.sum())
    if 2 * len(summaries) * np.exp(-2 * size * gap**2) < _LEVEL:
        return None
    value = np.average(sides.source.predictions == sides.labels, weights=weights)
    chance = reach(np.array([value]), np.zeros((1, 2)), np.array([size]))[0, 0]
    return Estimate(*np.clip([value, value - chance - gap, value + chance], 0, 1).tolist())


def _summaries(side: Side) -> np.ndarray:
    """[summaries, rows]: the top logit and its lead, two lengths, and the coordinates of most spread."""
    second, first = np.partition(side.logits, -2)[:, -2:].T
    return np.vstack([first, first - second, side.lengths, squared_norms(side.points), side.points.T[-_COORDINATES:]])
