"""Finding a model's weights, and building its network."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from flax import linen as nn
from ml_collections import ConfigDict

from latent_ood import plugins
from latent_ood.devices import use_jax
from latent_ood.errors import InputError
from latent_ood.files import as_path, replacing
from latent_ood.io import detector_folder
from latent_ood.io.images import PhotoPreprocessing, as_levels
from latent_ood.io.listing import existing_path
from latent_ood.io.weights import holds_weights, load_published
from latent_ood.models.catalogue import BACKBONES
from latent_ood.models.contract import Variables
from latent_ood.models.own import OwnNetwork
from latent_ood.models.pretrained import Pretrained
from latent_ood.trained.model import PathLike, TrainedModel, stored_preprocessing
from latent_ood.training import checkpoints
from latent_ood.workdir import Workdir

# The open-set study's networks and their heads. Any other study trains one network, with no name.
OPEN_SET_HEADS = {"subspace": "cosine", "softmax": "linear", "enn": "evidential", "dpn": "linear"}


def build_network(
    config: ConfigDict, num_classes: int, name: str = "", pretrained: Pretrained | None = None, dtype: str = "float32"
) -> nn.Module:
    model = config.model
    options = {"head": OPEN_SET_HEADS[name] if name else model.head, "dtype": dtype}
    if model.module != "":
        return OwnNetwork.of(model.module, num_classes, **options)
    if pretrained is not None:
        return pretrained.network(num_classes, frozen_blocks=model.frozen_blocks, **options)
    sizes = {key: model[key] for key in ("width", "blocks", "cells") if model.backbone == "resnet20"}
    return BACKBONES[model.backbone](num_classes, **sizes, **options)


def require_trained(workdir: Workdir, config: ConfigDict, seed: int, network: str = "") -> None:
    done = max(checkpoints.saved_epochs(workdir.checkpoints(seed, network)), default=0)
    if done < config.train.epochs:
        which = f"{network} seed {seed} of {workdir.path}".lstrip()
        how = f", with a method that uses {network}" if network and not done else ""
        raise InputError(f"{which} has {done} of {config.train.epochs} epochs: run `train` first{how}")


def trained_variables(workdir: Workdir, config: ConfigDict, seed: int, network: str = "") -> Variables:
    require_trained(workdir, config, seed, network)
    return checkpoints.read(workdir.checkpoints(seed, network), config.train.epochs).variables


def verified(model: TrainedModel, checkpoint: Path, keep: bool = False) -> TrainedModel:
    """A user's module is known again by its outputs on a fixed image. `keep` stores them, the first time."""
    if (file := checkpoint / "probed.npy").exists():
        return model.checked(np.load(file))
    if keep and isinstance(model.network, OwnNetwork):
        with replacing(file) as partial:
            np.save(partial, model.probed)
    return model


def load_model(
    source: PathLike,
    seed: int = 0,
    network: str | None = None,
    levels: Sequence[float] | None = None,
    module: Any = None,
) -> TrainedModel:
    """Loads a network with its preprocessing. It computes in float32, and runs no code but the `module` that you give.

    Args:
        source: a workdir, a saved detector's folder, a hub name such as "facebook/dinov2-small", or a folder of
            published weights. A published ResNet, ViT or DINOv2 prepares images as its own files say.
        seed: which of a workdir's seeds.
        network: which of an open-set study's networks: subspace (the default), softmax, enn or dpn.
        levels: the black and white of photographs, such as (0, 4095), in place of their type's.
        module: for a model that was trained from your own Flax module, that module again: itself, or as
            "FILE.py:NAME". It gets the arguments that it had.

    Returns:
        A `TrainedModel`.

    Raises:
        InputError: if the source cannot be found or read, the seed is not fully trained, the architecture is not one of
            ours, or your module is missing or has changed.

    Example:
        >>> model = lo.load_model("runs/demo", seed=0)
        >>> model.embed(np.zeros((2, 32, 32), np.uint8)).logits.shape
        (2, 10)
    """
    use_jax()
    path = as_path(source)
    if path.is_symlink() or (len(path.parts) > 1 and path.parent.exists()):
        existing_path(source)  # the hub need not hear of a mistyped workdir
    if (path / detector_folder.MARKER).exists():
        if (packed := detector_folder.read_model(path)) is None:
            raise InputError(f"the detector {source} was fitted on features, and holds no model")
        model = TrainedModel.unpacked(packed, module)
    elif not path.exists() or path.is_file() or holds_weights(path):
        weights, classes, preprocessing = load_published(os.fspath(source))
        model = TrainedModel(weights.whole, weights.variables, classes, preprocessing, published=True)
    else:
        model = _load_seed(Workdir(path), seed, network, module)
    if levels is None:
        return model
    if not isinstance(model.preprocessing, PhotoPreprocessing):
        raise InputError("levels are for a model of photographs; a radar chip is stretched to its own range")
    given = model.preprocessing._replace(levels=as_levels(levels, "levels"), levels_given=True)
    return replace(model, preprocessing=given)


def _load_seed(workdir: Workdir, seed: int, network: str | None, module: Any) -> TrainedModel:
    config, record = workdir.read()
    names = list(OPEN_SET_HEADS) if config.study == "open_set" else [""]
    if network is not None and network not in names:
        raise InputError(f"{workdir.path} has no network {network!r}")
    if seed >= config.num_seeds and not any(workdir.checkpoints(seed, name).exists() for name in names):
        raise InputError(f"{workdir.path} has seeds 0 to {config.num_seeds - 1}, not {seed}")
    name = network or next((name for name in names if workdir.checkpoints(seed, name).exists()), names[0])
    variables = trained_variables(workdir, config, seed, name)
    pretrained = None if config.model.weights == "none" else Pretrained.open(workdir.pretrained)
    if config.model.module != "":
        config.model.module = plugins.restored(config.model.module, module)
    model = TrainedModel(
        build_network(config, len(record["classes"]), name, pretrained),
        variables,
        tuple(record["classes"]),
        stored_preprocessing(record["preprocessing"]),
        config.model.views,
        pretrained,
        trained_on=workdir.training_digests(),
    )
    return verified(model, workdir.checkpoints(seed, name) / str(config.train.epochs))
