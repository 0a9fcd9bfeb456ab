"""Photographs by class, such as UC Merced's: from a folder, a zip or a prepared TFDS dataset."""

import hashlib
import re
import zlib
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from latent_ood.data.labelled import LabelledImages
from latent_ood.errors import InputError
from latent_ood.io.images import PhotoPreprocessing, read_all, read_image
from latent_ood.io.listing import list_images


def class_key(name: str) -> str:
    """`Golf Course` and `golfcourse` are one class."""
    return re.sub(r"[\s_-]", "", name.casefold())


def files_by_class(source: str) -> dict[str, list[Any]]:
    """An image's class is the folder that holds it. Every source gives the same order: by file name."""
    listing = list_images(source)
    folders = (PurePosixPath(Path(source).name, name).parent.name for name in listing.ids)
    pairs = zip(listing.labels or [] if source.startswith("tfds:") else folders, listing.files, strict=False)
    classes: dict[str, list[Any]] = {}
    for name, file in sorted(pairs, key=lambda pair: Path(pair[1].name).stem):
        classes.setdefault(class_key(name), []).append(file)
    return classes


def load_classes(files: dict[str, list[Any]], names: Sequence[str], size: int) -> LabelledImages:
    rows = [(name, file) for name in names for file in files[class_key(name)]]
    ids = [f"{name}/{Path(file.name).stem}" for name, file in rows]
    # One picture in two encodings is not identical, and would land on both sides of a split.
    if twice := [(a[1], b[1]) for (a, first), (b, second) in pairwise(zip(rows, ids, strict=True)) if first == second]:
        raise InputError(f"{twice[0][0]} and {twice[0][1]} have one class and name; keep one copy of the data")
    prepare = PhotoPreprocessing(size)
    return LabelledImages.of(
        read_all(lambda row: prepare(read_image(row[1], 3), row[1]).astype(np.float16), rows),
        names=[name for name, _ in rows],
        ids=ids,
    )


def held_out(photos: LabelledImages, share: float, seed: Sequence[int]) -> np.ndarray:
    """Marks that share of each class, keeping identical pictures on one side.

    A class's split depends on `seed` and its own pictures, so it is the same in every setting that has the class.
    """
    digests = [hashlib.sha256(image.tobytes()).hexdigest() for image in photos.images]
    _, first, picture, copies = np.unique(digests, return_index=True, return_inverse=True, return_counts=True)
    chosen = np.zeros(len(first), bool)
    for name in np.unique(photos.names):
        room = round(share * (photos.names == name).sum())
        own = picture[np.sort(first[photos.names[first] == name])]
        for index in np.random.RandomState([*seed, zlib.crc32(class_key(name).encode())]).permutation(own):
            if copies[index] <= room:
                chosen[index], room = True, room - copies[index]
    return chosen[picture]
