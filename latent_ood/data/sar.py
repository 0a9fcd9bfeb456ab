"""From radar magnitudes to a network's input: quarter-power magnitude (QPM), crop and scaling."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from latent_ood.devices import is_traced
from latent_ood.errors import InputError
from latent_ood.io.images import stack_images
from latent_ood.io.pixels import darkest_for_no_data, has_white, to_unit_range
from latent_ood.kernels.arrays import namespace, root

# MSTAR's headers state this range, and SAMPLE's decibel images span it.
_DECIBEL_RANGE = 64.0


class ChipPreprocessing(NamedTuple):
    """How a stored chip becomes a network's input."""

    size: int
    rendering: str  # what the pixels hold: "magnitude", "qpm" or "decibel"
    transpose: bool = False  # turns MSTAR (shadows up) to SAMPLE's orientation (shadows left)
    channels: int = 1

    def __call__(self, pixels: np.ndarray, source: Path | str) -> np.ndarray:
        """QPM, the central crop, and its range stretched to [-1, 1]. `source` names it in errors."""
        crop = center_crop(pixels.T if self.transpose else pixels, self.size, source)
        chip = to_unit_range(darkest_for_no_data(crop))
        xp = namespace(chip)
        if self.rendering == "decibel":
            chip = 10 ** (_DECIBEL_RANGE * (chip - 1) / 40)
        elif self.rendering == "magnitude":
            if not has_white(pixels.dtype) and not is_traced(chip) and chip.min() < 0:
                raise InputError(f"{source} has negative pixels, so it cannot hold magnitudes")
            chip = root(chip)
        return 2 * (chip - chip.min()) / xp.where((span := xp.ptp(chip)) > 0, span, 1) - 1


def center_crop(image: np.ndarray, size: int, source: Path | str) -> np.ndarray:
    """Chips are never resized: their scale is physical, and in MSTAR their size gives the class away."""
    height, width = image.shape
    if min(height, width) < size:
        raise InputError(f"{source} is {height}x{width} pixels, smaller than the {size}x{size} crop")
    top, left = (height - size) // 2, (width - size) // 2
    return image[top : top + size, left : left + size]


def match_clutter(chips: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Gives prepared chips the gain of `like`: the same median level, saturating above.

    8-bit MSTAR images clip their brightest returns. Chips from raw magnitudes do not, and come out darker.
    """
    medians = np.median(chips + 1, axis=(1, 2, 3), keepdims=True)
    return np.minimum((chips + 1) * np.median(like + 1) / np.maximum(medians, 1e-6) - 1, 1).astype(np.float32)


def rayleigh_noise(count: int, size: int, rng: np.random.RandomState) -> np.ndarray:
    prepare = ChipPreprocessing(size, "magnitude")
    return stack_images(prepare(rng.rayleigh(size=(size, size)), "noise") for _ in range(count))


def vehicle_name(name: str) -> str:
    """One spelling for a folder's `ZSU_23_4`, a Phoenix header's `zsu23-4_gun` and SAMPLE's `zsu23`."""
    bare = re.sub(r"_(gun|tank|transport|truck|bulldozer)$|[^a-z0-9]", "", name.lower())
    return {"zsu234": "zsu23"}.get(bare, bare)


def vehicle_labels(names: Iterable[str], classes: Iterable[str]) -> np.ndarray:
    """Each name's index in `classes`, or -1 for another vehicle."""
    index = {vehicle_name(name): label for label, name in enumerate(classes)}
    return np.array([index.get(vehicle_name(name), -1) for name in names], np.int32)
