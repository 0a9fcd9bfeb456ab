"""Random changes to one image. The trainer vmaps them over a batch."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float


def clipped_noise(key: Array, image: Float[Array, "h w c"], sigma: float) -> Float[Array, "h w c"]:
    """Equation 1 of Rainey et al.: Gaussian noise, clipped to [-1, 1]."""
    noise = jax.random.normal(key, (image.size,), image.dtype)  # flat draws compile faster
    return jnp.clip(image + sigma * noise.reshape(image.shape), -1.0, 1.0)


def random_shift(key: Array, image: Float[Array, "h w c"], limit: int) -> Float[Array, "h w c"]:
    """Moves the image by up to `limit` pixels along each axis, mirroring it at the edges."""
    padded = jnp.pad(image, ((limit, limit), (limit, limit), (0, 0)), mode="reflect")
    row, column = jax.random.randint(key, (2,), 0, 2 * limit + 1)
    return lax.dynamic_slice(padded, (row, column, 0), image.shape)


def shift_and_noise(key: Array, image: Array, max_shift: int, sigma: float, probability: float) -> Array:
    """A shift, then noise with that probability. A network that never sees a clean chip does poorly on them."""
    shift_key, noise_key, coin_key = jax.random.split(key, 3)
    image = random_shift(shift_key, image, max_shift) if max_shift else image
    return jnp.where(jax.random.bernoulli(coin_key, probability), clipped_noise(noise_key, image, sigma), image)
