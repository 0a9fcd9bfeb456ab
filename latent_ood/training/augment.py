"""Random changes to one image. The trainer vmaps them over a batch."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from latent_ood.errors import InputError


def clipped_noise(key: Array, image: Float[Array, "h w c"], sigma: float) -> Float[Array, "h w c"]:
    """Equation 1 of Rainey et al.: Gaussian noise, clipped to [-1, 1]."""
    noise = jax.random.normal(key, (image.size,), image.dtype)  # flat draws compile faster
    return jnp.clip(image + sigma * noise.reshape(image.shape), -1.0, 1.0)


def random_shift(key: Array, image: Float[Array, "h w c"], limit: int, fill: str = "mirror") -> Float[Array, "h w c"]:
    """Moves the image by up to `limit` pixels along each axis. What comes into view is its mirror image, or black."""
    margins = ((limit, limit), (limit, limit), (0, 0))
    padded = jnp.pad(image, margins, "reflect") if fill == "mirror" else jnp.pad(image, margins, constant_values=-1)
    row, column = jax.random.randint(key, (2,), 0, 2 * limit + 1)
    return lax.dynamic_slice(padded, (row, column, 0), image.shape)


def random_contrast(key: Array, image: Float[Array, "h w c"], limit: float) -> Float[Array, "h w c"]:
    """A gain and a gamma, each between exp(-limit) and exp(limit), so that brightness cannot give the class away."""
    gain, gamma = jnp.exp(jax.random.uniform(key, (2,), minval=-limit, maxval=limit))
    return jnp.minimum(2 * gain * jnp.maximum((image + 1) / 2, 0) ** gamma - 1, 1.0)


def random_symmetry(key: Array, image: Float[Array, "h h c"], count: int) -> Float[Array, "h h c"]:
    """One of 2 (left and right mirrored), 4 (top and bottom too) or 8 (with quarter turns)."""
    changes = (lambda x: x[:, ::-1], lambda x: x[::-1], lambda x: x.swapaxes(0, 1))[: count.bit_length() - 1]
    for change, coin in zip(changes, jax.random.bernoulli(key, shape=(3,)), strict=False):
        image = jnp.where(coin, change(image), image)
    return image


def jitter(
    key: Array,
    image: Array,
    max_shift: int,
    max_contrast: float,
    noise_sigma: float,
    noise_probability: float,
    symmetries: int,
    shift_fill: str = "mirror",
) -> Array:
    """A symmetry, a shift, a change of contrast, then perhaps noise. The paper has noise alone, on every chip."""
    shift_key, contrast_key, noise_key, coin_key = jax.random.split(key, 4)
    image = random_symmetry(jax.random.fold_in(shift_key, 2**31), image.astype(jnp.float32), symmetries)
    image = random_shift(shift_key, image, max_shift, shift_fill) if max_shift else image
    image = random_contrast(contrast_key, image, max_contrast) if max_contrast else image
    if not noise_sigma:
        return image
    noisy = clipped_noise(noise_key, image, noise_sigma)
    return jnp.where(jax.random.bernoulli(coin_key, noise_probability), noisy, image)


def crop_and_flip(key: Array, image: Float[Array, "h w c"], share: float) -> Float[Array, "h w c"]:
    """A random crop with that share of each side, resized back, then each flip with probability one half."""
    crop_key, flip_key = jax.random.split(key)
    height, width = (round(share * side) for side in image.shape[:2])
    room = jnp.array([image.shape[0] - height, image.shape[1] - width])
    row, column = jax.random.randint(crop_key, (2,), 0, room + 1)
    crop = lax.dynamic_slice(image, (row, column, 0), (height, width, image.shape[2])).astype(jnp.float32)
    image = jax.image.resize(crop, image.shape, "bilinear")
    vertical, horizontal = jax.random.bernoulli(flip_key, shape=(2,))
    image = jnp.where(vertical, image[::-1], image)
    return jnp.where(horizontal, image[:, ::-1], image)


def in_turn(ours: Callable[..., Array], own: Callable[..., Array], key: Array, image: Array) -> Array:
    """The config's changes, and then the user's."""
    first_key, second_key = jax.random.split(key)
    changed = own(second_key, ours(first_key, image))
    if jnp.shape(changed) != image.shape:
        raise InputError(f"train.augment must keep an image's shape, {image.shape}, and gives {jnp.shape(changed)}")
    return changed


def random_view(key: Array, views: Float[Array, "views h w c"]) -> Float[Array, "h w c"]:
    """One of the versions of an image that were computed beforehand."""
    return views[jax.random.randint(key, (), 0, len(views))]
