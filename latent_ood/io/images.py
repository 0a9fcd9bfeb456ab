"""Decoding image files, and preparing photographs for a network."""

import hashlib
import io
import struct
import warnings
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NamedTuple, TypeVar
from zipfile import BadZipFile

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from latent_ood.devices import is_jax, use_jax
from latent_ood.errors import InputError
from latent_ood.kernels.arrays import Array, namespace
from latent_ood.parallel import usable_cores

MOST_PIXELS = 178_956_970  # Pillow's own limit
_UNREADABLE = (OSError, ValueError, SyntaxError, RuntimeError, BadZipFile, zlib.error, Image.DecompressionBombError)
_LUMA = np.array([0.299, 0.587, 0.114])

Item = TypeVar("Item")

# It warns from half its limit, and aerial images are that large.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


def to_unit_range(pixels: np.ndarray) -> np.ndarray:
    """8- and 16-bit pixels as a share of their type's range. Other types have no white level, and stay as they are."""
    return pixels / np.iinfo(pixels.dtype).max if has_white(pixels.dtype) else pixels.astype(np.float64)


def has_white(dtype: np.dtype) -> bool:
    return dtype.kind == "u" and dtype.itemsize <= 2


def read_image(path: Any, channels: int) -> np.ndarray:
    """Upright and opaque, in the file's own type: [height, width] if grey or one channel is asked for, else RGB."""
    try:
        with path.open("rb") as file:
            pixels = _decode(file, channels)
    except UnidentifiedImageError as error:
        raise InputError(f"cannot read image {path}: it is damaged, or in no known format") from error
    except _UNREADABLE as error:
        raise InputError(f"cannot read image {path}: {error}") from error
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        raise InputError(f"image {path} holds NaN or infinity")
    return pixels


def _decode(file: IO[bytes], channels: int) -> np.ndarray:
    start = file.read(26)
    file.seek(0)
    if start[:2] in (b"II", b"MM") and (deep := _deep_tiff(file)) is not None:
        return _upright(*deep, channels)
    with Image.open(file) as image:
        # Pillow would cut 16-bit colour to 8 bits. Bytes 24 and 25 of a PNG are its depth and its colour type.
        if image.format == "PNG" and start[24] == 16 and start[25]:
            from imagecodecs import png_decode

            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            file.seek(0)
            return _upright(png_decode(file.read()), orientation, channels)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            return np.asarray(image, np.uint16 if image.format == "PPM" and image.mode == "I" else None)
        mode = "L" if channels == 1 or image.mode in ("1", "L", "LA") else "RGB"
        opaque: Image.Image = image
        if image.has_transparency_data and image.format != "TIFF":  # a TIFF's fourth band is often infrared
            opaque = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.asarray(opaque if opaque.mode == mode else opaque.convert(mode))


def _deep_tiff(
    file: IO[bytes], wanted: Callable[[np.dtype], bool] = lambda dtype: True
) -> tuple[np.ndarray, int] | None:
    """The first page's pixels and orientation, unless it is one of the 8-bit kinds that Pillow reads."""
    import tifffile

    try:
        with tifffile.TiffFile(
            file if isinstance(file, io.BytesIO | io.BufferedReader) else io.BytesIO(file.read())
        ) as tiff:
            page = tiff.pages.first
            if (
                page.dtype is None
                or (page.dtype in (np.uint8, bool) and page.samplesperpixel <= 4)
                or not wanted(page.dtype)
            ):
                return None
            if page.size > 4 * MOST_PIXELS or page.imagewidth * page.imagelength > MOST_PIXELS:
                raise ValueError(f"its shape {page.shape} exceeds the limit of {MOST_PIXELS} pixels")
            pixels = np.moveaxis(page.asarray(), 0, -1) if page.axes == "SYX" else page.asarray()
            if pixels.dtype.kind == "c" or pixels.ndim not in (2, 3) or np.atleast_3d(pixels).shape[2] > 4:
                raise ValueError(f"it holds {pixels.dtype}{list(pixels.shape)}, which is neither grey nor RGB")
            inverted = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and has_white(pixels.dtype)
            return ~pixels if inverted else pixels, page.tags.valueof("Orientation", 1)
    except (IndexError, KeyError, TypeError, ArithmeticError, struct.error) as error:
        raise ValueError("it is damaged") from error
    finally:
        file.seek(0)


def _upright(pixels: np.ndarray, orientation: int, channels: int) -> np.ndarray:
    """Drops alpha, and applies one of EXIF's eight orientations."""
    if pixels.ndim == 3:
        pixels = pixels[..., 0] if pixels.shape[2] < 3 else pixels[..., :3]
    if pixels.ndim == 3 and channels == 1:
        grey = pixels @ _LUMA
        pixels = grey.round().astype(pixels.dtype) if has_white(pixels.dtype) else grey
    pixels = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def read_grey(path: Any) -> np.ndarray:
    return to_unit_range(read_image(path, 1))


def find_levels(files: Sequence[Any]) -> tuple[float, float] | None:
    """Black and white for the float, signed and 32-bit images among `files`: 0 and 1 if they all lie within that."""

    def extremes(file: Any) -> np.ndarray:
        try:
            with file.open("rb") as opened:
                deep = _deep_tiff(opened, lambda dtype: not has_white(dtype))
        except _UNREADABLE:  # `read_image` will name it
            deep = None
        if deep is None or not np.isfinite(pixels := _upright(*deep, 3)).all():
            return np.full(2, np.nan)
        return np.array(
            [np.quantile(pixels, 0.001, method="lower"), np.quantile(pixels, 0.999, method="higher")], float
        )

    tiffs = [file for file in files if file.name.lower().endswith((".tif", ".tiff"))]
    found = np.reshape(map_files(extremes, tiffs), (-1, 2))
    if np.isnan(found).all():
        return None
    low, high = float(np.nanmin(found)), float(np.nanmax(found))
    if low < -100 * abs(high) < 0:
        raise InputError(
            f"{tiffs[np.nanargmin(found[:, 0])]} has pixels of {low:g}, likely a mark for no data; replace them"
        )
    return min(0.0, low), 1.0 if 0 <= low <= high <= 1 else high


def resize(image: Array, size: int) -> Array:
    """Antialiased bilinear resizing to a square, a channel at a time so that no depth is lost."""
    if image.ndim == 3:
        return namespace(image).stack([resize(image[..., channel], size) for channel in range(image.shape[-1])], -1)
    plane = image / np.float32(np.iinfo(image.dtype).max) if has_white(image.dtype) else image.astype(np.float32)
    if is_jax(plane):  # the same filter
        return use_jax().image.resize(plane, (size, size), "bilinear")
    return np.asarray(Image.fromarray(plane).resize((size, size), Image.Resampling.BILINEAR))


class PhotoPreprocessing(NamedTuple):
    """How a photograph becomes a network's input: the whole of it, resized to a square, as RGB in [-1, 1]."""

    size: int
    channels: int = 3
    levels: Sequence[float] | None = None  # black and white, for pixels whose type does not say

    def __call__(self, pixels: np.ndarray, source: Any) -> np.ndarray:
        pixels = pixels[..., :3] if pixels.ndim == 3 else pixels
        if not has_white(pixels.dtype) and self.levels is not None:
            pixels = (pixels - np.float64(self.levels[0])) / (self.levels[1] - self.levels[0] or 1)
        elif not has_white(pixels.dtype) and (pixels.min() < 0 or pixels.max() > 1):
            raise InputError(
                f"{source} has float or 32-bit pixels outside [0, 1], so its white level is unknown; "
                "give levels to `detect fit` or `load_model`"
            )
        xp = namespace(pixels)
        return xp.broadcast_to(xp.atleast_3d(2 * resize(pixels, self.size) - 1), (self.size, self.size, 3))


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


def map_files(function: Callable[[Item], np.ndarray], items: Sequence[Item]) -> list[np.ndarray]:
    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(function, items))


def read_all(read: Callable[[Item], np.ndarray], items: Sequence[Item]) -> np.ndarray:
    return stack_images(map_files(read, items))
