"""From images to an `Embedding`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import traverse_util

from latent_ood.data.sar import ChipPreprocessing
from latent_ood.devices import is_jax, is_traced, placed_like
from latent_ood.embedding import Embedding, Head, PackedModel, combine
from latent_ood.errors import InputError
from latent_ood.io.images import PhotoPreprocessing, has_white, image_digests, read_all, read_image, turned
from latent_ood.io.listing import Listing, list_images
from latent_ood.kernels.arrays import Array, namespace
from latent_ood.models.inference import round_size, run_batches
from latent_ood.models.pretrained import Pretrained
from latent_ood.models.resnet20 import ResNet20
from latent_ood.models.resnet50 import ResNet50

PathLike = str | os.PathLike[str]
Preprocessing = ChipPreprocessing | PhotoPreprocessing


class View(NamedTuple):
    """One turn of some images, ready for the trained part of a network."""

    inputs: Array
    frozen_layers: dict[str, Array]


def frozen_view(pretrained: Pretrained | None, frozen_blocks: int, images: Array, view: int) -> View:
    """The part of the work that no seed or method changes."""
    images = turned(images, view)
    if pretrained is None:
        return View(images, {})
    at_cut, layers = run_batches(pretrained.frozen_stages(frozen_blocks), pretrained.variables, images)
    return View(images if at_cut is None else at_cut, layers)


def stored_preprocessing(stored: dict[str, Any]) -> Preprocessing:
    return ChipPreprocessing(**stored) if "rendering" in stored else PhotoPreprocessing(**stored)


@dataclass(frozen=True, eq=False)
class TrainedModel:
    network: nn.Module = field(repr=False)
    variables: dict[str, Any] = field(repr=False)
    classes: tuple[str, ...] = field(repr=False)  # in the order of the logits
    preprocessing: Preprocessing
    views: int = 1  # how many of an image's turns and flips are averaged
    pretrained: Pretrained | None = None  # what a fine-tuned network started from
    published: bool = False  # nothing in it was fine-tuned, so its own stages are the frozen ones
    trained_on: np.ndarray | None = field(default=None, repr=False)  # digests of its training images, if known

    @property
    def head(self) -> Head | None:
        """The last layer, if it is linear."""
        layer = self.variables["params"].get("head")
        return Head(layer["kernel"], layer["bias"]) if self.network.head == "linear" else None

    def embed(self, images: PathLike | Sequence[PathLike] | Any, views: int | None = None) -> Embedding:
        """Features, logits and named layers, a row an image; for files, also ids and class folders as labels.

        A folder, a zip, `tfds:NAME`, files or an integer array hold stored pixels, and get the preprocessing of the
        training files. A float array in [-1, 1] is taken as the network's input.

        An array of images may be traced. The record then has only features, logits and layers, which are NaN for an
        image that holds NaN or infinity.
        """
        if is_traced(images):
            inputs = self._prepared(_listed(images), 0)
            is_finite = jnp.isfinite(inputs).all((1, 2, 3))[:, None]
            record = self._with_views(views)._outputs(jnp.where(is_finite[..., None, None], inputs, 0))
            outputs = Embedding(record.features, record.logits, record.layers)
            return jax.tree.map(lambda x: jnp.where(is_finite, x, jnp.nan), outputs)
        record = combine(list(self.stream(images, views)), np.concatenate)
        return jax.tree.map(lambda x: placed_like(x, images), record) if is_jax(images) else record

    def stream(self, images: Any, views: int | None = None) -> Iterator[Embedding]:
        """`embed` in pieces, for more images than memory holds. The next piece is decoded while one is computed."""
        model, listing = self._with_views(views), _listed(images)
        items = listing.files if isinstance(listing, Listing) else listing
        size = 8 * round_size(self.preprocessing.size**2)
        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(self._prepared, items[:size], 0)
            for start in range(0, max(len(items), 1), size):
                inputs, rows = coming.result(), slice(start, start + size)
                coming = reader.submit(self._prepared, items[rows.stop : rows.stop + size], rows.stop)
                part = model._outputs(inputs)
                part.model = model.packed
                if self.trained_on is not None:
                    part.seen = np.isin(image_digests(inputs), self.trained_on)
                if isinstance(listing, Listing):
                    part.ids, part.labels = (
                        np.array(listing.ids[rows]),
                        listing.labels and np.array(listing.labels[rows]),
                    )
                yield part

    def finish(self, views: Iterable[View]) -> Embedding:
        """Runs the trained part on each view, and averages."""
        parts = []
        for view in views:
            features, logits, layers = run_batches(self.network, self.variables, view.inputs)
            frozen = {f"frozen_{name}": x for name, x in layers.items()} if self.published else view.frozen_layers
            parts.append(Embedding(features, logits, frozen | layers, head=self.head, classes=self.classes))
        return combine(parts, lambda arrays: namespace(*arrays).stack(arrays).mean(0))

    @cached_property
    def packed(self) -> PackedModel:
        settings = {each.name: getattr(self.network, each.name) for each in fields(self.network)}
        description = {
            "backbone": type(self.network).__name__,
            "network": {key: value for key, value in settings.items() if key not in ("parent", "name")},
            "classes": self.classes,
            "preprocessing": self.preprocessing._asdict(),
            "views": self.views,
            "published": self.published,
        }
        tree = {"variables": self.variables, "pretrained": self.pretrained.variables if self.pretrained else {}}
        seen = {} if self.trained_on is None else {"trained_on": self.trained_on}
        return PackedModel(description, traverse_util.flatten_dict(tree, sep="/") | seen)

    @classmethod
    def unpacked(cls, packed: PackedModel) -> "TrainedModel":
        stored, tree = packed.description, traverse_util.unflatten_dict(packed.arrays, sep="/")
        settings: dict[str, Any] = {key: tuple(x) if isinstance(x, list) else x for key, x in stored["network"].items()}
        return cls(
            {"ResNet20": ResNet20, "ResNet50": ResNet50}[stored["backbone"]](**settings),
            tree["variables"],
            tuple(stored["classes"]),
            stored_preprocessing(stored["preprocessing"]),
            stored["views"],
            Pretrained(tree["pretrained"]) if "pretrained" in tree else None,
            stored["published"],
            tree.get("trained_on"),
        )

    def _with_views(self, views: int | None) -> "TrainedModel":
        model = self if views is None else replace(self, views=views)
        if model.views not in range(1, 9):
            raise InputError(f"views must be from 1 to 8, not {model.views!r}")
        return model

    def _outputs(self, inputs: Array) -> Embedding:
        cut = getattr(self.network, "frozen_blocks", 0)
        return self.finish(frozen_view(self.pretrained, cut, inputs, view) for view in range(self.views))

    def _prepared(self, items: Any, start: int) -> Array:
        prepare, size, channels = self.preprocessing, self.preprocessing.size, self.preprocessing.channels
        if not len(items):
            return np.empty((0, size, size, channels), np.float32)
        if isinstance(items, list):
            return read_all(lambda path: prepare(read_image(path, channels), path), items)
        array = items[..., None] if items.ndim == 3 else items
        if array.ndim != 4 or array.shape[-1] not in (1, channels) or array.dtype.kind not in "iuf":
            raise InputError(f"images must be [n, height, width, {channels}], not {items.dtype}{list(items.shape)}")
        if array.dtype.kind != "f":
            if not has_white(array.dtype):
                raise InputError(f"stored pixels must be uint8 or uint16, so that white is known, not {array.dtype}")
            pixels = array[..., 0] if array.shape[-1] == 1 else array
            if is_traced(pixels):
                return jax.vmap(lambda one: jnp.atleast_3d(prepare(one, "each image")))(pixels)
            return read_all(lambda i: prepare(pixels[i], f"image {start + i}"), range(len(array)))
        if array.shape[1:] != (size, size, channels):
            raise InputError(f"float images are the network's input, {(size, size, channels)}, not {array.shape[1:]}")
        if not is_traced(array) and not (in_range := (np.abs(array) <= 1 + 1e-6).all((1, 2, 3))).all():
            raise InputError(f"float images must lie in [-1, 1], and image {start + in_range.argmin()} does not")
        return array.astype(np.float32, copy=False)


def _listed(images: Any) -> Listing | Array:
    if isinstance(images, Listing):
        return images
    if isinstance(images, str | os.PathLike):
        return list_images(images)
    if isinstance(images, Sequence) and images and isinstance(images[0], str | os.PathLike):
        return Listing(list(map(os.fspath, images)), list(map(Path, images)), None, 0)
    if isinstance(images, Sequence) and len(shapes := {np.shape(image) for image in images}) > 1:
        raise InputError(f"arrays of {len(shapes)} shapes cannot be one batch; embed each shape alone, or give files")
    array = jnp.atleast_1d(images) if is_traced(images) else np.atleast_1d(np.asarray(images))
    if array.ndim == 3 and array.shape[-1] in (1, 3, 4):
        raise InputError(f"images of shape {list(array.shape)} look like one image; give a batch, as images[None]")
    return array
