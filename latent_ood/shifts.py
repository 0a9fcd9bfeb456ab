"""A suite of distribution shifts, each at four strengths, for images in [-1, 1]. Lengths are shares of the side."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.ndimage import map_coordinates

from latent_ood.errors import InputError
from latent_ood.kernels.rows import zero_padded

LEVELS = (1, 2, 3, 4)


def _noise(key: Array, image: Array, sigma: Array) -> Array:
    return image + sigma * jax.random.normal(key, image.shape)


def _speckle(key: Array, image: Array, sigma: Array) -> Array:
    """Multiplies by log-normal noise of mean 1."""
    return (image + 1) * jnp.exp(sigma * jax.random.normal(key, (*image.shape[:2], 1)) - sigma**2 / 2) - 1


def _filtered(image: Array, weights: Callable[[Array, int], Array]) -> Array:
    """Applies along both axes the matrix of `weights(pixel numbers, side)`, whose rows it scales to sum to 1."""
    rows, columns = (weights(jnp.arange(side), side) for side in image.shape[:2])
    rows, columns = (matrix / matrix.sum(1, keepdims=True) for matrix in (rows, columns))
    return jnp.einsum("ih,hwc,jw->ijc", rows, image, columns, precision=lax.Precision.HIGHEST)


def _blur(key: Array, image: Array, sigma: Array) -> Array:
    return _filtered(image, lambda at, side: jnp.exp(-0.5 * jnp.square((at[:, None] - at) / (sigma * side))))


def _resolution(key: Array, image: Array, share: Array) -> Array:
    """Averages over the cells of a coarser grid."""
    return _filtered(image, lambda at, side: 1.0 * (jnp.floor(at[:, None] * share) == jnp.floor(at * share)))


def _gain(key: Array, image: Array, gain: Array) -> Array:
    return (image + 1) * gain - 1


def _gamma(key: Array, image: Array, gamma: Array) -> Array:
    return 2 * jnp.maximum((image + 1) / 2, 0) ** gamma - 1


def warped(image: Array, matrix: Array, offset: Array | float = 0.0) -> Array:
    """Samples at `matrix` @ p + `offset`, for p from the centre, mirroring at the edges."""
    center = (jnp.array(image.shape[:2]) - 1)[:, None, None] / 2
    places = (matrix[:, :, None, None] * (jnp.indices(image.shape[:2]) - center)).sum(1) + center + offset
    return jax.vmap(lambda plane: map_coordinates(plane, list(places), 1, "mirror"), 2, 2)(image)


def _translation(key: Array, image: Array, share: Array) -> Array:
    angle = jax.random.uniform(key, maxval=2 * np.pi)
    offset = jnp.round(share * jnp.array(image.shape[:2]) * jnp.stack([jnp.cos(angle), jnp.sin(angle)]))
    return warped(image, jnp.eye(2), offset[:, None, None])


def _rotation(key: Array, image: Array, degrees: Array) -> Array:
    angle = jnp.radians(degrees) * jax.random.rademacher(key, ())
    return warped(image, jnp.array([[jnp.cos(angle), -jnp.sin(angle)], [jnp.sin(angle), jnp.cos(angle)]]))


def _occlusion(key: Array, image: Array, share: Array) -> Array:
    """Covers a square at a random place with the image's mean."""
    corner = (1 - share) * jax.random.uniform(key, (2, 1, 1))
    places = (jnp.indices(image.shape[:2]) + 0.5) / jnp.array(image.shape[:2])[:, None, None]
    return jnp.where(((places >= corner) & (places < corner + share)).all(0)[..., None], image.mean((0, 1)), image)


class Shift(NamedTuple):
    change: Callable[[Array, Array, Array], Array]  # (key, one image, strength) to one image
    strengths: tuple[float, ...]


SHIFTS = {
    "noise": Shift(_noise, (0.1, 0.25, 0.4, 0.6)),
    "speckle": Shift(_speckle, (0.1, 0.2, 0.35, 0.5)),
    "blur": Shift(_blur, (0.012, 0.018, 0.027, 0.045)),
    "gain": Shift(_gain, (0.8, 0.65, 0.5, 0.35)),
    "gamma": Shift(_gamma, (1.3, 1.6, 2.0, 3.0)),
    "translation": Shift(_translation, (0.06, 0.11, 0.16, 0.25)),
    "rotation": Shift(_rotation, (10.0, 20.0, 30.0, 45.0)),
    "occlusion": Shift(_occlusion, (0.2, 0.35, 0.5, 0.65)),
    "resolution": Shift(_resolution, (1 / 2, 1 / 3, 1 / 4, 1 / 6)),
}


@partial(jax.jit, static_argnames="change")
def _apply(change: Callable[..., Array], seed: int, start: int, images: Array, strength: float) -> Array:
    keys = jax.vmap(partial(jax.random.fold_in, jax.random.key(seed)))(start + jnp.arange(len(images)))
    return jnp.clip(jax.vmap(change, (0, 0, None))(keys, images, strength), -1, 1)


def changed(change: Callable[..., Array], images: np.ndarray, strength: float, seed: int = 0) -> np.ndarray:
    size = int(np.clip(2**20 // np.prod(images.shape[1:]), 8, 256))
    batches = (
        (start, zero_padded(images[start : start + size], size)) for start in range(0, max(len(images), 1), size)
    )
    return np.concatenate([_apply(change, seed, *batch, strength) for batch in batches])[: len(images)]


def shifted(images: np.ndarray, kind: str, level: int, seed: int = 0) -> np.ndarray:
    """Applies a synthetic distribution shift to images.

    Args:
        images: [n, height, width, channels], in [-1, 1].
        kind: noise, speckle, blur, gain, gamma, translation, rotation, occlusion or resolution.
        level: the strength, from 1 to 4.
        seed: of the shift's random draws.

    Returns:
        The shifted images, in the same shape and range.

    Raises:
        InputError: if the kind or the level is unknown, or the images have another shape or range.

    Example:
        >>> from latent_ood.shifts import shifted
        >>> darker = shifted(np.ones((1, 32, 32, 3)), "gain", level=3)  # halves the brightness
        >>> darker.shape, float(darker.max())
        ((1, 32, 32, 3), 0.0)
    """
    if kind not in SHIFTS or level not in LEVELS:
        raise InputError(f"no shift {kind!r} at level {level!r}; levels are 1 to 4, and kinds {', '.join(SHIFTS)}")
    if np.ndim(images) != 4 or not np.abs(images).max(initial=0) <= 1 + 1e-6:
        raise InputError("images must be [n, height, width, channels], in [-1, 1]")
    return changed(SHIFTS[kind].change, np.asarray(images), SHIFTS[kind].strengths[level - 1], seed)


def class_mixes(labels: np.ndarray, rng: np.random.RandomState) -> Iterator[tuple[str, np.ndarray]]:
    """Rows to take: all, a fifth of the classes, half of them, and all with shares that fall tenfold."""
    classes = np.unique(labels)
    yield "balanced", np.arange(len(labels))
    for name, share in (("fifth", 0.2), ("half", 0.5)):
        yield name, np.flatnonzero(np.isin(labels, rng.permutation(classes)[: max(1, round(share * len(classes)))]))
    kept = rng.permutation(np.geomspace(1, 0.1, len(classes)))[np.searchsorted(classes, labels)]
    yield "imbalanced", np.flatnonzero(rng.rand(len(labels)) < kept)
