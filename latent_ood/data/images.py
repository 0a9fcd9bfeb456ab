"""Finding and decoding image files."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image, ImageOps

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
    """Integer pixels as a share of their type's range; floats as they are."""
    return pixels / np.iinfo(pixels.dtype).max if pixels.dtype.kind in "iu" else pixels.astype(np.float64)


def read_grey(path: Path) -> np.ndarray:
    """One channel, [height, width], at the file's full depth: in [0, 1] unless the file holds floats."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            deep = image.mode.startswith(("I", "F"))
            pixels = to_unit_range(np.asarray(image if deep else image.convert("L")))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read image {path}: {error}") from error
    if not np.isfinite(pixels).all():
        raise InputError(f"image {path} holds NaN or infinity")
    return pixels


def resize(image: np.ndarray, size: int) -> np.ndarray:
    """Antialiased bilinear resizing of one channel to a square."""
    resized = Image.fromarray(image.astype(np.float32)).resize((size, size), Image.Resampling.BILINEAR)
    return np.asarray(resized)


def stack_images(images: Iterable[np.ndarray]) -> np.ndarray:
    """Grey images as a network takes them: [n, height, width, 1], float32."""
    return np.stack([image.astype(np.float32) for image in images])[..., None]


def read_all(read: Callable[[Item], np.ndarray], items: Sequence[Item]) -> np.ndarray:
    with ThreadPoolExecutor(usable_cores()) as pool:
        return stack_images(pool.map(read, items))
