"""Small pictures for a page, found by id."""

import base64
import io
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from latent_ood.errors import InputError

if TYPE_CHECKING:  # a page with no pictures does not wait for Pillow
    from latent_ood.io.archives import File
    from latent_ood.io.listing import Listing

Finder = Callable[[object], "File | None"]  # from an id to its image, if it has one

_SIDE = 144


def among(listing: "Listing | None") -> Finder:
    """Finds the listed images. With no listing it finds none."""
    places = {name: place for place, name in enumerate(listing.ids)} if listing else {}
    return lambda name: listing.files[places[str(name)]] if listing and str(name) in places else None


def below(folder: Path) -> Finder:
    """Takes ids as paths. They come from a data file, so none may lead out of the folder, by `..`, `/` or a link."""
    root = folder.resolve()

    def find(name: object) -> Path | None:
        for spelling in (str(name), str(name).replace("\\", "/")):
            with suppress(OSError, ValueError, RuntimeError):  # text that is no path, or a loop of links
                if (path := (root / spelling).resolve()).is_relative_to(root) and path.is_file():
                    return path
        return None

    return find


def thumbnail(file: "File | None") -> str | None:
    """A JPEG in base 64. What is missing or damaged has none, and is shown by name."""
    if file is None:
        return None
    from PIL import Image

    from latent_ood.io.decoding import read_image
    from latent_ood.io.images import resize
    from latent_ood.io.pixels import darkest_for_no_data, has_white

    try:
        pixels = darkest_for_no_data(read_image(file, 3))
    except InputError:
        return None
    small = resize(pixels, _SIDE)
    small = small if has_white(pixels.dtype) and pixels.itemsize == 1 else (small - small.min()) / (np.ptp(small) or 1)
    Image.fromarray((255 * small).round().astype(np.uint8)).save(encoded := io.BytesIO(), "jpeg", quality=88)
    return base64.b64encode(encoded.getvalue()).decode()
