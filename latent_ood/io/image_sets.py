"""Reading a whole set of images, in any form that people have, as a network's input."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from latent_ood.errors import InputError
from latent_ood.io import array_sets, tfds
from latent_ood.io.archives import reading
from latent_ood.io.array_sets import Arrays
from latent_ood.io.arrays import as_array
from latent_ood.io.batches import Batch, as_batch, read_piece
from latent_ood.io.image_lists import image_root, is_image_list, read_image_list
from latent_ood.io.images import PhotoPreprocessing, find_levels
from latent_ood.io.labels import name_text
from latent_ood.io.listing import Listing, contents_of, holds_files, list_contents, path_and_part

_ARRAY_FILES = {"*.npz": array_sets.read_npz, "*idx3-ubyte*": array_sets.read_mnist, "*.mat": array_sets.read_svhn}
_PIECE_PIXELS = 2**21  # prepared at a time, since they pass through single precision


class Images(NamedTuple):
    """A set of prepared images."""

    pixels: np.ndarray  # [n, size, size, 3], float16 in [-1, 1]
    names: np.ndarray | None  # [n], class names, if every image has one
    ids: np.ndarray  # [n], paths below the source, or the row numbers of arrays


def read_images(source: Any, prepare: PhotoPreprocessing) -> Images:
    """Reads and prepares every image of a source. The same pixels give the same bits from every form.

    Args:
        source: `PATH[:PART]`, `tfds:NAME[:SPLIT]`, `images`, `(images, labels)`, `(images, labels, value_range)`, or
            what `open_images` made of one. docs/reference/data.md lists the forms under "Image sets".
        prepare: the size, crop and levels.
    """
    batch = open_images(source)
    count, step = len(batch.items), max(64, _PIECE_PIXELS // prepare.size**2)
    pixels = np.empty((count, prepare.size, prepare.size, 3), np.float16)
    for start in range(0, count, step):
        pixels[start : start + step] = _prepared(batch, range(count)[start : start + step], prepare)
    names = None if batch.labels is None else np.array(batch.labels, str)
    return Images(pixels, names, np.array(batch.ids or range(count), str))


def open_images(source: Any) -> Batch:
    """Finds a source's images, and decodes none. Giving the result to `levels_of` and `read_images` opens it once."""
    if isinstance(source, Batch):
        return source
    if isinstance(source, Listing) or (isinstance(source, str) and source.startswith("tfds:")):
        return as_batch(source)
    if not isinstance(source, str | os.PathLike):
        return _open_arrays(source if isinstance(source, tuple) else (source,))
    path, part = path_and_part(source)
    for pattern, read in _ARRAY_FILES.items():
        if path.match(pattern) and path.is_file():
            with reading(path):
                return _open_arrays(read(path, part))
    if not holds_files(path):
        return as_batch(source)
    if meta := array_sets.find_cifar(contents := contents_of(path)):
        return _open_arrays(array_sets.read_cifar(contents, meta, part))
    return as_batch(list_contents(contents, part))


def levels_of(source: Any) -> tuple[float, float] | None:
    """Black and white for a source's float, signed and 32-bit files. Arrays have their `value_range` instead."""
    batch = open_images(source)
    return find_levels(batch.items) if batch.ids else None


def is_present(source: str) -> bool:
    """Whether the file or prepared TFDS set exists, a list's first image does, or a folder holds such a set."""
    if source.startswith("tfds:"):
        return tfds.is_prepared(source.removeprefix("tfds:"))
    path, part = path_and_part(source)
    if is_image_list(path):
        return image_root(path, read_image_list(path)[0][0]) is not None
    if source and path.is_dir() and not array_sets.find_cifar(contents := contents_of(path)):
        try:
            list_contents(contents, part)
        except InputError:  # it only has the name
            return False
    return bool(source) and path.exists()


def _open_arrays(given: tuple[Any, ...]) -> Batch:
    if not 1 <= len(given) <= 3:
        raise InputError("a set, as a tuple, is (images, labels) or (images, labels, value_range)")
    images, labels, value_range = Arrays(*given)
    with _range_hint():
        batch = as_batch(images, value_range)
    if not len(batch.items):
        raise InputError("the set holds no images")
    return batch if labels is None else batch._replace(labels=_class_names(labels, len(batch.items)))


def _class_names(labels: Any, count: int) -> list[str]:
    labels = as_array(labels, "labels")
    if labels.shape not in ((count,), (count, 1)):
        raise InputError(f"{count} images need one label each, not labels of shape {list(labels.shape)}")
    values = labels.astype(str).ravel().tolist() if labels.dtype.kind == "S" else labels.ravel().tolist()
    for value in values:
        if not isinstance(value, str | Integral) and not (isinstance(value, float) and value.is_integer()):
            raise InputError(f"labels must be whole numbers or text, not {value!r}")
    return list(map(name_text, values))


def _prepared(batch: Batch, rows: range, prepare: PhotoPreprocessing) -> np.ndarray:
    shapes = [(prepare.size, prepare.size, channels) for channels in (1, 3)]
    if isinstance(batch.items, np.ndarray) and batch.items.dtype == np.uint8 and batch.items.shape[1:] in shapes:
        # With nothing to resize, a pixel's input depends on its value alone.
        inputs = prepare._replace(size=16)(np.arange(256, dtype=np.uint8).reshape(16, 16), "")[..., 0]
        return inputs.clip(-1, 1).astype(np.float16).take(np.asarray(batch.items[rows.start : rows.stop]))
    with _range_hint():
        piece = read_piece(batch, rows, prepare._replace(channels=3))
        if piece.errors:
            raise InputError(piece.errors[min(piece.errors)])
    return piece.inputs.clip(-1, 1)


@contextmanager
def _range_hint() -> Iterator[None]:
    """The messages are `embed`'s, where `value_range` is an argument."""
    try:
        yield
    except InputError as error:
        if "value_range" not in str(error):
            raise
        raise InputError(f"{error}. A set is then (images, labels, value_range), or an .npz with that array") from error
