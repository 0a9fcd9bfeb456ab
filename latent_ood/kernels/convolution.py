"""Convolution, rearranged where XLA's CPU back end is slow at it."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

# Pixels per product in the weight gradient, in whole images: few enough that both operands stay in cache.
_CHUNK_PIXELS = 512
# With this few output channels the CPU's vector units are half empty.
_NARROW_CHANNELS = 16

Padding = tuple[tuple[int, int], ...]


def convolve(
    x: Float[Array, "n h w c"], kernel: Float[Array, "k k c o"], stride: int = 1, centered: bool = False
) -> Float[Array, "n h2 w2 o"]:
    """Pads as Keras' "same" does, or with `centered` equally on all sides, as PyTorch does."""
    size, strides = len(kernel), (stride, stride)
    same = lax.padtype_to_pads(x.shape[1:3], (size, size), strides, "SAME")
    padding = ((size // 2, size // 2),) * 2 if centered else tuple(same)
    if jax.default_backend() != "cpu" or size not in (1, 3):
        return _native(x, kernel, strides, padding)
    return x[:, ::stride, ::stride] @ kernel[0, 0] if size == 1 else _convolve_3x3(x, kernel, stride, padding)


def _native(x: Array, kernel: Array, strides: tuple[int, int], padding: Padding) -> Array:
    return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _forward(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    if stride > 1 or kernel.shape[-1] > _NARROW_CHANNELS or x.shape[2] % 2:
        return _native(x, kernel, (stride, stride), padding)
    # A 3x4 kernel yields two neighbouring pixels at once, as twice the channels.
    left, right = (jnp.pad(kernel, ((0, 0), pad, (0, 0), (0, 0))) for pad in ((0, 1), (1, 0)))
    pairs = _native(x, jnp.concatenate([left, right], -1), (1, 2), padding)
    return pairs.reshape(*x.shape[:3], -1)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _convolve_3x3(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    return _forward(x, kernel, stride, padding)


def _forward_and_inputs(x: Array, kernel: Array, stride: int, padding: Padding) -> tuple[Array, tuple[Array, Array]]:
    return _forward(x, kernel, stride, padding), (x, kernel)


def _backward(stride: int, padding: Padding, inputs: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, kernel = inputs
    if stride == 1:
        x_grad = _forward(grad, kernel[::-1, ::-1].swapaxes(2, 3), 1, padding)
    else:
        (x_grad,) = jax.linear_transpose(lambda x: _forward(x, kernel, stride, padding), x)(grad)

    count, pixels = len(x), grad.shape[1] * grad.shape[2]
    chunk = max(size for size in range(1, max(1, _CHUNK_PIXELS // pixels) + 1) if count % size == 0)

    def add_chunk(index: Array, total: Array) -> Array:
        x_chunk, grad_chunk = (lax.dynamic_slice_in_dim(array, index * chunk, chunk) for array in (x, grad))
        return total + _kernel_grad(x_chunk, grad_chunk, stride, padding)

    kernel_grad = lax.fori_loop(0, count // chunk, add_chunk, jnp.zeros(kernel.shape, jnp.float32))
    return x_grad, kernel_grad.astype(kernel.dtype)


def _kernel_grad(x: Array, grad: Array, stride: int, padding: Padding) -> Array:
    """All nine taps' gradients as one matrix product over shifted copies."""
    (_, height, width, outputs), inputs = grad.shape, x.shape[-1]
    if stride == 1:
        # Shifting rows of `x` and columns of `grad` takes six copies, not nine, and a squarer product.
        x = jnp.pad(x, ((0, 0), (1, 1), (0, 0), (0, 0)))
        grad = jnp.pad(grad, ((0, 0), (0, 0), (1, 1), (0, 0)))
        rows = jnp.concatenate([x[:, i : i + height] for i in range(3)], -1)
        columns = jnp.concatenate([grad[:, :, 2 - j : 2 - j + width] for j in range(3)], -1)
        return _sum_over_pixels(rows, columns).reshape(3, inputs, 3, outputs).swapaxes(1, 2)
    x = jnp.pad(x, ((0, 0), *padding, (0, 0)))
    taps = [x[:, i::stride, j::stride][:, :height, :width] for i in range(3) for j in range(3)]
    return _sum_over_pixels(jnp.concatenate(taps, -1), grad).reshape(3, 3, inputs, outputs)


def _sum_over_pixels(a: Array, b: Array) -> Array:
    a, b = a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1])
    return jnp.matmul(a.T, b, preferred_element_type=jnp.float32)


_convolve_3x3.defvjp(_forward_and_inputs, _backward)
