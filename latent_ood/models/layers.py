"""Layers that the networks share."""

import math
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array, lax

from latent_ood.kernels import batch_last
from latent_ood.kernels.batch_norm import along, batch_norm
from latent_ood.kernels.convolution import convolve

BATCH_MOMENTS = "batch_moments"


def spatial_mean(x: Array) -> Array:
    return x.mean((1, 2), dtype=jnp.float32)


def he_normal(key: Array, shape: tuple[int, ...], dtype: Any = jnp.float32) -> Array:
    # Drawn as a matrix: a draw with four axes takes XLA ten times as long to compile.
    return nn.initializers.he_normal()(key, (math.prod(shape[:-1]), shape[-1]), dtype).reshape(shape)


class Conv(nn.Module):
    """A convolution with He-normal weights, then BatchNorm unless `normalize` is off.

    In training it leaves the batch's own statistics in `BATCH_MOMENTS`, for the trainer to average into `batch_stats`.
    """

    channels: int
    size: int = 3
    stride: int = 1
    normalize: bool = True
    epsilon: float = 1e-3
    use_bias: bool = True
    centered: bool = False  # PyTorch's padding, which differs from Keras' at stride 2
    batch_last: bool = False  # images are [h, w, c, n], and are padded as in Keras

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        shape, axis = (self.channels,), 2 if self.batch_last else 3
        spread = partial(along, axis=axis)
        kernel = self.param("kernel", he_normal, (self.size, self.size, x.shape[axis], *shape))
        bias = self.param("bias", nn.initializers.zeros, shape) if self.use_bias else jnp.zeros(shape)
        convolution = batch_last.convolve if self.batch_last else partial(convolve, centered=self.centered)
        y = convolution(x, kernel.astype(x.dtype), self.stride)
        if not self.normalize:
            return y + spread(bias.astype(y.dtype))
        scale = self.param("scale", nn.initializers.ones, shape)
        offset = self.param("offset", nn.initializers.zeros, shape)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        variance = self.variable("batch_stats", "variance", jnp.ones, shape)
        if train:
            y, batch_mean, batch_variance = batch_norm(y, scale, offset, self.epsilon, axis)
            # Normalising cancels the bias, so it need only move the recorded mean.
            self.put_variable(BATCH_MOMENTS, "mean", batch_mean + bias)
            self.put_variable(BATCH_MOMENTS, "variance", batch_variance)
            return y
        gain = scale * lax.rsqrt(variance.value + self.epsilon)
        return (y.astype(jnp.float32) * spread(gain) + spread((bias - mean.value) * gain + offset)).astype(y.dtype)


TorchConv = partial(Conv, epsilon=1e-5, use_bias=False, centered=True)
