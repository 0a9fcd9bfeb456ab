"""Convolution, rearranged where XLA's CPU back end or a GPU's tensor cores are slow at it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from latent_ood.kernels.channels_last import from_tiles, to_tiles
from latent_ood.kernels.folding import folded_kernel, pixels_to_fold
from latent_ood.kernels.winograd import minimal_filter

# In a piece of a batch: few enough to stay in cache, and enough to repay reading the weights.
# The forward pass holds fewer arrays, and outside a loop it shares its last step with the activation.
_FORWARD_PIXELS, _BACKWARD_PIXELS = 2**16, 2**12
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
    if size == 1:
        return x[:, ::stride, ::stride] @ kernel[0, 0]
    return convolve_transformed(x, transform_kernel(kernel)) if stride == 1 else _strided(x, kernel, stride, padding)


def _native(x: Array, kernel: Array, strides: tuple[int, int], padding: Padding) -> Array:
    return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _folded(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    (count, height, width, _), outputs = x.shape, kernel.shape[-1]
    if (fold := pixels_to_fold(width, stride, outputs)) == 1:
        return _native(x, kernel, (stride, stride), padding)
    banded, along_row = folded_kernel(kernel, fold, stride, padding[1][0])
    y = _native(x.reshape(count, height, width // (fold * stride), -1), banded, (stride, 1), (padding[0], along_row))
    return y.reshape(count, -1, width // stride, outputs)


def transform_kernel(kernel: Float[Any, "3 3 c o"]) -> Float[Array, "6 6 c o"]:
    """For `convolve_transformed`. Weights that do not change need this only once, and NumPy can do it."""
    return (_ALL_TAPS @ kernel.reshape(9, -1)).reshape(6, 6, *kernel.shape[2:])


@jax.custom_vjp
def convolve_transformed(x: Float[Array, "n h w c"], weights: Float[Array, "6 6 c o"]) -> Float[Array, "n h w o"]:
    """At stride 1, by Winograd's algorithm."""
    return _winograd(x, weights)


@jax.jit  # layers of one shape are then traced once
def _winograd(x: Array, weights: Array) -> Array:
    def step(_: None, piece: Array) -> tuple[None, Array]:
        return None, from_tiles(_FILTER.write, to_tiles(_FILTER.read, piece) @ weights, piece)

    return _in_pieces(step, None, _FORWARD_PIXELS, x)[1]


@jax.jit
def _winograd_backward(inputs: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    """The gradient for `x` is the mirrored convolution of `grad`, so one transform of `grad` serves both gradients.

    That for `weights` holds along the directions in which a kernel can move them.
    """
    (x, weights), read, write = inputs, _FILTER.read[:, ::-1], _FILTER.write[::-1]

    def step(total: Array, x: Array, grad: Array) -> tuple[Array, Array]:
        tiles = to_tiles(read, grad)
        total += jnp.einsum("abtc,abto->abco", to_tiles(write.T, x), tiles)
        return total, from_tiles(write, jnp.einsum("abto,abco->abtc", tiles, weights), x)

    return _in_pieces(step, jnp.zeros_like(weights), _BACKWARD_PIXELS, x, grad)[::-1]


convolve_transformed.defvjp(lambda x, weights: (_winograd(x, weights), (x, weights)), _winograd_backward)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _strided(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    return _native(x, kernel, (stride, stride), padding)


def _strided_backward(stride: int, padding: Padding, inputs: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    (x, kernel), (_, height, width, outputs) = inputs, grad.shape

    def add_taps(total: Array, x: Array, grad: Array) -> tuple[Array, None]:
        """All nine taps' gradients as one matrix product over shifted copies."""
        padded = jnp.pad(x, ((0, 0), *padding, (0, 0)))
        shifted = [padded[:, i::stride, j::stride][:, :height, :width] for i in range(3) for j in range(3)]
        patches = jnp.concatenate(shifted, -1).reshape(-1, len(total))
        return total + jnp.matmul(patches.T, grad.reshape(-1, outputs), preferred_element_type=total.dtype), None

    (x_grad,) = jax.linear_transpose(lambda x: _native(x, kernel, (stride, stride), padding), x)(grad)
    total, _ = _in_pieces(add_taps, jnp.zeros((9 * x.shape[-1], outputs), jnp.float32), _BACKWARD_PIXELS, x, grad)
    return x_grad, total.reshape(kernel.shape).astype(kernel.dtype)


_strided.defvjp(lambda x, kernel, *layout: (_strided(x, kernel, *layout), (x, kernel)), _strided_backward)


def _in_pieces(step: Callable[..., tuple[Any, Any]], total: Any, pixels: int, *batches: Array) -> tuple[Any, Any]:
    """`lax.scan` over a few images at a time, which joins their results. Black images fill the last piece."""
    count, height, width, _ = batches[-1].shape
    if (pieces := min(count, -(-count * height * width // pixels))) <= 1:
        return step(total, *batches)
    size = -(-count // pieces)
    split = [jnp.pad(x, ((0, -count % size), *[(0, 0)] * 3)).reshape(-1, size, *x.shape[1:]) for x in batches]
    total, results = lax.scan(lambda total, piece: step(total, *piece), total, split)
    return total, jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:])[:count], results)
