"""One layer's reference rows, whitened, and four distances from them.

Rows are scaled to unit length and centred. They are then whitened by the within-class covariance plus its mean
variance, which damps the directions in which a class varies anyway.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from latent_ood.kernels.arrays import Array, cholesky_inverse, namespace, root, times_upper, with_diagonal
from latent_ood.kernels.knn import Index
from latent_ood.kernels.moments import class_means, scatter
from latent_ood.kernels.rows import lengths, map_rows, sampled_rows, squared_norms, unit_rows

_MOST_ROWS = 10_000  # for the covariance
_LEAST = 1e-5  # a smaller distance between unit rows is rounding


def fit(rows: np.ndarray, classes: np.ndarray) -> dict[str, Any]:
    units = unit_rows(rows)
    _, index, means = class_means(units, classes)
    sample = sampled_rows(len(rows), _MOST_ROWS) if len(rows) > _MOST_ROWS else slice(None)
    space = {"center": np.bincount(index) / len(rows) @ means} | _whitening(units[sample], means, index[sample])
    points, means = (map_rows(lambda block: _whitened(space, block), x, least=512) for x in (units, means))
    return space | {"lengths": map_rows(lengths, points), "directions": Index(unit_rows(points)), "means": means}


def log_distances(space: Mapping[str, Any], rows: Array) -> tuple[Array, Array]:
    """[n, 4], and the number of each row's nearest reference, which is the one at the least angle.

    The four are the distance and the angle (as a chord) to that row, and the least of each to a class's mean.
    """
    points = map_rows(lambda block: _whitened(space, unit_rows(block)), rows, least=512)
    xp, directions = namespace(points), unit_rows(points)
    angle, nearest = (x[:, 0] for x in space["directions"].search(directions, [1]))
    own, theirs = root(squared_norms(points)), xp.asarray(space["lengths"])[nearest]
    to_row = (own - theirs) ** 2 + own * theirs * angle**2, angle**2  # the law of cosines, which saves a search
    to_classes = _to_nearest(points, space["means"]), _to_nearest(directions, unit_rows(space["means"]))
    squares = xp.stack([*to_row, *to_classes], 1)
    return xp.log(xp.maximum(squares.astype(float), _LEAST**2)) / 2, nearest


def _whitening(rows: np.ndarray, means: np.ndarray, index: np.ndarray) -> dict[str, np.ndarray]:
    """Any W with W W' = (I + C / its mean variance)⁻¹ gives the same distances, and Cholesky's is the quickest."""
    count, width = rows.shape
    if count >= width:
        covariance = scatter(rows, means, index)[0]
        covariance /= np.maximum(np.trace(covariance), _LEAST**2) / width
        return {"whitening": cholesky_inverse(with_diagonal(covariance, 1)).astype(np.float32)}
    # With few rows R, W = I - R' L'⁻¹ (L + I)⁻¹ R, where L L' = I + R R' (Andrews 1968).
    residuals = (rows - means[index]).astype(np.float32)
    residuals /= np.sqrt(np.maximum(squared_norms(residuals).sum(), _LEAST**2) / width)
    lower = np.linalg.cholesky(np.eye(count) + residuals @ residuals.T)
    return {"residuals": residuals, "damping": np.linalg.inv((lower + np.eye(count)) @ lower.T).astype(np.float32)}


def _whitened(space: Mapping[str, Any], units: Array) -> Array:
    offsets = (units - space["center"]).astype(np.float32)
    if "whitening" in space:
        return times_upper(offsets, space["whitening"])
    return offsets - offsets @ space["residuals"].T @ space["damping"] @ space["residuals"]


def _to_nearest(points: Array, means: Array) -> Array:
    """The squared distance."""
    halves = squared_norms(means) / 2
    return map_rows(lambda block: squared_norms(block - means[(block @ means.T - halves).argmax(1)]), points, least=256)
