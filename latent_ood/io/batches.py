"""From whatever `embed` is given to a network's checked input."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from latent_ood.devices import is_traced, use_jax
from latent_ood.errors import InputError
from latent_ood.files import as_path
from latent_ood.io.arrays import as_array
from latent_ood.io.decoding import is_image_object, read_picture
from latent_ood.io.images import PhotoPreprocessing, as_levels, map_files, stack_images
from latent_ood.io.listing import Listing, list_images
from latent_ood.io.pixels import as_grey, first_bands, has_white, mask_no_data, on_white
from latent_ood.kernels.arrays import Array, namespace

NETWORK_RANGE = (-1.0, 1.0)
_ROUNDING = 1e-6


class Batch(NamedTuple):
    """The images of one call. None is decoded yet."""

    items: Any  # files, objects and arrays, or one array [n, height, width, channels]
    value_range: tuple[float, float] | None = None  # of the arrays whose type has no white
    ids: list[str] | None = None
    labels: list[str] | None = None
    numbers: list[int] | None = None  # an image list's own labels


class Piece(NamedTuple):
    """Some rows of a batch, as the network takes them."""

    inputs: Array
    rows: list[int]  # those that could be read
    errors: dict[int, str]  # why each of the others could not
    bands: frozenset[int] = frozenset()  # the numbers of bands that its files have


def as_batch(images: Any, value_range: Any = None) -> Batch:
    if isinstance(images, str | os.PathLike):
        images = list_images(images)
    if isinstance(images, Listing):
        return Batch(images.files, _range_of([], value_range), images.ids, images.labels, images.numbers)
    if is_image_object(images):
        images = [images]
    if not isinstance(images, Iterable) or isinstance(images, Mapping):
        raise InputError(f"images must be a path, an image, an array or a list of them, not {type(images).__name__}")
    if getattr(images, "ndim", 1) != 1:
        array = _stacked(images)
        return Batch(array, _range_of([array], value_range))
    given = list(images)
    items = [_item(each) for each in given]
    ids = list(map(os.fspath, given)) if items and all(isinstance(each, Path) for each in items) else None
    return Batch(items, _range_of([each for each in items if isinstance(each, np.ndarray)], value_range), ids)


def read_piece(batch: Batch, rows: range, prepare: Any, legacy: bool = False) -> Piece:
    """`prepare` is the model's preprocessing."""
    if hasattr(batch.items, "ndim") and batch.value_range == NETWORK_RANGE:
        return Piece(_network_input(batch.items[rows.start : rows.stop], prepare), list(rows), {})
    if is_traced(batch.items):
        inputs = use_jax().vmap(lambda one: _from_array(one, batch.value_range, prepare, "each image"))(batch.items)
        return Piece(inputs if inputs.ndim == 4 else inputs[..., None], list(rows), {})

    def read(row: int) -> tuple[np.ndarray, int] | str:
        item = batch.items[row]
        try:
            if isinstance(item, np.ndarray):
                return _from_array(item, batch.value_range, prepare, f"image {row}"), 0
            name = f"number {row}" if is_image_object(item) else item
            picture = read_picture(item, prepare.channels, name, legacy)
            return prepare(picture.pixels, f"image {name}"), picture.bands
        except InputError as error:
            return str(error)

    results = dict(zip(rows, map_files(read, rows), strict=True))
    found = {row: result for row, result in results.items() if not isinstance(result, str)}
    none = np.empty((0, prepare.size, prepare.size, prepare.channels), np.float32)
    return Piece(
        stack_images(image for image, _ in found.values()) if found else none,
        list(found),
        {row: result for row, result in results.items() if isinstance(result, str)},
        frozenset(bands for _, bands in found.values()),
    )


def _item(image: Any) -> Any:
    if isinstance(image, str | os.PathLike):
        return as_path(image)
    if is_image_object(image):
        return image
    if (array := _numbers(image)).ndim not in (2, 3):
        raise InputError(f"each image must be [height, width] or [height, width, channels], not {list(array.shape)}")
    return _channels_last(array[None])[0]


def _stacked(images: Any) -> Array:
    array = _numbers(images)
    is_torch_colour = hasattr(images, "detach") and array.shape[:1] == (3,)
    if array.ndim == 2 or (array.ndim == 3 and (array.shape[-1] <= 4 or is_torch_colour)):
        raise InputError(f"images of shape {list(array.shape)} look like one image; give a batch, as images[None]")
    if array.ndim not in (3, 4):
        raise InputError(f"images must be [n, height, width, channels], not {list(array.shape)}")
    return _channels_last(array)


def _numbers(images: Any) -> Array:
    array = images if is_traced(images) or np.ma.isMaskedArray(images) else as_array(images, "images")
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise InputError(f"images must hold real numbers, not {array.dtype}")
    return array.astype(np.uint8) * np.uint8(255) if array.dtype == bool else array


def _channels_last(images: Array) -> Array:
    """The channels are an end of at most four, or else one that is under half as long as either side."""
    if 0 in images.shape[1:]:
        raise InputError(f"an image of shape {list(images.shape[1:])} has no pixels")
    if images.ndim == 3:
        return images[..., None]
    first, middle, last = images.shape[1:]
    if last <= 4 or (first > 4 and 2 * last < min(first, middle)):
        return images
    if first <= 4 or 2 * first < min(middle, last):
        return images.transpose(0, 2, 3, 1)
    raise InputError(f"no axis of an image of shape {[first, middle, last]} is clearly its channels; give 1 to 4, last")


def _range_of(arrays: list[Array], stated: Any) -> tuple[float, float] | None:
    """Judged over the whole call, since any one piece of it may be all bright."""
    if not (arrays := [array for array in arrays if not has_white(array.dtype)]):
        if stated is not None:
            raise InputError("value_range is for float, signed and 32-bit arrays; give `load_model` levels for others")
        return None
    if stated is not None:
        return as_levels(stated, "value_range")
    if whole := [array.dtype for array in arrays if array.dtype.kind != "f"]:
        raise InputError(f"{whole[0]} pixels have no white: give uint8 or uint16, or say value_range=(0, 255)")
    known = [array for array in arrays if not is_traced(array) and array.size]
    if known and all(array.min() >= -_ROUNDING and array.max() <= 1 + _ROUNDING for array in known):
        raise InputError(
            "float images that lie wholly in [0, 1] are ambiguous: say value_range=(0, 1) if 0 is black, "
            "or value_range=(-1, 1) if they are the network's own input"
        )
    return NETWORK_RANGE


def _network_input(images: Array, prepare: Any) -> Array:
    remedy = "for stored pixels, say value_range=(black, white)"
    if not is_traced(images) and not (np.abs(np.ma.filled(images, 2)) <= 1 + _ROUNDING).all():
        raise InputError(f"float images are the network's input, and must be finite and in [-1, 1]; {remedy}")
    if images.shape[1:] != (shape := (prepare.size, prepare.size, prepare.channels)):
        raise InputError(f"images in [-1, 1] are the network's input, {shape}, not {images.shape[1:]}; {remedy}")
    return namespace(images).asarray(images, np.float32)


def _from_array(pixels: Array, value_range: Any, prepare: Any, name: str) -> Array:
    if has_white(pixels.dtype):
        pixels = pixels if is_traced(pixels) or pixels.itemsize == 2 else np.asarray(pixels)  # 8 bits have no mask
    elif value_range == NETWORK_RANGE:
        return _network_input(pixels[None], prepare)[0]
    else:
        pixels = _unit_pixels(pixels, value_range[0], value_range[1], name)
        prepare = prepare._replace(levels=(0, 1)) if isinstance(prepare, PhotoPreprocessing) else prepare
    pixels = first_bands(on_white(pixels))
    return prepare(as_grey(pixels) if prepare.channels == 1 else pixels, name)


def _unit_pixels(pixels: Array, black: float, white: float, name: str) -> Array:
    if is_traced(pixels):
        return (pixels - black) / (white - black)
    with np.errstate(over="ignore", invalid="ignore"):
        unit = (np.ma.getdata(pixels).astype(np.float64) - black) / (white - black)
    outside = ~(np.abs(unit - 0.5) <= 0.5 + _ROUNDING)
    if not outside.any():
        return unit
    if (outside & ~np.ma.getmaskarray(mask_no_data(pixels))).any():
        raise InputError(f"{name} has values outside its value_range, [{black:g}, {white:g}]")
    return np.ma.array(np.where(outside, 0, unit), mask=outside)
