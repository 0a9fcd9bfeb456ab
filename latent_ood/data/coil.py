"""COIL-100 (Nene, Nayar and Murase 1996), made grey and small to pass for radar chips."""

from pathlib import Path

import numpy as np

from latent_ood.errors import InputError
from latent_ood.io.decoding import read_grey
from latent_ood.io.images import read_all, resize
from latent_ood.io.listing import image_files


def load_coil(folder: Path, size: int) -> np.ndarray:
    paths = [path for path in image_files(folder) if path.name.lower().startswith("obj")]
    if not paths:
        raise InputError(f"{folder} holds no COIL-100 images (obj<N>__<angle>.png)")
    return read_all(lambda path: 2 * resize(read_grey(path), size) - 1, paths)
