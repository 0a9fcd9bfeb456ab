"""Photographs by class, such as UC Merced's: from a folder, a zip or a prepared TFDS dataset."""

import hashlib
import re
import zlib
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path, PurePosixPath

import numpy as np

from latent_ood.data.labelled import LabelledImages
from latent_ood.errors import InputError
from latent_ood.io.archives import File
from latent_ood.io.decoding import read_image
from latent_ood.io.images import PhotoPreprocessing, read_all
from latent_ood.io.listing import list_images


def class_key(name: str) -> str:
    """`Golf Course` and `golfcourse` are one class."""
    return re.sub(r"[\s_-]", "", name.casefold())


def files_by_class(source: str, by_parent: bool = False) -> dict[str, list[tuple[str, File]]]:
    """Each class's files, with their paths below its folder less the suffix. Every source orders them by file name.

    The classes are those of `list_images`, or with `by_parent` the folders that directly hold the images.
    """
    listing = list_images(source)
    paths, labels = list(map(PurePosixPath, listing.ids)), listing.labels or []
    if by_parent and not source.startswith("tfds:"):
        labels = [path.parent.name or Path(source).name for path in paths]
    rows = []
    for label, path, file in zip(labels, paths, listing.files, strict=False):
        folders = path.parent.parts
        below = folders[folders.index(label) + 1 :] if label in folders and not by_parent else ()
        rows.append((path.stem, "/".join([*below, path.stem]), class_key(label), file))
    classes: dict[str, list[tuple[str, File]]] = {}
    for _, name, key, file in sorted(rows, key=lambda row: row[:2]):
        classes.setdefault(key, []).append((name, file))
    return classes


def load_classes(files: dict[str, list[tuple[str, File]]], names: Sequence[str], size: int) -> LabelledImages:
    rows = [(name, file) for name in names for _, file in files[class_key(name)]]
    ids = [f"{name}/{below}" for name in names for below, _ in files[class_key(name)]]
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
