"""Convolution on a CPU, for images whose last axis is the batch.

Few channels leave a CPU's vector units half empty, and a batch does not. One tile of every image is then a plain slice,
and small enough to stay in cache from its first transform to its last.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from latent_ood.kernels.winograd import TILE, minimal_filter, transform

_FEWEST_IMAGES = 8


def suits(count: int) -> bool:
    """Whether that many images are convolved faster with the batch last."""
    return jax.default_backend() == "cpu" and count >= _FEWEST_IMAGES


class _Windows(NamedTuple):
    """Each tile's place along one axis. A window never leaves the image: at an edge, its matrix does the padding."""

    starts: np.ndarray  # [tiles]
    matrices: np.ndarray  # [tiles, products, pixels of a window]


class _Axis(NamedTuple):
    read: _Windows
    taps: np.ndarray  # [products, size of the kernel]
    write: _Windows
    length: int  # of the result


def _windows(phases: list[tuple[np.ndarray, int]], spacing: int, tiles: int, length: int) -> _Windows:
    """A phase is a matrix, and the first of the pixels, `spacing` apart, that it meets in the first tile."""
    first = min(start for _, start in phases)
    width = min(max(max(start + spacing * (m.shape[1] - 1) for m, start in phases) + 1 - first, spacing * TILE), length)
    origins = spacing * TILE * np.arange(tiles)
    starts = np.clip(origins + first, 0, length - width)
    pixels = (starts - origins)[:, None, None] + np.arange(width)
    parts = [m @ (start + spacing * np.arange(m.shape[1])[:, None] == pixels) for m, start in phases]
    return _Windows(starts.astype(np.int32), np.concatenate(parts, 1))


def _axis(length: int, size: int, stride: int, padding: tuple[int, int], backward: bool) -> _Axis:
    """A strided filter is a sum of plain ones, each on every `stride`-th tap and pixel."""
    outputs = (length + sum(padding) - size) // stride + 1
    reads, taps, writes = [], [], []
    for phase in range(min(stride, size)):
        own, first = np.eye(size)[phase::stride], phase - padding[0]
        plain = minimal_filter(len(own))
        taps.append(plain.taps @ (own[::-1] if backward else own))
        reads.append((plain.read, 1 - len(own) - first // stride if backward else first))
        writes.append((plain.write.T, first % stride if backward else 0))
    sides = [(stride, length), (1, outputs)]
    (read_spacing, read_length), (write_spacing, write_length) = sides[::-1] if backward else sides
    tiles = -(-write_length // (write_spacing * TILE))
    read, write = (
        _windows(reads, read_spacing, tiles, read_length),
        _windows(writes, write_spacing, tiles, write_length),
    )
    return _Axis(read, np.concatenate(taps), write, write_length)


def _sweep(axes: list[_Axis], source: Array, kernel: Array, partner: Array | None = None) -> tuple[Array, Array]:
    """Filters `source`. Also returns the gradient for `kernel` of the result's inner product with `partner`."""
    (down, across), (_, _, outputs, _), count = axes, kernel.shape, source.shape[-1]
    wide = jnp.promote_types(source.dtype, jnp.float32)
    taps = [axis.taps.astype(wide) for axis in axes]
    weights = transform(kernel.astype(wide), *taps)

    def place(index: Array, windows: list[_Windows]) -> tuple[list[Array], list[Array]]:
        tiles = list(zip(windows, (lax.div(index, columns), lax.rem(index, columns)), strict=True))
        corner = [jnp.asarray(each.starts)[tile] for each, tile in tiles] + [np.int32(0)] * 2
        return corner, [jnp.asarray(each.matrices, wide)[tile] for each, tile in tiles]

    def transformed(images: Array, corner: list[Array], matrices: list[Array]) -> Array:
        shape = (*(matrix.shape[1] for matrix in matrices), *images.shape[2:])
        return transform(lax.dynamic_slice(images, corner, shape, allow_negative_indices=False).astype(wide), *matrices)

    def add_tile(totals: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], None]:
        result, weights_grad = totals
        inputs = transformed(source, *place(index, [down.read, across.read]))
        corner, matrices = place(index, [down.write, across.write])
        if partner is not None:
            weights_grad += jnp.einsum("abon,abcn->aboc", transformed(partner, corner, matrices), inputs)
        tile = transform(weights @ inputs, *(matrix.T for matrix in matrices)).astype(result.dtype)
        return (lax.dynamic_update_slice(result, tile, corner, allow_negative_indices=False), weights_grad), None

    columns = np.int32(len(across.read.starts))
    # Any value will do. XLA would share an array of zeros among all layers, and copy it for each.
    empty = jnp.full((down.length, across.length, outputs, count), source[0, 0, 0, 0]), jnp.zeros_like(weights)
    # Last tile first: where it overhangs the image, its window is moved onto its neighbour's, which must overwrite it.
    (result, weights_grad), _ = lax.scan(
        add_tile, empty, np.arange(len(down.read.starts) * columns, dtype=np.int32)[::-1]
    )
    return result, transform(weights_grad, *(matrix.T for matrix in taps)).astype(kernel.dtype)


def _axes(x: Array, kernel: Array, stride: int, backward: bool) -> list[_Axis]:
    paddings = lax.padtype_to_pads(x.shape[:2], kernel.shape[:2], (stride, stride), "SAME")
    return [_axis(x.shape[i], kernel.shape[i], stride, paddings[i], backward) for i in range(2)]


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve(x: Float[Array, "h w c n"], kernel: Float[Array, "k k c o"], stride: int) -> Float[Array, "h2 w2 o n"]:
    """Pads as Keras' "same" does. A kernel has up to three taps for each step of the stride."""
    return _forward(x, kernel, stride)


@partial(jax.jit, static_argnums=2)  # layers of one shape are then traced once
def _forward(x: Array, kernel: Array, stride: int) -> Array:
    return _sweep(_axes(x, kernel, stride, False), x, kernel.swapaxes(2, 3))[0]


@partial(jax.jit, static_argnums=0)
def _backward(stride: int, inputs: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    # The gradient for `x` is a convolution of `grad`, so one transform of `grad` serves both gradients.
    x, kernel = inputs
    return _sweep(_axes(x, kernel, stride, True), grad, kernel, partner=x)


convolve.defvjp(lambda x, kernel, stride: (_forward(x, kernel, stride), (x, kernel)), _backward)
