"""A direction for each class, and the angle from a point to the nearest of them."""

import numpy as np

from latent_ood.kernels.arrays import Array, full_precision, namespace, repeated_while, root
from latent_ood.kernels.knn.select import largest
from latent_ood.kernels.rows import class_members, magnitudes, map_rows, squared_norms, unit_rows

_BLOCK_VALUES = 2**24
_MOST_SQUARINGS = 40


def class_directions(features: Array, labels: np.ndarray) -> Array:
    """Each class's first right singular vector, from its raw, uncentred rows: [classes, width], in sorted order."""
    xp, (*_, members) = namespace(features), class_members(labels)
    sizes, batches, directions = np.array([len(rows) for rows in members]), [], []
    # Classes of similar size share a batch, padded with zero rows, which change no singular vector.
    for level in np.unique(levels := np.ceil(np.log2(sizes))):
        alike = np.flatnonzero(levels == level)
        most = max(1, _BLOCK_VALUES // (sizes[alike].max() * features.shape[1]))
        batches += np.split(alike, range(most, len(alike), most))
    for batch in batches:
        height = sizes[batch].max()
        rows = features[np.stack([np.resize(members[label], height) for label in batch])]
        rows *= (np.arange(height) < sizes[batch, None])[..., None]
        rows /= magnitudes(rows.reshape(len(batch), -1))[..., None]
        directions.append(_first_singular_vectors(rows))
    return unit_rows(xp.concat(directions)[np.argsort(np.concatenate(batches))])


def _first_singular_vectors(rows: Array) -> Array:
    """Of a stack of matrices, up to scale, from the smaller of the two Gram matrices."""
    with full_precision(rows):
        if rows.shape[1] >= rows.shape[2]:
            return _first_eigenvectors(rows.mT @ rows)
        return (_first_eigenvectors(rows @ rows.mT)[:, None] @ rows)[:, 0]


def _first_eigenvectors(grams: Array) -> Array:
    """Up to scale. Each matrix is squared until one eigenvalue is all but its whole trace, which takes a few products.

    Eigenvalues that `_MOST_SQUARINGS` do not part are equal within rounding, and any mix of their vectors will do.
    """
    xp = namespace(grams)

    def with_unit_trace(powers: Array) -> Array:
        traces = xp.linalg.trace(powers)[:, None, None]
        return powers / xp.where(traces > 0, traces, 1)

    def are_mixed(powers: Array) -> Array:
        return (xp.linalg.trace(powers) - squared_norms(powers).sum(1) > 1e-3).any()

    _, powers = repeated_while(
        lambda last: (last[0] < _MOST_SQUARINGS) & are_mixed(last[1]),
        lambda last: (last[0] + 1, with_unit_trace(last[1] @ last[1])),
        (0, with_unit_trace(grams)),
    )
    vectors = xp.take_along_axis(powers, xp.linalg.diagonal(powers).argmax(1)[:, None, None], 2)
    for _ in range(4):  # each leaves a thousandth of the other vectors' part
        vectors = powers @ vectors
    return vectors[..., 0]


def spectral_discrepancy(features: Array, directions: Array) -> Array:
    """Equation 2 of Saha et al.: the smallest angle to any direction, in radians. A zero row is at π/2."""
    xp = namespace(features, directions)

    def of_block(block: Array) -> Array:
        # Near zero, arccos loses half the digits. So the closest two are measured by what is left of the point.
        units = unit_rows(block)
        cosines = units @ directions.T
        _, nearest = largest(xp.abs(cosines), min(2, len(directions)))
        along = xp.take_along_axis(cosines, nearest, 1)
        across = root(squared_norms(units[:, None] - along[..., None] * xp.take(directions, nearest, 0)))
        return xp.arctan2(xp.where(along == 0, 1, across), xp.abs(along)).min(1)

    with full_precision(features, directions):
        return map_rows(of_block, features, least=128)
