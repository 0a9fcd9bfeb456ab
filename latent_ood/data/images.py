"""Finding and decoding image files."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar
from zipfile import BadZipFile

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from latent_ood.errors import InputError
from latent_ood.runtime import usable_cores

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")

Item = TypeVar("Item")


def visible_files(folder: Path) -> list[Path]:
    """Every file under `folder`, sorted, without hidden ones and the clutter that macOS adds to archives."""
    found: list[Path] = []
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if not path.name.startswith(".") and path.name != "__MACOSX":
            found += visible_files(path) if path.is_dir() else [path]
    return found


def image_files(folder: Path) -> list[Path]:
    return [path for path in visible_files(folder) if path.suffix.lower() in IMAGE_SUFFIXES]


def to_unit_range(pixels: np.ndarray) -> np.ndarray:
    """Unsigned pixels as a share of their type's range. Other types have no white level, and stay as they are."""
    return pixels / np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else pixels.astype(np.float64)


def read_image(path: Path, channels: int) -> np.ndarray:
    """[height, width] for one channel, or RGB. At the file's full depth: in [0, 1] for 8 and 16 bits."""
    try:
        with path.open("rb") as file, Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored)
            deep = image.mode.startswith(("I", "F"))
            pixels = to_unit_range(np.asarray(image if deep else image.convert("L" if channels == 1 else "RGB")))
    except UnidentifiedImageError as error:
        raise InputError(f"cannot read image {path}: it is damaged, or in no known format") from error
    except (OSError, ValueError, SyntaxError, BadZipFile, zlib.error, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read image {path}: {error}") from error
    if not np.isfinite(pixels).all():
        raise InputError(f"image {path} holds NaN or infinity")
    return pixels


def read_grey(path: Path) -> np.ndarray:
    return read_image(path, 1)


def resize(image: np.ndarray, size: int) -> np.ndarray:
    """Antialiased bilinear resizing to a square, a channel at a time so that no depth is lost."""
    if image.ndim == 3:
        return np.stack([resize(image[..., channel], size) for channel in range(image.shape[-1])], -1)
    return np.asarray(Image.fromarray(image.astype(np.float32)).resize((size, size), Image.Resampling.BILINEAR))


class PhotoPreprocessing(NamedTuple):
    """How a photograph becomes a network's input: the whole of it, resized to a square, as RGB in [-1, 1]."""

    size: int
    channels: int = 3

    def __call__(self, pixels: np.ndarray, source: Path | str) -> np.ndarray:
        if pixels.min() < 0 or pixels.max() > 1:
            raise InputError(f"{source} has float or 32-bit pixels outside [0, 1], so its white level is unknown")
        image = 2 * resize(pixels, self.size) - 1
        return np.broadcast_to(np.atleast_3d(image), (self.size, self.size, 3)).astype(np.float16)


def stack_images(images: Iterable[np.ndarray]) -> np.ndarray:
    """Images as a network takes them: [n, height, width, channels], in at most single precision."""
    return np.stack([np.atleast_3d(x.astype(np.float32) if x.dtype == np.float64 else x) for x in images])


def turned(images: np.ndarray, view: int) -> np.ndarray:
    """One of a square's eight symmetries. Views 0 to 3 are its rotations, the half turn second; the rest mirror."""
    return np.rot90(images[:, :, ::-1] if view >= 4 else images, (0, 2, 1, 3)[view % 4], (1, 2))


def read_all(read: Callable[[Item], np.ndarray], items: Sequence[Item]) -> np.ndarray:
    with ThreadPoolExecutor(usable_cores()) as pool:
        return stack_images(pool.map(read, items))
