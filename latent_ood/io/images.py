"""Preparing decoded photographs for a network: their levels, size and turns."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image

from latent_ood.devices import is_jax, use_jax
from latent_ood.errors import InputError
from latent_ood.io.archives import File
from latent_ood.io.decoding import DEEP_SUFFIXES, may_lack_white, read_image
from latent_ood.io.pixels import has_white, mask_no_data
from latent_ood.kernels.arrays import Array, namespace
from latent_ood.parallel import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")


def as_levels(levels: Any, name: str) -> tuple[float, float]:
    try:
        black, white = map(float, levels)
    except (TypeError, ValueError):
        black = white = np.nan
    if not 0 < white - black < np.inf:
        raise InputError(f"{name} must be two numbers, a black below a white, not {levels!r}")
    return black, white


def find_levels(files: Sequence[File]) -> tuple[float, float] | None:
    """Black and white for the float, signed and 32-bit images among `files`: 0 and 1 if they all lie within that."""

    def extremes(file: File) -> tuple[float, float]:
        if not may_lack_white(file) or has_white((pixels := read_image(file, 3)).dtype) or not np.ma.count(pixels):
            return np.nan, np.nan
        values = np.ma.compressed(pixels)
        return float(np.quantile(values, 0.001, method="lower")), float(np.quantile(values, 0.999, method="higher"))

    files = [file for file in files if file.name.lower().endswith(DEEP_SUFFIXES)]
    found = np.reshape(map_files(extremes, files), (-1, 2))
    if np.isnan(found).all():
        return None
    low, high = float(np.nanmin(found)), float(np.nanmax(found))
    if low < -100 * abs(high) < 0:
        raise InputError(
            f"{files[int(np.nanargmin(found[:, 0]))]} has pixels of {low:g}, likely a mark for no data; "
            "declare it as GDAL_NODATA, or replace it by NaN"
        )
    return min(0.0, low), 1.0 if 0 <= low <= high <= 1 else high


def resize(image: Array, size: int) -> Array:
    """The whole image as a square, by antialiased bilinear resizing."""
    return _resampled(image, size, size, "bilinear")


def _as_unit(image: Array) -> Array:
    return image / np.float32(np.iinfo(image.dtype).max) if has_white(image.dtype) else image.astype(np.float32)


def _resampled(image: Array, height: int, width: int, interpolation: str) -> Array:
    """With white as 1. It goes a channel at a time, so that no depth is lost."""
    if image.ndim == 3 and image.shape[:2] != (height, width):
        channels = [_resampled(image[..., at], height, width, interpolation) for at in range(image.shape[2])]
        return namespace(image).stack(channels, -1)
    if (unit := _as_unit(image)).shape[:2] == (height, width):
        return unit
    if is_jax(unit):  # the same filter
        return use_jax().image.resize(unit, (height, width), interpolation)
    return np.asarray(Image.fromarray(unit).resize((width, height), Image.Resampling[interpolation.upper()]))


def _resampled_as_published(image: Array, height: int, width: int, interpolation: str) -> Array:
    """Pillow keeps 8-bit pixels to 8 bits after each axis. So does this, whatever type they come in."""
    if image.dtype != np.uint8 or is_jax(image):
        xp, levels = namespace(image), 255 * _as_unit(image)
        is_eight_bit = (xp.abs(levels - levels.round().clip(0, 255)) < 1e-3).all()
        if is_jax(image):
            for shape in ((len(image), width), (height, width)):
                levels = _resampled(levels, *shape, interpolation)
                rounding = xp.floor(levels + 0.5).clip(0, 255) - levels
                levels += use_jax().lax.stop_gradient(xp.where(is_eight_bit, rounding, 0))
            return levels / 255
        if not is_eight_bit:
            return _resampled(image, height, width, interpolation)
        image = levels.round().astype(np.uint8)
    return _as_unit(np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling[interpolation.upper()])))


class PhotoPreprocessing(NamedTuple):
    """How a photograph becomes a network's input: resized to a square, as RGB in [-1, 1]."""

    size: int
    channels: int = 3
    levels: Sequence[float] | None = None  # black and white, for pixels whose type does not say
    levels_given: bool = False  # the user's own levels overrule the type
    center_crop: bool = False  # keeps the proportions and the central square, rather than the whole picture
    resized: int = 0  # the side that `size` is cropped from, if it is larger
    interpolation: str = "bilinear"
    library: str = ""  # "timm" or "transformers": pixels and the crop's corner are rounded as it rounds them

    def __call__(self, pixels: Array, source: object) -> Array:
        if not has_white(pixels.dtype):
            if self.levels is None and np.ma.filled((pixels < 0) | (pixels > 1), False).any():
                raise InputError(
                    f"{source} has float or 32-bit pixels outside [0, 1], so its white level is unknown; "
                    "give levels to `detect fit` or `load_model`"
                )
            pixels = _levelled(pixels, *(self.levels or (0, 1)))
        elif self.levels and self.levels_given and (pixels.itemsize == 2 or _are_eight_bit(*self.levels)):
            pixels = _levelled(pixels if is_jax(pixels) else mask_no_data(pixels), *self.levels)
        xp = namespace(pixels)
        return xp.broadcast_to(xp.atleast_3d(2 * self._square(xp.asarray(pixels)) - 1), (self.size, self.size, 3))

    def _square(self, image: Array) -> Array:
        size, short = self.size, self.resized or self.size
        height, width = (
            short * side // min(image.shape[:2]) if self.center_crop else short for side in image.shape[:2]
        )
        rounded = int if self.library == "transformers" else round
        top, left = rounded((height - size) / 2), rounded((width - size) / 2)
        resampled = _resampled_as_published if self.library else _resampled
        return resampled(image, height, width, self.interpolation)[top : top + size, left : left + size]


def _are_eight_bit(black: float, white: float) -> bool:
    return black >= 0 and 1 < white <= 255


def _levelled(pixels: Array, black: float, white: float) -> Array:
    """Black becomes 0 and white 1. Nothing is clipped, but a mark for no data beyond them becomes black."""
    if not isinstance(pixels, np.ma.MaskedArray):
        return (pixels - np.float64(black)) / (white - black or 1)
    is_kept = ~np.ma.getmaskarray(pixels) | ((pixels.data >= black) & (pixels.data <= white))
    return _levelled(np.where(is_kept, pixels.data, np.float64(black)), black, white)


def described(preprocessing: Any) -> dict[str, Any]:
    """As it is stored. A workdir compares this with its own record, so a newer key appears only where it is set."""
    newer = {key: x for key, x in PhotoPreprocessing._field_defaults.items() if key not in ("channels", "levels")}
    return {key: value for key, value in preprocessing._asdict().items() if key not in newer or value != newer[key]}


def stack_images(images: Iterable[np.ndarray]) -> np.ndarray:
    """Images as a network takes them: [n, height, width, channels], in at most single precision."""
    return np.stack([np.atleast_3d(x.astype(np.float32) if x.dtype == np.float64 else x) for x in images])


def turned(images: Array, view: int) -> Array:
    """One of a square's eight symmetries. Views 0 to 3 are its rotations, the half turn second; the rest mirror."""
    return namespace(images).rot90(images[:, :, ::-1] if view >= 4 else images, (0, 2, 1, 3)[view % 4], (1, 2))


def image_digests(images: np.ndarray) -> np.ndarray:
    """A number for each prepared image, by which a network's training images are known again."""
    digests = (hashlib.sha256(image.astype("<f2", order="C").data).digest()[:8] for image in images)
    return np.frombuffer(b"".join(digests), "<u8")


def map_files(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """A thread takes several at once, since handing over a small file costs as much as reading it."""
    step = max(1, min(len(items) // (4 * usable_cores()), 64))
    with ThreadPoolExecutor(usable_cores()) as pool:
        runs = pool.map(lambda start: list(map(function, items[start : start + step])), range(0, len(items), step))
        return [result for run in runs for result in run]


def read_all(read: Callable[[Item], np.ndarray], items: Sequence[Item]) -> np.ndarray:
    return stack_images(map_files(read, items))
