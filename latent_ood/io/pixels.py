"""What the numbers of a decoded image mean: white, alpha, bands, and marks for no data."""

import numpy as np
from PIL import Image

from latent_ood.devices import is_jax
from latent_ood.kernels.arrays import Array

_USUAL_MARKS = (-999, -9999, -99999, -999999, 9999, 99999, -32768, -32767, 32767, 65535, -(2**31), 2**31 - 1, 2**32 - 1)


def has_white(dtype: np.dtype) -> bool:
    return dtype.kind == "u" and dtype.itemsize <= 2


def to_unit_range(pixels: np.ndarray) -> np.ndarray:
    """8- and 16-bit pixels as a share of their type's range. Other types have no white level, and stay as they are."""
    return pixels / np.iinfo(pixels.dtype).max if has_white(pixels.dtype) else pixels.astype(float)


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Applies one of EXIF's eight orientations."""
    pixels = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def on_white(pixels: Array) -> Array:
    """Takes the last of two or four channels as alpha. White is 1 in a type that has none."""
    if pixels.ndim == 2 or pixels.shape[2] not in (2, 4):
        return pixels
    white = np.float32(np.iinfo(pixels.dtype).max if has_white(pixels.dtype) else 1)
    blended = white - (white - pixels[..., :-1]) * (pixels[..., -1:] / white)
    return blended.round().astype(pixels.dtype) if has_white(pixels.dtype) else blended


def first_bands(pixels: Array) -> Array:
    """The first three as RGB, or of fewer the first as grey."""
    return pixels if pixels.ndim == 2 else pixels[..., 0] if pixels.shape[2] < 3 else pixels[..., :3]


def as_grey(pixels: Array) -> Array:
    """The luma of RGB. For 8 bits it is rounded as Pillow rounds it, on a device too."""
    if pixels.ndim == 2:
        return pixels
    if pixels.dtype == np.uint8 and not is_jax(pixels):
        return np.asarray(Image.fromarray(pixels).convert("L"))
    if pixels.dtype == np.uint8:
        return ((pixels.astype(np.int32) * np.array([19595, 38470, 7471])).sum(-1) + 2**15 >> 16).astype(np.uint8)
    grey = (pixels * np.array([0.299, 0.587, 0.114])).sum(-1)
    return grey.round().astype(pixels.dtype) if has_white(pixels.dtype) else grey


def mask_no_data(pixels: np.ndarray, declared: float | None = None) -> np.ndarray:
    """Masks NaN, infinity, the `declared` value, and a usual mark that is the lowest or highest value.

    A value with another within a tenth of it is no mark: it is the end of the measurements, as where they saturate.
    """
    values = np.ma.getdata(pixels)
    missing = np.ma.getmaskarray(pixels) | ~np.isfinite(values)
    if declared is not None:
        with np.errstate(over="ignore"):
            missing |= values == declared
    rest = values[~missing] if missing.any() else values
    for end in (float(rest.min()), float(rest.max())) if rest.size else ():
        if (end in _USUAL_MARKS or abs(end) >= 1e20) and (rest[np.abs(rest / np.float64(end) - 1) < 0.1] == end).all():
            missing |= values == end
    return np.ma.array(values, mask=missing) if missing.any() else values


def darkest_for_no_data(pixels: np.ndarray) -> np.ndarray:
    """For an image that is stretched to its own range, which the gaps must not widen."""
    if not isinstance(pixels, np.ma.MaskedArray):
        return pixels
    return pixels.filled(pixels.min() if pixels.count() else 0)
