"""Convolution, rearranged where XLA's CPU back end or a GPU's tensor cores are slow at it."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from latent_ood.kernels.folding import folded_kernel, pixels_to_fold
from latent_ood.kernels.winograd import TILE, minimal_filter, transform

# Pixels in a piece of a batch: few enough to stay in cache, and enough for an efficient product.
_PIECE_PIXELS = 1024
_FILTER = minimal_filter(3)

Padding = tuple[tuple[int, int], ...]


def convolve(
    x: Float[Array, "n h w c"], kernel: Float[Array, "k k c o"], stride: int = 1, centered: bool = False
) -> Float[Array, "n h2 w2 o"]:
    """Pads as Keras' "same" does, or with `centered` equally on all sides, as PyTorch does."""
    size, strides = len(kernel), (stride, stride)
    same = lax.padtype_to_pads(x.shape[1:3], (size, size), strides, "SAME")
    padding = ((size // 2, size // 2),) * 2 if centered else tuple(same)
    # Full float32 runs on a GPU's plain cores, where the products with zeros would cost more than they save.
    if jax.default_backend() == "gpu" and (x.dtype != jnp.float32 or not jax.config.jax_default_matmul_precision):
        return _folded(x, kernel, stride, padding)
    if jax.default_backend() != "cpu" or size not in (1, 3):
        return _native(x, kernel, strides, padding)
    return x[:, ::stride, ::stride] @ kernel[0, 0] if size == 1 else _convolve_3x3(x, kernel, stride, padding)


def _native(x: Array, kernel: Array, strides: tuple[int, int], padding: Padding) -> Array:
    return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _folded(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    (count, height, width, _), outputs = x.shape, kernel.shape[-1]
    if (fold := pixels_to_fold(width, stride, outputs)) == 1:
        return _native(x, kernel, (stride, stride), padding)
    banded, along_row = folded_kernel(kernel, fold, stride, padding[1][0])
    y = _native(x.reshape(count, height, width // (fold * stride), -1), banded, (stride, 1), (padding[0], along_row))
    return y.reshape(count, -1, width // stride, outputs)


def transform_kernel(kernel: Float[Array, "3 3 c o"]) -> Float[Array, "6 6 c o"]:
    """For `convolve_transformed`. Weights that do not change need this only once."""
    return _on_both_axes(_FILTER.taps, kernel)


def convolve_transformed(x: Float[Array, "n h w c"], weights: Float[Array, "6 6 c o"]) -> Float[Array, "n h w o"]:
    """At stride 1, by Winograd's algorithm."""
    return _winograd(x, weights)[0]


def _on_both_axes(matrix: np.ndarray, tiles: Array) -> Array:
    wide = jnp.promote_types(tiles.dtype, jnp.float32)
    return transform(tiles.astype(wide), matrix.astype(wide), matrix.astype(wide))


def _rows(x: Array, index: np.ndarray) -> Array:
    """Gathered, since XLA's transpositions are slower."""
    return x.reshape(-1, x.shape[-1]).at[index].get(mode="promise_in_bounds")


def _tiles(x: Array, margin: int) -> Float[Array, "a b tiles c"]:
    x = jnp.pad(x, ((0, 0), *((margin, margin + -side % TILE) for side in x.shape[1:3]), (0, 0)))
    places = np.arange(x.size // x.shape[-1], dtype=np.int32).reshape(x.shape[:3])
    windows = np.lib.stride_tricks.sliding_window_view(places, (TILE + 2 * margin,) * 2, (1, 2))[:, ::TILE, ::TILE]
    return _rows(lax.optimization_barrier(x), windows.transpose(3, 4, 0, 1, 2).reshape(*windows.shape[3:], -1))


def _untiled(tiles: Array, count: int, height: int, width: int) -> Array:
    places = np.arange(tiles.size // tiles.shape[-1], dtype=np.int32).reshape(TILE, TILE, count, -(-height // TILE), -1)
    places = places.transpose(2, 3, 0, 4, 1).reshape(count, TILE * places.shape[3], -1)
    return _rows(tiles, places[:, :height, :width])


def _in_pieces(step: Callable, total: Array, pixels: int, *batches: Array | None) -> tuple[Array, Array]:
    """`lax.scan` over a few images at a time."""
    count = len(batches[0])
    size = max(size for size in range(1, max(1, _PIECE_PIXELS // pixels) + 1) if count % size == 0)
    return lax.scan(step, total, jax.tree.map(lambda x: x.reshape(count // size, size, *x.shape[1:]), batches))


@jax.jit  # layers of one shape are then traced once
def _winograd(x: Array, weights: Array, partner: Array | None = None) -> tuple[Array, Array]:
    """Also returns the gradient for `weights`, with channels swapped, of the result's inner product with `partner`."""

    def step(total: Array, piece: tuple[Array, Array | None]) -> tuple[Array, Array]:
        inputs = _on_both_axes(_FILTER.read, _tiles(piece[0], 1))
        if piece[1] is not None:
            total += jnp.einsum("abto,abtc->aboc", _on_both_axes(_FILTER.write.T, _tiles(piece[1], 0)), inputs)
        return total, _untiled(_on_both_axes(_FILTER.write, inputs @ weights), *piece[0].shape[:3]).astype(x.dtype)

    total, y = _in_pieces(step, jnp.zeros_like(weights.swapaxes(2, 3)), x.shape[1] * x.shape[2], x, partner)
    return y.reshape(*x.shape[:3], weights.shape[-1]), total


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _convolve_3x3(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    return _forward(x, kernel, stride, padding)[0]


def _forward(x: Array, kernel: Array, stride: int, padding: Padding) -> tuple[Array, tuple[Array, Array]]:
    y = _native(x, kernel, (stride,) * 2, padding) if stride > 1 else convolve_transformed(x, transform_kernel(kernel))
    return y, (x, kernel)


def _backward(stride: int, padding: Padding, inputs: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, kernel = inputs
    if stride == 1:
        # The gradient for `x` is a convolution of `grad`, so one transform of `grad` serves both gradients.
        x_grad, total = _winograd(grad, transform_kernel(kernel[::-1, ::-1].swapaxes(2, 3)), x)
        return x_grad, _on_both_axes(_FILTER.taps.T, total)[::-1, ::-1].astype(kernel.dtype)
    (_, height, width, outputs), rows = grad.shape, 9 * x.shape[-1]

    def add_taps(total: Array, piece: tuple[Array, Array]) -> tuple[Array, None]:
        """All nine taps' gradients as one matrix product over shifted copies."""
        padded = jnp.pad(piece[0], ((0, 0), *padding, (0, 0)))
        shifted = [padded[:, i::stride, j::stride][:, :height, :width] for i in range(3) for j in range(3)]
        patches = jnp.concatenate(shifted, -1).reshape(-1, rows)
        return total + jnp.matmul(patches.T, piece[1].reshape(-1, outputs), preferred_element_type=total.dtype), None

    (x_grad,) = jax.linear_transpose(lambda x: _native(x, kernel, (stride,) * 2, padding), x)(grad)
    total, _ = _in_pieces(add_taps, jnp.zeros((rows, outputs), jnp.float32), height * width, x, grad)
    return x_grad, total.reshape(kernel.shape).astype(kernel.dtype)


_convolve_3x3.defvjp(_forward, _backward)
