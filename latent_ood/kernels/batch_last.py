"""Layers for training a narrow network on a CPU, on images whose last axis is the batch.

Few channels leave a CPU's vector units half empty, and a batch does not. BatchNorm and ReLU are applied to each tile
of a convolution while it is in cache, and their sums are taken there too.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from latent_ood.kernels.fusion import stored
from latent_ood.kernels.halves import collect, deal
from latent_ood.kernels.tiles import Cut, Images, Tile, pixel_sums, plan, sweep

_FEWEST_IMAGES = 64  # with fewer, the products are too short

Pair = Float[Array, "2 c 1"]  # two values for each channel


class Layer(NamedTuple):
    kernel: Float[Array, "3 3 c o"]
    scale: Float[Array, " o"]
    offset: Float[Array, " o"]


def suits(count: int) -> bool:
    """Whether that many images are to be trained on with these layers, which take them in two halves."""
    return jax.default_backend() == "cpu" and count >= _FEWEST_IMAGES and count % 2 == 0


def from_images(x: Float[Array, "n h w c"]) -> Images:
    rows = deal(x.reshape(2, -1, *x.shape[1:])).swapaxes(1, 2)
    return stored(rows).transpose(0, 1, 3, 4, 2)  # in two steps, each of which stays in cache


def pool(x: Images, cells: int) -> Float[Array, "n features"]:
    """The means over `cells` by `cells` windows, in float32, with the batch first and whole again."""
    parts, height, width, channels, count = x.shape
    x = x.reshape(parts, cells, height // cells, cells, width // cells, channels, count)
    x = jnp.stack([stored(stored(half).mean((1, 3), dtype=jnp.float32)) for half in x])  # apart, for one order of sums
    return collect(jnp.moveaxis(x, 4, 1)).reshape(2 * count, -1)


@jax.custom_vjp
def relu(x: Images) -> Images:
    """Stores its result and its gradient, which XLA would compute again from all the earlier blocks' branches."""
    return stored(jnp.maximum(x, 0))


relu.defvjp(
    lambda x: (stored(jnp.maximum(x, 0)),) * 2,
    lambda y, grad: (stored(jnp.where(y > 0, grad, 0)),),
)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _at_each_pixel(x: Array, shape: tuple[int, ...]) -> Array:
    """A broadcast whose gradient is summed in a fixed order."""
    return jnp.broadcast_to(x[:, None, None], shape)


_at_each_pixel.defvjp(
    lambda x, shape: (_at_each_pixel(x, shape), None), lambda shape, _, grad: (pixel_sums(grad, grad)[:, 0],)
)


def pointwise(x: Images, kernel: Float[Array, "1 1 c o"], bias: Float[Array, " o"], stride: int) -> Images:
    """A 1x1 convolution."""
    x = x[:, ::stride, ::stride]
    columns = jnp.broadcast_to(bias[:, None], (len(bias), x.shape[4]))
    own = (deal(jnp.stack([each, each])) for each in (kernel[0, 0].T, columns))
    matrices, biases = (_at_each_pixel(each, x.shape[:3] + each.shape[1:]) for each in own)
    return (matrices @ x + biases).astype(x.dtype)


def normalized_convolutions(
    x: Images, layers: Sequence[Layer], stride: int, epsilon: float
) -> tuple[Images, list[Float[Array, "2 o"]]]:
    """Convolution and BatchNorm for each layer, with ReLU between them. The first has the stride.

    It pads as Keras' "same" does. Also returns each layer's mean and variance, which carry no gradient.
    """
    y, moments = _chain((stride, *[1] * (len(layers) - 1)), epsilon, x, layers)
    return y, lax.stop_gradient(moments)


class _Kept(NamedTuple):
    """Of one layer, for the backward pass. Nothing that has been normalised is stored."""

    layer: Layer
    x: Images  # the last layer's convolution, or the first one's input
    norm: Pair | None  # the last layer's shift and gain
    y: Images
    sums: Float[Array, "parts 2 o n"]  # of `y` and of its square


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _chain(strides: tuple[int, ...], epsilon: float, x: Images, layers: Sequence[Layer]) -> tuple[Images, list[Array]]:
    return _forward(strides, epsilon, x, layers)[0]


def _forward(
    strides: tuple[int, ...], epsilon: float, x: Images, layers: Sequence[Layer]
) -> tuple[tuple[Images, list[Array]], list[_Kept]]:
    norm, kept, all_moments = None, [], []
    for stride, layer in zip(strides, layers, strict=True):
        y, sums = _convolve(stride, x, norm, layer.kernel)
        kept.append(_Kept(layer, x, norm, y, sums := collect(sums)))
        x, (norm, moments) = y, _normalization(epsilon, y.shape[1] * y.shape[2], layer, sums)
        all_moments.append(moments)
    assert norm is not None  # there is at least one layer
    return (_normalized(x, norm).astype(x.dtype), all_moments), kept


def _backward(
    strides: tuple[int, ...], epsilon: float, kept: list[_Kept], grads: tuple[Images, list[Array]]
) -> tuple[Images, list[Layer]]:
    grad, grad_sums, layer_grads = grads[0], pixel_sums(grads[0], kept[-1].y), []
    for stride, (layer, x, norm, y, sums) in zip(strides[::-1], kept[::-1], strict=True):
        own, pull, _ = jax.vjp(partial(_normalization, epsilon, y.shape[1] * y.shape[2]), layer, sums, has_aux=True)
        layer_grad, sums_grad = pull(collect(grad_sums).sum((0, 3))[..., None])
        sums_grad = stored(sums_grad[0, ..., :1])  # it is the same for every image
        grad, grad_sums, kernel_grad = _convolve_backward(stride, x, norm, layer.kernel, y, grad, own[1], sums_grad)
        layer_grads.append(layer_grad._replace(kernel=collect(kernel_grad).sum(0)))
    return grad, layer_grads[::-1]


_chain.defvjp(_forward, _backward)


def _normalization(epsilon: float, pixels: int, layer: Layer, sums: Array) -> tuple[Pair, Float[Array, "2 o"]]:
    """The shift and the gain, then the mean and the variance."""
    mean, mean_square = sums.mean((0, 3)) / pixels
    variance = jnp.maximum(mean_square - jnp.square(mean), 0)
    gain = layer.scale * lax.rsqrt(variance + epsilon)
    return stored(jnp.stack([layer.offset - mean * gain, gain])[..., None]), jnp.stack([mean, variance])


def _normalized(x: Images, norm: Pair) -> Images:
    return x * norm[1] + norm[0]


def _for_tiles(values: Float[Array, "... c 1"], x: Images) -> Array:
    """Repeated for each image."""
    return stored(jnp.repeat(values[..., 0], x.shape[4], -1))


def _layer_input(x: Tile, norm: Array | None) -> Tile:
    return x if norm is None else jnp.maximum(_normalized(x, norm), 0)


@partial(jax.jit, static_argnums=0)  # layers of one shape are then traced once
def _convolve(stride: int, x: Images, norm: Pair | None, kernel: Array) -> tuple[Images, Array]:
    axes, norm = plan(x, len(kernel), stride, backward=False), None if norm is None else _for_tiles(norm, x)
    return sweep(axes, kernel.swapaxes(2, 3), x, lambda cut: _layer_input(cut(x), norm), lambda _, y: (y, y))[:2]


@partial(jax.jit, static_argnums=0)
def _convolve_backward(
    stride: int, x: Images, norm: Pair | None, kernel: Array, y: Images, grad: Images, gain: Array, sums_grad: Pair
) -> tuple[Images, Array, Array]:
    """From the gradient for normalised `y`: that for normalised `x`, the sums that give `norm`'s, and `kernel`'s.

    The first is a convolution of the gradient for `y`, so one transform of that serves the kernel's too.
    """
    norm = None if norm is None else _for_tiles(norm, x)
    gain, sums_grad = _for_tiles(gain, y), _for_tiles(sums_grad, y)

    def y_grad(cut: Cut) -> Tile:
        return cut(grad) * gain + cut(y) * (2 * sums_grad[1]) + sums_grad[0]

    def inputs(cut: Cut) -> Tile:
        return _layer_input(cut(x), norm)

    def finish(cut: Cut, tile: Tile) -> tuple[Tile, Tile]:
        return tile if norm is None else jnp.where(inputs(cut) > 0, tile, 0), cut(x)

    return sweep(plan(x, len(kernel), stride, backward=True), kernel, grad, y_grad, finish, inputs)
