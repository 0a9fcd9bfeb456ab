"""A trained seed, loaded from its workdir."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from flax import linen as nn
from ml_collections import ConfigDict

from latent_ood.data.images import image_files, read_all, read_grey, to_unit_range
from latent_ood.data.sar import Preprocessing
from latent_ood.errors import InputError
from latent_ood.models.embedding import Embedding, embed
from latent_ood.models.resnet20 import ResNet20
from latent_ood.training import checkpoints
from latent_ood.workdir import Workdir

PathLike = str | os.PathLike[str]


def build_network(config: ConfigDict, num_classes: int, dtype: str = "float32") -> nn.Module:
    return ResNet20(num_classes, config.model.width, config.model.blocks, dtype)


@dataclass(frozen=True)
class TrainedModel:
    network: nn.Module = field(repr=False)
    variables: dict[str, Any] = field(repr=False)
    classes: tuple[str, ...]  # in the order of the logits
    preprocessing: Preprocessing

    def embed(self, images: PathLike | Sequence[PathLike] | Any) -> Embedding:
        """Features, logits and named layers, a row an image.

        A folder, a file, a list of files or an integer array holds stored pixels, and gets the preprocessing of the
        training files. A float array [n, size, size] in [-1, 1] is taken as the network's input.
        """
        return embed(self.network, self.variables, self._inputs(images))

    def _inputs(self, images: Any) -> np.ndarray:
        if isinstance(images, str | os.PathLike):
            folder = Path(images)
            images = image_files(folder) if folder.is_dir() else [folder]
            if not images:
                raise InputError(f"{folder} holds no images")
        if isinstance(images, Sequence) and images and isinstance(images[0], str | os.PathLike):
            return read_all(lambda path: self.preprocessing(read_grey(Path(path)), path), images)

        array, size = np.asarray(images), self.preprocessing.size
        grey = array[..., 0] if array.ndim == 4 and array.shape[-1] == 1 else array
        if grey.ndim != 3 or grey.dtype.kind not in "iuf":
            raise InputError(f"images must be real and grey, [n, height, width], not {array.dtype}{list(array.shape)}")
        if not len(grey):
            return np.empty((0, size, size, 1), np.float32)
        if grey.dtype.kind != "f":
            return read_all(lambda i: self.preprocessing(to_unit_range(grey[i]), f"image {i}"), range(len(grey)))
        if grey.shape[1:] != (size, size):
            raise InputError(f"float images are the network's input and must be {size}x{size}, not {grey.shape[1:]}")
        if not (in_range := (np.abs(grey) <= 1 + 1e-6).all((1, 2))).all():
            raise InputError(f"float images must lie in [-1, 1], and image {in_range.argmin()} does not")
        return grey[..., None].astype(np.float32, copy=False)


def require_trained(workdir: Workdir, config: ConfigDict, seed: int) -> None:
    done = max(checkpoints.saved_epochs(workdir.checkpoints(seed)), default=0)
    if done < config.train.epochs:
        raise InputError(f"seed {seed} of {workdir.path} has {done} of {config.train.epochs} epochs: run `train` first")


def load_model(workdir: PathLike, seed: int = 0) -> TrainedModel:
    """The network that `seed` ended with. It computes in float32, whatever it trained in."""
    folder = Workdir(Path(workdir))
    config, record = folder.read()
    require_trained(folder, config, seed)
    return TrainedModel(
        build_network(config, len(record["classes"])),
        checkpoints.restore_variables(folder.checkpoints(seed), config.train.epochs),
        tuple(record["classes"]),
        Preprocessing(**record["preprocessing"]),
    )
