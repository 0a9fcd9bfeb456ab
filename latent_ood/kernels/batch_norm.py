"""Training-mode batch normalisation, with a backward pass that keeps only the input."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

_PIXELS = (0, 1, 2)


def batch_norm(
    x: Float[Array, "n h w c"], scale: Float[Array, " c"], offset: Float[Array, " c"], epsilon: float
) -> tuple[Float[Array, "n h w c"], Float[Array, " c"], Float[Array, " c"]]:
    """Returns the normalised `x`, and the batch's mean and variance, which carry no gradient.

    Sums are taken in float32 whatever the type of `x`.
    """
    wide = lax.stop_gradient(x).astype(jnp.float32)
    mean = wide.mean(_PIXELS)
    variance = jnp.maximum(jnp.square(wide).mean(_PIXELS) - jnp.square(mean), 0.0)
    return _normalize(x, scale, offset, mean, lax.rsqrt(variance + epsilon)), mean, variance


@jax.custom_vjp
def _normalize(x: Array, scale: Array, offset: Array, mean: Array, inverse_std: Array) -> Array:
    return ((x.astype(jnp.float32) - mean) * (inverse_std * scale) + offset).astype(x.dtype)


def _forward(*inputs: Array) -> tuple[Array, tuple[Array, ...]]:
    return _normalize(*inputs), inputs


def _backward(inputs: tuple[Array, ...], grad: Array) -> tuple[Array, Array, Array, None, None]:
    # The paths through the mean and the variance are folded into the gradient of `x`.
    x, scale, _, mean, inverse_std = inputs
    wide, grad, count = x.astype(jnp.float32), grad.astype(jnp.float32), x.size // x.shape[-1]
    offset_grad = grad.sum(_PIXELS)
    scale_grad = ((grad * wide).sum(_PIXELS) - mean * offset_grad) * inverse_std
    centered_grad = grad - offset_grad / count - (wide - mean) * (inverse_std * scale_grad / count)
    return (centered_grad * (inverse_std * scale)).astype(x.dtype), scale_grad, offset_grad, None, None


_normalize.defvjp(_forward, _backward)
