"""Telling which rows are equal, by hashes."""

from functools import cache

import numpy as np

from latent_ood.kernels.arrays import Array, namespace
from latent_ood.kernels.compiling import compiled
from latent_ood.kernels.rows import map_rows

_GLANCED_COLUMNS = 16  # side by side, they are about one cache line


def row_identities(*matrices: Array) -> list[np.ndarray]:
    """A number for each row. Rows that are equal, in the narrowest of the types, share one; others all but never."""
    dtype = min((rows.dtype for rows in matrices), key=lambda dtype: dtype.itemsize)

    def hashed(rows: Array) -> np.ndarray:
        bits = (np.asarray(rows, dtype, order="C") + 0).view(np.uint32)  # adding 0 joins 0 and -0
        return np.einsum("ij,j->i", bits, _odd_factors(bits.shape[1]))

    # A few columns tell most rows apart, and only the rest are read whole.
    parts = [np.array(map_rows(_glanced, rows, least=2**13), order="C").view(np.uint64)[:, 0] for rows in matrices]
    ordered = np.sort(np.concatenate(parts))
    if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        for rows, part in zip(matrices, parts, strict=True):
            alike = np.flatnonzero(np.isin(part, repeated))
            part[alike] = map_rows(hashed, rows, alike)
    return parts


@compiled
def _glanced(rows: Array) -> Array:
    """Two 32-bit hashes of the middle columns, as a device has no wider numbers."""
    xp, start = namespace(rows), max(0, rows.shape[1] - _GLANCED_COLUMNS) // 2
    with np.errstate(over="ignore"):
        bits = rows[:, start : start + _GLANCED_COLUMNS].astype(np.float32).view(np.uint32) << 1  # without the sign
    factors = _odd_factors(2 * bits.shape[1]).astype(np.uint32).reshape(2, -1)
    return xp.stack([xp.einsum("ij,j->i", bits, own) for own in factors], 1)


@cache
def _odd_factors(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1, 2**63, count, np.uint64) | np.uint64(1)
