"""Convolution, rearranged where XLA's CPU back end or a GPU's tensor cores are slow at it."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from latent_ood.kernels.folding import folded_kernel, pixels_to_fold
from latent_ood.kernels.winograd import TILE, minimal_filter

# Pixels in a piece of a batch: few enough to stay in cache, and enough for an efficient product.
_PIECE_PIXELS = 1024
_FILTER = minimal_filter(3)
_ALL_TAPS = np.kron(_FILTER.taps, _FILTER.taps).astype(np.float32)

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
    """For `convolve_transformed`. Weights that do not change need this only once, and NumPy can do it."""
    return (_ALL_TAPS @ kernel.reshape(9, -1)).reshape(6, 6, *kernel.shape[2:])


@jax.jit
def convolve_transformed(x: Float[Array, "n h w c"], weights: Float[Array, "6 6 c o"]) -> Float[Array, "n h w o"]:
    """At stride 1, by Winograd's algorithm."""
    return _from_tiles(_to_tiles(_FILTER.read, x) @ weights, *x.shape[:3]).astype(x.dtype)


def _mixed(matrix: np.ndarray, parts: Sequence[Array], axis: int) -> Array:
    """A sum of `parts` for each row of `matrix`, along a new axis. XLA makes it one vectorised loop, slices and all."""
    columns = matrix.astype(parts[0].dtype).T.reshape(len(parts), -1, *[1] * (parts[0].ndim - axis))
    return reduce(operator.add, (x * jnp.expand_dims(part, axis) for x, part in zip(columns, parts, strict=True)))


def _to_tiles(matrix: np.ndarray, x: Float[Array, "n h w c"]) -> Float[Array, "6 6 tiles c"]:
    """Applies `matrix` down and across each tile, with as much of a margin as it has columns for."""
    (count, height, width, channels), window = x.shape, matrix.shape[1]
    margin, down, across = (window - TILE) // 2, -(-height // TILE), -(-width // TILE)

    def padding(side: int) -> np.ndarray:
        return np.array([margin, -side % TILE + -margin % TILE])

    def slid(cells: Array, axis: int, tiles: int) -> list[Array]:
        return [cells[(*[slice(None)] * axis, slice(i // TILE, i // TILE + tiles), i % TILE)] for i in range(window)]

    # Rows are flat wherever they can be, for long inner loops. The barriers keep XLA from merging the passes.
    rows = lax.optimization_barrier(x).reshape(count, height, -1).astype(jnp.promote_types(x.dtype, jnp.float32))
    rows = lax.optimization_barrier(jnp.pad(rows, ((0, 0), padding(height), channels * padding(width))))
    rows = lax.optimization_barrier(_mixed(matrix, slid(rows.reshape(count, -1, TILE, rows.shape[2]), 1, down), 0))
    tiles = _mixed(matrix, slid(rows.reshape(len(matrix), count * down, -1, TILE, channels), 2, across), 1)
    return lax.optimization_barrier(tiles).reshape(len(matrix), len(matrix), -1, channels)


def _from_tiles(tiles: Float[Array, "6 6 tiles c"], count: int, height: int, width: int) -> Float[Array, "n h w c"]:
    """The last pass has no barrier, so that a bias and an activation join it."""
    products, channels, across = len(tiles), tiles.shape[-1], -(-width // TILE)
    rows = _mixed(_FILTER.write, list(tiles.reshape(products, products, -1, across * channels)), 2)
    pixels = _mixed(_FILTER.write, list(lax.optimization_barrier(rows).reshape(products, -1, across, channels)), 2)
    return pixels.reshape(count, -1, across * TILE, channels)[:, :height, :width]


def _in_pieces(step: Callable, total: Array, pixels: int, *batches: Array | None) -> tuple[Array, Array]:
    """`lax.scan` over a few images at a time."""
    count = len(batches[0])
    size = max(size for size in range(1, max(1, _PIECE_PIXELS // pixels) + 1) if count % size == 0)
    return lax.scan(step, total, jax.tree.map(lambda x: x.reshape(count // size, size, *x.shape[1:]), batches))


@jax.jit  # layers of one shape are then traced once
def _winograd(x: Array, weights: Array, partner: Array | None = None) -> tuple[Array, Array]:
    """Also returns the gradient for `weights`, with channels swapped, of the result's inner product with `partner`."""

    def step(total: Array, piece: tuple[Array, Array | None]) -> tuple[Array, Array]:
        inputs = _to_tiles(_FILTER.read, piece[0])
        if piece[1] is not None:
            total += jnp.einsum("abto,abtc->aboc", _to_tiles(_FILTER.write.T, piece[1]), inputs)
        return total, _from_tiles(inputs @ weights, *piece[0].shape[:3]).astype(x.dtype)

    total, y = _in_pieces(step, jnp.zeros_like(weights.swapaxes(2, 3)), x.shape[1] * x.shape[2], x, partner)
    return y.reshape(*x.shape[:3], weights.shape[-1]), total


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _convolve_3x3(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    return _forward(x, kernel, stride, padding)[0]


def _forward(x: Array, kernel: Array, stride: int, padding: Padding) -> tuple[Array, tuple[Array, Array]]:
    y = _native(x, kernel, (stride,) * 2, padding) if stride > 1 else _winograd(x, transform_kernel(kernel))[0]
    return y, (x, kernel)


def _backward(stride: int, padding: Padding, inputs: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, kernel = inputs
    if stride == 1:
        # The gradient for `x` is a convolution of `grad`, so one transform of `grad` serves both gradients.
        x_grad, total = _winograd(grad, transform_kernel(kernel[::-1, ::-1].swapaxes(2, 3)), x)
        return x_grad, (_ALL_TAPS.T @ total.reshape(36, -1))[::-1].reshape(kernel.shape).astype(kernel.dtype)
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
