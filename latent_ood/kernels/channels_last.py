"""Between images with their channels last and Winograd's tiles, on a CPU.

Each axis of a transform is one loop, which XLA vectorises with its slicing and reordering. That is quicker than
gathering the tiles for a matrix product. The barriers keep XLA from merging the loops, which would repeat their work.
"""

import operator
from collections.abc import Sequence
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from latent_ood.kernels.fusion import stored
from latent_ood.kernels.winograd import TILE


def to_tiles(matrix: np.ndarray, x: Float[Array, "n h w c"]) -> Float[Array, "a a tiles c"]:
    """Applies `matrix` down and across each tile, with as much of a margin as it has columns for."""
    (count, height, width, channels), (products, window) = x.shape, matrix.shape
    margin, down, across = (window - TILE) // 2, -(-height // TILE), -(-width // TILE)

    def padding(side: int, values: int = 1) -> tuple[int, int]:
        return values * margin, values * (-side % TILE + -margin % TILE)

    # Rows are flat wherever they can be, for long inner loops.
    rows = stored(x).reshape(count, height, -1).astype(jnp.promote_types(x.dtype, jnp.float32))
    rows = stored(jnp.pad(rows, ((0, 0), padding(height), padding(width, channels))))
    rows = rows.reshape(count, -1, TILE, rows.shape[2])
    rows = _mixed(matrix, [rows[:, i // TILE : i // TILE + down, i % TILE] for i in range(window)], 2)
    rows = stored(rows).reshape(count * down, products, -1, TILE, channels).swapaxes(0, 1)
    tiles = _mixed(matrix, [rows[:, :, i // TILE : i // TILE + across, i % TILE] for i in range(window)], 1)
    return stored(tiles).reshape(products, products, -1, channels)


def from_tiles(matrix: np.ndarray, tiles: Float[Array, "a a tiles o"], like: Array) -> Float[Array, "n h w o"]:
    """Applies `matrix` down and across each tile, and joins them to images of the size and type of `like`."""
    (count, height, width, _), (products, _, _, channels) = like.shape, tiles.shape
    across = -(-width // TILE)
    rows = _mixed(matrix, list(stored(tiles).reshape(products, products, -1, across * channels)), 2)
    # No barrier follows, so that a bias and an activation join this loop.
    pixels = _mixed(matrix, list(stored(rows).reshape(products, -1, across, channels)), 2)
    return pixels.reshape(count, -1, across * TILE, channels)[:, :height, :width].astype(like.dtype)


def _mixed(matrix: np.ndarray, parts: Sequence[Array], axis: int) -> Array:
    """A sum of `parts` for each row of `matrix`, along a new axis."""
    columns = matrix.astype(parts[0].dtype).T.reshape(len(parts), -1, *[1] * (parts[0].ndim - axis))
    return reduce(operator.add, (x * jnp.expand_dims(part, axis) for x, part in zip(columns, parts, strict=True)))
