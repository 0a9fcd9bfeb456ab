"""Finding a model's weights, and building its network."""

import os
from collections.abc import Sequence
from dataclasses import replace

from flax import linen as nn
from ml_collections import ConfigDict

from latent_ood.devices import use_jax
from latent_ood.errors import InputError
from latent_ood.files import as_path
from latent_ood.io import detector_folder
from latent_ood.io.images import PhotoPreprocessing, as_levels
from latent_ood.io.listing import existing_path
from latent_ood.io.weights import holds_weights, load_pretrained
from latent_ood.models.pretrained import Pretrained
from latent_ood.models.resnet20 import ResNet20
from latent_ood.models.resnet50 import ResNet50
from latent_ood.trained.model import PathLike, TrainedModel, stored_preprocessing
from latent_ood.training import checkpoints
from latent_ood.workdir import Workdir

# The networks that an open-set study can train, and their heads.
OPEN_SET_HEADS = {"subspace": "cosine", "softmax": "linear", "enn": "evidential", "dpn": "linear"}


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


def _epochs_done(workdir: Workdir, seed: int, network: str) -> int:
    return max(checkpoints.saved_epochs(workdir.checkpoints(seed, network)), default=0)


def require_trained(workdir: Workdir, config: ConfigDict, seed: int, network: str = "") -> None:
    if (done := _epochs_done(workdir, seed, network)) < config.train.epochs:
        which = f"{network} seed {seed} of {workdir.path}".lstrip()
        how = f", with a method that uses {network}" if network and not done else ""
        raise InputError(f"{which} has {done} of {config.train.epochs} epochs: run `train` first{how}")


def load_model(
    source: PathLike, seed: int = 0, network: str | None = None, levels: Sequence[float] | None = None
) -> TrainedModel:
    """Loads a seed of a workdir, a saved detector's model, or a ResNet-50 by hub name or from a folder of weights.

    `network` chooses among an open-set study's: subspace (the default), softmax, enn or dpn. `levels` are the black
    and white of photographs, in place of their type's. It computes in float32.
    """
    use_jax()
    path = as_path(source)
    if path.is_symlink() or (len(path.parts) > 1 and path.parent.exists()):
        existing_path(source)  # the hub need not hear of a mistyped workdir
    if (path / detector_folder.MARKER).exists():
        if (packed := detector_folder.read(path)[-1].model) is None:
            raise InputError(f"the detector {source} was fitted on features, and holds no model")
        model = TrainedModel.unpacked(packed)
    elif not path.exists() or path.is_file() or holds_weights(path):
        weights = load_pretrained(os.fspath(source))
        classifier = weights.network(len(weights.classes))
        model = TrainedModel(classifier, weights.variables, weights.classes, PhotoPreprocessing(224), published=True)
    else:
        model = load_seed(Workdir(path), seed, network)
    if levels is None:
        return model
    if not isinstance(model.preprocessing, PhotoPreprocessing):
        raise InputError("levels are for a model of photographs; a radar chip is stretched to its own range")
    given = model.preprocessing._replace(levels=as_levels(levels, "levels"), levels_given=True)
    return replace(model, preprocessing=given)


def load_seed(
    workdir: Workdir, seed: int, network: str | None = None, pretrained: Pretrained | None = None
) -> TrainedModel:
    """`pretrained` spares reading the workdir's starting weights again."""
    config, record = workdir.read()
    names = list(OPEN_SET_HEADS) if config.study == "open_set" else [""]
    if network is not None and network not in names:
        raise InputError(f"{workdir.path} has no network {network!r}")
    if seed >= config.num_seeds and not any(workdir.checkpoints(seed, name).exists() for name in names):
        raise InputError(f"{workdir.path} has seeds 0 to {config.num_seeds - 1}, not {seed}")
    name = network or next((name for name in names if workdir.checkpoints(seed, name).exists()), names[0])
    require_trained(workdir, config, seed, name)
    if pretrained is None and config.model.get("weights", "none") != "none":
        pretrained = Pretrained.open(workdir.pretrained)
    return TrainedModel(
        build_network(config, len(record["classes"]), name, pretrained),
        checkpoints.read(workdir.checkpoints(seed, name), config.train.epochs).variables,
        tuple(record["classes"]),
        stored_preprocessing(record["preprocessing"]),
        config.model.get("views", 1),
        pretrained,
        trained_on=workdir.training_digests(),
    )
