"""Winograd's algorithm a tile at a time, for images whose last axis is the batch.

One tile of every image is then a plain slice, and small enough to stay in cache from its first transform to its last.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from latent_ood.kernels.fusion import stored
from latent_ood.kernels.winograd import TILE, minimal_filter

Images = Float[Array, "parts h w c n"]  # the parts are this device's halves of the batch, of n images each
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
    paddings = lax.padtype_to_pads(x.shape[1:3], (size, size), (stride, stride), "SAME")
    return [_axis(length, size, stride, pad, backward) for length, (pad, _) in zip(x.shape[1:3], paddings, strict=True)]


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
    # The last tile comes first: if it overhangs, its window is moved onto its neighbour's, which must overwrite it.
    origins, all_met = np.roll(np.arange(0, length, spacing * TILE), 1), np.concatenate(met)
    width = min(int(np.ptp(all_met)) + 1, length)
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
    (down, across), (parts, *_, count), channels = axes, like.shape, kernel.shape[2]
    taps, columns = [jnp.asarray(axis.taps, kernel.dtype) for axis in axes], np.int32(len(across.read.starts))
    weights = _transform(lax.collapse(kernel, 2), taps, kernel.shape[3])

    def place(part: Array, index: Array, windows: list[_Windows]) -> tuple[list[Array], list[Array], Cut]:
        tiles = list(zip(windows, (lax.div(index, columns), lax.rem(index, columns)), strict=True))
        corner: list[Array] = [part, *(jnp.asarray(each.starts)[tile] for each, tile in tiles), jnp.int32(0)]

        def cut(images: Images) -> Tile:
            shape = (1, *(each.matrices.shape[2] for each in windows), images.shape[3] * count)
            window = lax.dynamic_slice(lax.collapse(images, 3), corner, shape, allow_negative_indices=False)
            return window[0].astype(kernel.dtype)

        return corner, [_pick(each.matrices.astype(kernel.dtype), tile) for each, tile in tiles], cut

    def add_tile(part: Array, totals: tuple[Array, ...], index: Array) -> tuple[tuple[Array, ...], None]:
        result, plain, weighted, weights_grad = totals
        _, matrices, cut = place(part, index, [down.read, across.read])
        inputs = _transform(source(cut), matrices, count)
        corner, matrices, cut = place(part, index, [down.write, across.write])
        if partner:
            weights_grad += jnp.einsum("abon,abcn->aboc", _transform(partner(cut), matrices, count), inputs)
        products = lax.collapse(stored(weights @ inputs), 2)
        tile, factor = map(stored, finish(cut, _both_axes(products, [matrix.T for matrix in matrices])))
        result = lax.dynamic_update_slice(result, tile[None].astype(like.dtype), corner, allow_negative_indices=False)
        return (result, _add_pixels(plain, tile), _add_pixels(weighted, tile, factor), weights_grad), None

    def add_part(result: Array, part: Array) -> tuple[Array, tuple[Array, Array]]:
        totals = result, *[jnp.zeros(channels * count, kernel.dtype)] * 2, jnp.zeros_like(weights)
        indices = jnp.arange(len(down.read.starts) * columns, dtype=np.int32)
        (result, *sums, weights_grad), _ = lax.scan(partial(add_tile, part), totals, indices)
        kernel_grad = _transform(lax.collapse(weights_grad, 2), [matrix.T for matrix in taps], kernel.shape[3])
        return result, (jnp.stack(sums).reshape(2, channels, count), kernel_grad)

    # Any value will do. XLA would share an array of zeros among all layers, and copy it for each.
    result = jnp.full((parts, down.write.length, across.write.length, channels * count), like[0, 0, 0, 0, 0])
    result, of_parts = lax.scan(add_part, result, jnp.arange(parts, dtype=np.int32))
    return result.reshape(*result.shape[:3], channels, count), *of_parts


def _both_axes(tile: Tile, matrices: list[Array]) -> Tile:
    """Each pass is one loop, which finishes with a column of pixels while that is in the nearest cache."""
    for matrix in matrices:
        tile = stored(tile)
        terms = [matrix[:, row, None] * tile[row][:, None] for row in range(len(tile))]
        tile = sum(terms[1:], terms[0])
    return stored(tile)


def _transform(tile: Tile, matrices: list[Array], last: int) -> Array:
    """With each pixel's values as a matrix, of `last` columns."""
    tile = _both_axes(tile, matrices)
    return tile.reshape(*tile.shape[:2], -1, last)


def pixel_sums(x: Images, factor: Images) -> Float[Array, "parts 2 c n"]:
    """Without and with the factor, in an order that does not depend on the number of parts, as XLA's own would."""
    pixels, wide = x.shape[1] * x.shape[2], jnp.promote_types(x.dtype, jnp.float32)
    runs = [each.reshape(len(x), -1, 1, math.gcd(pixels, 4), x.shape[3] * x.shape[4]) for each in (x, factor)]

    def of_part(part: Array) -> Array:
        def add(index: Array, totals: list[Array]) -> list[Array]:
            tile, factor = (each[part, index].astype(wide) for each in runs)
            return [_add_pixels(totals[0], tile), _add_pixels(totals[1], tile, factor)]

        sums = lax.fori_loop(0, runs[0].shape[1], add, [jnp.zeros(runs[0].shape[4], wide)] * 2)
        return jnp.stack(sums).reshape(2, *x.shape[3:])

    return lax.map(of_part, np.arange(len(x)))


def _add_pixels(total: Array, tile: Tile, factor: Tile | None = None) -> Array:
    for place in np.ndindex(tile.shape[:2]):
        total += tile[place] if factor is None else tile[place] * factor[place]
    return total


def _pick(table: np.ndarray, index: Array) -> Array:
    return jnp.asarray(table[0]) if (table == table[0]).all() else jnp.asarray(table)[index]
