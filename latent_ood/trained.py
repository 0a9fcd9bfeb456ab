"""A trained network with its preprocessing: a seed of a workdir, or published weights."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import linen as nn
from ml_collections import ConfigDict

from latent_ood.data.images import PhotoPreprocessing, image_files, read_all, read_image, to_unit_range, turned
from latent_ood.data.sar import ChipPreprocessing
from latent_ood.embedding import Embedding, combine
from latent_ood.errors import InputError
from latent_ood.models.inference import run_batches
from latent_ood.models.pretrained import Pretrained, load_pretrained
from latent_ood.models.resnet20 import ResNet20
from latent_ood.models.resnet50 import ResNet50
from latent_ood.training import checkpoints
from latent_ood.workdir import Workdir

PathLike = str | os.PathLike[str]

# The networks that an open-set study can train, and their heads.
OPEN_SET_HEADS = {"subspace": "cosine", "softmax": "linear", "enn": "evidential", "dpn": "linear"}

_CHUNK_PIXELS = 2**24  # decoded at a time


def build_network(
    config: ConfigDict, num_classes: int, name: str = "", pretrained: Pretrained | None = None, dtype: str = "float32"
) -> nn.Module:
    model = config.model
    if config.study == "shift":
        return ResNet20(num_classes, model.width, model.blocks, dtype, model.head)
    options = {"head": OPEN_SET_HEADS[name], "dtype": dtype}
    if pretrained is not None:
        return pretrained.network(num_classes, frozen_blocks=model.frozen_blocks, **options)
    return {"resnet20": ResNet20, "resnet50": ResNet50}[model.backbone](num_classes, **options)


class View(NamedTuple):
    """One turn of some images, ready for the trained part of a network."""

    inputs: np.ndarray
    frozen_layers: dict[str, np.ndarray]


def frozen_view(pretrained: Pretrained | None, frozen_blocks: int, images: np.ndarray, view: int) -> View:
    """The part of the work that no seed or method changes."""
    images = turned(images, view)
    if pretrained is None:
        return View(images, {})
    at_cut, layers = run_batches(pretrained.frozen_stages(frozen_blocks), pretrained.variables, images)
    return View(images if at_cut is None else at_cut, layers)


@dataclass(frozen=True)
class TrainedModel:
    network: nn.Module = field(repr=False)
    variables: dict[str, Any] = field(repr=False)
    classes: tuple[str, ...] = field(repr=False)  # in the order of the logits
    preprocessing: ChipPreprocessing | PhotoPreprocessing
    views: int = 1  # how many of an image's turns and flips are averaged
    pretrained: Pretrained | None = None  # what a fine-tuned network started from

    def embed(self, images: PathLike | Sequence[PathLike] | Any, views: int | None = None) -> Embedding:
        """Features, logits and named layers, a row an image.

        A folder, a file, a list of files or an integer array holds stored pixels, and gets the preprocessing of the
        training files. A float array in [-1, 1] is taken as the network's input.
        """
        views = self.views if views is None else views
        if views not in range(1, 9):
            raise InputError(f"views must be from 1 to 8, not {views!r}")
        items = _listed(images)
        size = max(64, _CHUNK_PIXELS // self.preprocessing.size**2 // 64 * 64)
        cut, parts = getattr(self.network, "frozen_blocks", 0), []
        for start in range(0, max(len(items), 1), size):
            inputs = self._prepared(items[start : start + size], start)
            parts.append(self.finish(frozen_view(self.pretrained, cut, inputs, view) for view in range(views)))
        return combine(parts, np.concatenate)

    def finish(self, views: Iterable[View]) -> Embedding:
        """Runs the trained part on each view, and averages."""
        parts = []
        for view in views:
            features, logits, layers = run_batches(self.network, self.variables, view.inputs)
            parts.append(Embedding(features, logits, view.frozen_layers | layers))
        return combine(parts, lambda arrays: np.mean(arrays, 0))

    def _prepared(self, items: Any, start: int) -> np.ndarray:
        prepare, size, channels = self.preprocessing, self.preprocessing.size, self.preprocessing.channels
        if not len(items):
            return np.empty((0, size, size, channels), np.float32)
        if isinstance(items, list):
            return read_all(lambda path: prepare(read_image(path, channels), path), items)
        if items.ndim == 3 and items.shape[-1] in (1, 3, 4):
            raise InputError(f"images of shape {list(items.shape)} look like one image; give a batch, as images[None]")
        array = items[..., None] if items.ndim == 3 else items
        if array.ndim != 4 or array.shape[-1] not in (1, channels) or array.dtype.kind not in "iuf":
            raise InputError(f"images must be [n, height, width, {channels}], not {items.dtype}{list(items.shape)}")
        if array.dtype.kind != "f":
            if array.dtype not in (np.uint8, np.uint16):
                raise InputError(f"stored pixels must be uint8 or uint16, so that white is known, not {array.dtype}")
            pixels = array[..., 0] if array.shape[-1] == 1 else array
            return read_all(lambda i: prepare(to_unit_range(pixels[i]), f"image {start + i}"), range(len(array)))
        if array.shape[1:] != (size, size, channels):
            raise InputError(f"float images are the network's input, {(size, size, channels)}, not {array.shape[1:]}")
        if not (in_range := (np.abs(array) <= 1 + 1e-6).all((1, 2, 3))).all():
            raise InputError(f"float images must lie in [-1, 1], and image {start + in_range.argmin()} does not")
        return array.astype(np.float32, copy=False)


class _HubModel(TrainedModel):
    """Nothing in it was fine-tuned, so its own stages are the frozen ones."""

    def finish(self, views: Iterable[View]) -> Embedding:
        embedding = super().finish(views)
        return replace(
            embedding, layers={f"frozen_{name}": x for name, x in embedding.layers.items()} | embedding.layers
        )


def _listed(images: Any) -> list[Path] | np.ndarray:
    if isinstance(images, str | os.PathLike):
        paths = image_files(Path(images)) if Path(images).is_dir() else [Path(images)]
        if not paths:
            raise InputError(f"{images} holds no images")
        return paths
    if isinstance(images, Sequence) and images and isinstance(images[0], str | os.PathLike):
        return [Path(path) for path in images]
    return np.atleast_1d(np.asarray(images))


def require_trained(workdir: Workdir, config: ConfigDict, seed: int, network: str = "") -> None:
    done = max(checkpoints.saved_epochs(workdir.checkpoints(seed, network)), default=0)
    if done < config.train.epochs:
        which = f"{network} seed {seed} of {workdir.path}".lstrip()
        raise InputError(f"{which} has {done} of {config.train.epochs} epochs: run `train` first")


def load_model(source: PathLike, seed: int = 0, network: str | None = None) -> TrainedModel:
    """Loads a seed of a workdir, or a ResNet-50 by hub name or from a folder of weights. It computes in float32.

    `network` chooses among an open-set study's: subspace (the default), softmax, enn or dpn.
    """
    path = Path(source)
    if not path.exists() and len(path.parts) > 1 and path.parent.exists():
        raise InputError(f"{source} does not exist")  # a mistyped workdir, which the hub need not hear of
    if not path.exists() or path.is_file() or (path / "model.safetensors").exists():
        weights = load_pretrained(os.fspath(source))
        return _HubModel(
            weights.network(len(weights.classes)), weights.variables, weights.classes, PhotoPreprocessing(224)
        )
    workdir = Workdir(path)
    config, record = workdir.read()
    names = list(OPEN_SET_HEADS) if config.study == "open_set" else [""]
    if network is not None and network not in names:
        raise InputError(f"{source} has no network {network!r}")
    name = network or names[0]
    require_trained(workdir, config, seed, name)
    pretrained = Pretrained.open(workdir.pretrained) if config.model.get("weights", "none") != "none" else None
    stored = record["preprocessing"]
    return TrainedModel(
        build_network(config, len(record["classes"]), name, pretrained),
        checkpoints.restore_variables(workdir.checkpoints(seed, name), config.train.epochs),
        tuple(record["classes"]),
        ChipPreprocessing(**stored) if "rendering" in stored else PhotoPreprocessing(**stored),
        config.model.get("views", 1),
        pretrained,
    )
