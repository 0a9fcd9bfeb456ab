"""Layers that the networks share."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import traverse_util
from jax import Array, lax

from latent_ood.kernels.batch_last import Layer, normalized_convolutions
from latent_ood.kernels.batch_norm import batch_norm
from latent_ood.kernels.convolution import convolve, convolve_transformed, transform_kernel
from latent_ood.kernels.fusion import stored
from latent_ood.models.contract import Variables

BATCH_MOMENTS = "batch_moments"
_TRANSFORMED = "transformed"


def computed_once(x: Array, train: bool) -> Array:
    """For a block's output. XLA's CPU back end would sum all of a stage's earlier branches again for each shortcut."""
    return stored(x) if jax.default_backend() == "cpu" and not train else x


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

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        shape = (self.channels,)
        kernel = self.param("kernel", he_normal, (self.size, self.size, x.shape[-1], *shape))
        bias = self.param("bias", nn.initializers.zeros, shape) if self.use_bias else jnp.zeros(shape)
        if self.stride == 1 and self.has_variable(_TRANSFORMED, "kernel"):
            y = convolve_transformed(x, self.get_variable(_TRANSFORMED, "kernel"))
        else:
            y = convolve(x, kernel.astype(x.dtype), self.stride, self.centered)
        if not self.normalize:
            return y + bias.astype(y.dtype)
        scale = self.param("scale", nn.initializers.ones, shape)
        offset = self.param("offset", nn.initializers.zeros, shape)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        variance = self.variable("batch_stats", "variance", jnp.ones, shape)
        if train:
            y, batch_mean, batch_variance = batch_norm(y, scale, offset, self.epsilon)
            # Normalising cancels the bias, so it need only move the recorded mean.
            self.put_variable(BATCH_MOMENTS, "mean", batch_mean + bias)
            self.put_variable(BATCH_MOMENTS, "variance", batch_variance)
            return y
        gain = scale * lax.rsqrt(variance.value + self.epsilon)
        return (y.astype(jnp.float32) * gain + ((bias - mean.value) * gain + offset)).astype(y.dtype)


TorchConv = partial(Conv, epsilon=1e-5, use_bias=False, centered=True)


def batch_last_convs(parent: nn.Module, names: tuple[str, ...], x: Array, stride: int = 1) -> Array:
    """Trains `parent`'s plain `Conv`s of those names, with ReLU between them, on images with the batch last."""
    params: list[dict[str, Array]] = [parent.get_variable("params", name) for name in names]
    layers = [Layer(own["kernel"], own["scale"], own["offset"]) for own in params]
    y, moments = normalized_convolutions(x, layers, stride, Conv.epsilon)
    for name, own, (mean, variance) in zip(names, params, moments, strict=True):
        parent.put_variable(BATCH_MOMENTS, name, {"mean": mean + own["bias"], "variance": variance})
    return y


def with_transformed_kernels(variables: Variables) -> Variables:
    """For inference on a CPU: each 3x3 `Conv` then finds its kernel ready for Winograd's algorithm."""
    params, stats = (traverse_util.flatten_dict(variables.get(kind, {})) for kind in ("params", "batch_stats"))
    transformed = {
        path: jax.device_put(transform_kernel(np.asarray(array)))  # one at a time, so that NumPy's copy is freed
        for path, array in params.items()
        # Flax's own convolution has no statistics beside its kernel.
        if path[-1] == "kernel" and np.shape(array)[:-2] == (3, 3) and (*path[:-1], "variance") in stats
    }
    return {**variables, _TRANSFORMED: traverse_util.unflatten_dict(transformed)} if transformed else variables
