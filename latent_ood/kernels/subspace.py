"""A direction for each class, and the angle from a point to the nearest of them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from latent_ood.kernels.rows import class_members, unit_rows, zero_padded

_BLOCK_VALUES = 2**24
_HIGHEST = lax.Precision.HIGHEST


def class_directions(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each class's first right singular vector, from its raw, uncentred rows: [classes, width], in sorted order."""
    *_, members = class_members(labels)
    directions = np.empty((len(members), features.shape[1]), np.float32)
    # Classes of similar size share a batch, padded with zero rows, which change no singular vector.
    heights = 2 ** np.ceil(np.log2([len(rows) for rows in members])).astype(int)
    for height in np.unique(heights):
        alike, most = np.flatnonzero(heights == height), max(1, _BLOCK_VALUES // (height * features.shape[1]))
        for batch in np.split(alike, range(most, len(alike), most)):
            stacked = np.zeros((len(batch), height, features.shape[1]), np.float32)
            for matrix, label in zip(stacked, batch, strict=True):
                rows = features[members[label]]
                matrix[: len(rows)] = rows / (np.abs(rows).max() or 1)
            directions[batch] = _first_singular_vectors(stacked)
    return unit_rows(directions)


@jax.jit
@jax.vmap
def _first_singular_vectors(rows: Float[Array, "n d"]) -> Float[Array, " d"]:
    """Up to scale, from the smaller of the two Gram matrices."""
    if rows.shape[0] >= rows.shape[1]:
        return jnp.linalg.eigh(jnp.matmul(rows.T, rows, precision=_HIGHEST))[1][:, -1]
    left = jnp.linalg.eigh(jnp.matmul(rows, rows.T, precision=_HIGHEST))[1][:, -1]
    return jnp.matmul(left, rows, precision=_HIGHEST)


def spectral_discrepancy(features: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Equation 2 of Saha et al.: the smallest angle to any direction, in radians. A zero row is at π/2."""
    on_device, units = jax.device_put(directions), unit_rows(features)
    size = 64 if len(units) <= 256 else 1024  # two shapes, so that it seldom compiles
    batches = (zero_padded(units[start : start + size], size) for start in range(0, max(len(units), 1), size))
    return np.concatenate([_smallest_angle(batch, on_device) for batch in batches])[: len(units)]


@jax.jit
def _smallest_angle(units: Float[Array, "n d"], directions: Float[Array, "c d"]) -> Float[Array, " n"]:
    # Near zero, arccos loses half the digits. So the closest few are measured by what is left of the point.
    cosines = jnp.matmul(units, directions.T, precision=_HIGHEST)
    _, nearest = lax.top_k(jnp.abs(cosines), min(2, len(directions)))
    along = jnp.take_along_axis(cosines, nearest, 1)
    across = jnp.linalg.norm(units[:, None] - along[..., None] * directions[nearest], axis=-1)
    return jnp.where(units.any(1), jnp.arctan2(across, jnp.abs(along)).min(1), jnp.pi / 2)
