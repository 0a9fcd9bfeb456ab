"""Winograd's algorithm a tile at a time, for images whose last axis is the batch.

One tile of every image is then a plain slice, and small enough to stay in cache from its first transform to its last.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from latent_ood.kernels.fusion import stored
from latent_ood.kernels.winograd import TILE, minimal_filter, transform

Images = Float[Array, "h w parts c n"]  # the parts are this device's halves of the batch, of n images each
Tile = Float[Array, "rows columns values"]  # a pixel's values are one axis, since XLA's short loops are slow
Cut = Callable[[Images], Tile]  # from whole images to the window at hand


class _Windows(NamedTuple):
    """Each tile's place along one axis. A window never leaves the image: at an edge, its matrix does the padding."""

    starts: np.ndarray  # [tiles]
    matrices: np.ndarray  # [tiles, products, pixels of a window]
    length: int  # of the image


class _Axis(NamedTuple):
    read: _Windows
    taps: np.ndarray  # [products, size of the kernel]
    write: _Windows


def plan(x: Images, size: int, stride: int, backward: bool) -> list[_Axis]:
    """For a convolution of `x` that pads as Keras' "same" does, or for its gradient with respect to `x`."""
    paddings = lax.padtype_to_pads(x.shape[:2], (size, size), (stride, stride), "SAME")
    return [_axis(length, size, stride, pad, backward) for length, (pad, _) in zip(x.shape[:2], paddings, strict=True)]


def _axis(length: int, size: int, stride: int, padding: int, backward: bool) -> _Axis:
    """A strided filter is a sum of plain ones, each on one phase: every `stride`-th tap and input."""
    inputs, taps, outputs = [], [], []
    for phase in range(min(stride, size)):
        own, first = np.eye(size)[phase::stride], phase - padding
        plain = minimal_filter(len(own))
        taps.append(plain.taps @ (own[::-1] if backward else own))
        inputs.append((plain.write.T, first % stride) if backward else (plain.read, first))
        outputs.append((plain.read, 1 - len(own) - first // stride) if backward else (plain.write.T, 0))
    read, write = _windows(inputs, stride, length), _windows(outputs, 1, math.ceil(length / stride))
    return _Axis(write, np.concatenate(taps), read) if backward else _Axis(read, np.concatenate(taps), write)


def _windows(phases: list[tuple[np.ndarray, int]], spacing: int, length: int) -> _Windows:
    """A phase is a matrix, and the first of the pixels, `spacing` apart, that it meets in the first tile."""
    met = [first + spacing * np.arange(matrix.shape[1]) for matrix, first in phases]
    origins, all_met = np.arange(0, length, spacing * TILE), np.concatenate(met)
    width = min(np.ptp(all_met) + 1, length)
    starts = np.clip(origins + all_met.min(), 0, length - width)
    window = (starts - origins)[:, None, None] + np.arange(width)
    matrices = [matrix @ (pixels[:, None] == window) for (matrix, _), pixels in zip(phases, met, strict=True)]
    return _Windows(starts.astype(np.int32), np.concatenate(matrices, 1), length)


def sweep(
    axes: list[_Axis],
    kernel: Float[Array, "k k o c"],
    like: Images,
    source: Callable[[Cut], Tile],
    finish: Callable[[Cut, Tile], tuple[Tile, Tile]],
    partner: Callable[[Cut], Tile] | None = None,
) -> tuple[Images, Float[Array, "parts 2 o n"], Float[Array, "parts k k o c"]]:
    """Filters `source`. `finish` gives each tile as it is to be stored, and a factor for it.

    Returns the images, which have the type and the batch of `like`; their sums without and with the factor; and the
    gradient for `kernel` of the inner product of `partner` with the unfinished tiles.
    """
    (down, across), (_, _, parts, _, count), channels = axes, like.shape, kernel.shape[2]
    taps, columns = [axis.taps.astype(kernel.dtype) for axis in axes], np.int32(len(across.read.starts))
    weights = jnp.repeat(transform(kernel, *taps)[:, :, None], parts, 2)

    def place(index: Array, windows: list[_Windows]) -> tuple[list[Array], list[Array], Cut]:
        tiles = list(zip(windows, (lax.div(index, columns), lax.rem(index, columns)), strict=True))
        corner = [jnp.asarray(each.starts)[tile] for each, tile in tiles] + [np.int32(0)]

        def cut(images: Images) -> Tile:
            images = lax.collapse(images, 2)
            shape = (*(each.matrices.shape[2] for each in windows), images.shape[2])
            return lax.dynamic_slice(images, corner, shape, allow_negative_indices=False).astype(kernel.dtype)

        return corner, [_pick(each.matrices.astype(kernel.dtype), tile) for each, tile in tiles], cut

    def transformed(tile: Tile, matrices: list[Array]) -> Images:
        return transform(tile, *matrices).reshape(*weights.shape[:3], -1, count)

    def add_tile(totals: tuple[Array, ...], index: Array) -> tuple[tuple[Array, ...], None]:
        result, plain, weighted, weights_grad = totals
        _, matrices, cut = place(index, [down.read, across.read])
        inputs = transformed(source(cut), matrices)
        corner, matrices, cut = place(index, [down.write, across.write])
        if partner:
            weights_grad += jnp.einsum("abpon,abpcn->abpoc", transformed(partner(cut), matrices), inputs)
        tile = stored(transform(lax.collapse(stored(weights @ inputs), 2), *(matrix.T for matrix in matrices)))
        tile, factor = map(stored, finish(cut, tile))
        result = lax.dynamic_update_slice(result, tile.astype(like.dtype), corner, allow_negative_indices=False)
        return (result, _add_pixels(plain, tile), _add_pixels(weighted, tile, factor), weights_grad), None

    # Any value will do. XLA would share an array of zeros among all layers, and copy it for each.
    result = jnp.full((down.write.length, across.write.length, parts * channels * count), like[0, 0, 0, 0, 0])
    totals = result, *[jnp.zeros(result.shape[2:], kernel.dtype)] * 2, jnp.zeros_like(weights)
    # Last tile first: where it overhangs the image, its window is moved onto its neighbour's, which must overwrite it.
    order = np.arange(len(down.read.starts) * columns, dtype=np.int32)[::-1]
    (result, *sums, weights_grad), _ = lax.scan(add_tile, totals, order)
    result, *sums = (each.reshape(*each.shape[:-1], parts, channels, count) for each in (result, *sums))
    return result, jnp.stack(sums, 1), jnp.moveaxis(transform(weights_grad, *(matrix.T for matrix in taps)), 2, 0)


def pixel_sums(x: Float[Array, "h w parts c n"], factor: Array) -> Float[Array, "parts 2 c n"]:
    """Without and with the factor, in an order that does not depend on the number of parts, as XLA's own would."""
    pixels, wide = len(x) * x.shape[1], jnp.promote_types(x.dtype, jnp.float32)
    shape = (-1, 1, math.gcd(pixels, 4), x.size // pixels)

    def add(totals: list[Array], tiles: tuple[Tile, Tile]) -> tuple[list[Array], None]:
        tile = tiles[0].astype(wide)
        return [_add_pixels(totals[0], tile), _add_pixels(totals[1], tile, tiles[1])], None

    sums, _ = lax.scan(add, [jnp.zeros(shape[3], wide)] * 2, (x.reshape(shape), factor.reshape(shape)))
    return jnp.stack([each.reshape(x.shape[2:]) for each in sums], 1)


def _add_pixels(total: Array, tile: Tile, factor: Tile | None = None) -> Array:
    for place in np.ndindex(tile.shape[:2]):
        total += tile[place] if factor is None else tile[place] * factor[place]
    return total


def _pick(table: np.ndarray, index: Array) -> Array:
    return jnp.asarray(table[0]) if (table == table[0]).all() else jnp.asarray(table)[index]
