"""Training-mode batch normalisation, with a backward pass that keeps only the input."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float


def along(values: Float[Array, " c"], axis: int) -> Array:
    """Shaped to broadcast against images whose channels are that axis."""
    return values.reshape(-1, *(1,) * (3 - axis))


def _total(x: Array, axis: int) -> Array:
    """Of each channel."""
    total = x.sum(tuple(range(axis)))
    return total.sum(tuple(range(1, total.ndim)))


def batch_norm(
    x: Array, scale: Float[Array, " c"], offset: Float[Array, " c"], epsilon: float, axis: int = 3
) -> tuple[Array, Float[Array, " c"], Float[Array, " c"]]:
    """Returns the normalised images, and the batch's mean and variance, which carry no gradient.

    `axis` is the channels'. Sums are taken in float32 whatever the type of `x`.
    """
    wide, count = lax.stop_gradient(x).astype(jnp.float32), x.size // len(scale)
    mean = _total(wide, axis) / count
    variance = jnp.maximum(_total(jnp.square(wide), axis) / count - jnp.square(mean), 0.0)
    return _normalize(axis, x, scale, offset, mean, lax.rsqrt(variance + epsilon)), mean, variance


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalize(axis: int, x: Array, scale: Array, offset: Array, mean: Array, inverse_std: Array) -> Array:
    spread = partial(along, axis=axis)
    return ((x.astype(jnp.float32) - spread(mean)) * spread(inverse_std * scale) + spread(offset)).astype(x.dtype)


def _forward(axis: int, *inputs: Array) -> tuple[Array, tuple[Array, ...]]:
    return _normalize(axis, *inputs), inputs


def _backward(axis: int, inputs: tuple[Array, ...], grad: Array) -> tuple[Array, Array, Array, None, None]:
    # The paths through the mean and the variance are folded into the gradient of `x`.
    (x, scale, _, mean, inverse_std), spread = inputs, partial(along, axis=axis)
    wide, grad, count = x.astype(jnp.float32), grad.astype(jnp.float32), x.size // len(scale)
    offset_grad = _total(grad, axis)
    scale_grad = (_total(grad * wide, axis) - mean * offset_grad) * inverse_std
    centered_grad = (
        grad - spread(offset_grad / count) - (wide - spread(mean)) * spread(inverse_std * scale_grad / count)
    )
    return (centered_grad * spread(inverse_std * scale)).astype(x.dtype), scale_grad, offset_grad, None, None


_normalize.defvjp(_forward, _backward)
