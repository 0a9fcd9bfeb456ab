"""Reading a published model from safetensors and the files beside it. The one door to the hub."""

import json
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util

from latent_ood.errors import InputError
from latent_ood.files import as_path
from latent_ood.io.images import PhotoPreprocessing
from latent_ood.io.published import resnet, vit
from latent_ood.io.published.preprocessing import preparation
from latent_ood.io.published.settings import Settings
from latent_ood.models.pretrained import Pretrained, read_tensors

_WEIGHTS, _CONFIG, _PROCESSOR = "model.safetensors", "config.json", "preprocessor_config.json"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
# What else timm's `pretrained_cfg` says is about training and the publisher.
_TIMM_DATA = ("input_size", "interpolation", "crop_pct", "crop_mode", "mean", "std", "label_names")


class Published(NamedTuple):
    pretrained: Pretrained
    classes: tuple[str, ...]  # none if it has no head
    preprocessing: PhotoPreprocessing


def holds_weights(folder: Path) -> bool:
    """In any format, and not as a stray file in a workdir."""
    has_pickle = any(file.suffix in _PICKLES for file in folder.iterdir())
    return os.path.lexists(folder / _WEIGHTS) or (has_pickle and not (folder / "checkpoints").is_dir())


def load_published(source: str) -> Published:
    """`source` is a hub name, or a folder with `model.safetensors` and whichever JSON files came with it."""
    path = as_path(source)
    path = path if path.exists() else _download(source)
    weights = path if path.is_file() else path / _WEIGHTS
    if weights.suffix in _PICKLES or not weights.exists():
        pickles = [file.name for file in ([path] if path.is_file() else path.iterdir()) if file.suffix in _PICKLES]
        cause = f"{min(pickles)} is a pickle, which can run code" if pickles else f"it has no {_WEIGHTS}"
        raise InputError(f"cannot read weights from {source}: {cause}; save them as {_WEIGHTS}")
    config, processor = (_read_json(weights.with_name(name)) for name in (_CONFIG, _PROCESSOR))
    tensors, _ = read_tensors(weights)
    try:
        return _understood(_settings(config), processor, tensors)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        cause = str(error) if isinstance(error, InputError) else f"a tensor or setting is absent or odd ({error!r})"
        raise InputError(f"{source} is not a ResNet, ViT or DINOv2 that can be read: {cause}") from error


def _understood(settings: Settings, processor: Settings, tensors: Mapping[str, np.ndarray]) -> Published:
    family = vit if any(name.endswith("cls_token") for name in tensors) else resnet
    found = family.convert(settings, tensors)
    images, mean, std = preparation(settings, processor)
    network = found.whole.clone(mean=mean, std=std)
    variables = jax.tree.map(lambda array: np.ascontiguousarray(array, np.float32), found.variables)
    image = jax.ShapeDtypeStruct((1, images.size, images.size, 3), np.float32)
    _require_shapes(variables, jax.eval_shape(network.init, jax.random.key(0), image))
    return Published(Pretrained(network, variables), _class_names(settings, network.num_classes), images)


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return {**json.loads(file.read_bytes())} if file.is_file() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{file} is not a JSON object: {error}") from error


def _settings(config: dict[str, Any]) -> Settings:
    """With timm's two sections among the rest, and first what names the kind of network."""
    arguments, data = (config.pop(key, None) or {} for key in ("model_args", "pretrained_cfg"))
    if not isinstance(arguments, dict) or not isinstance(data, dict):
        raise InputError("its model_args and pretrained_cfg must be JSON objects")
    kind = {key: config[key] for key in ("model_type", "architecture") if key in config}
    return kind | {key: data[key] for key in _TIMM_DATA if key in data} | config | arguments


def _class_names(settings: Settings, count: int) -> tuple[str, ...]:
    """A class with no name goes by its number."""
    names = settings.get("id2label") or settings.get("label_names") or {}
    names = names if isinstance(names, dict) else {str(index): name for index, name in enumerate(names)}
    return tuple(str(names.get(str(index), index)) for index in range(count))


def _download(name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise InputError(f"{name} is neither a folder nor a hub name such as microsoft/resnet-50")
    from huggingface_hub import constants, snapshot_download, try_to_load_from_cache
    from tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    try:
        if not (is_cached := isinstance(try_to_load_from_cache(name, _WEIGHTS), str)):
            snapshot_download(name, allow_patterns=[_CONFIG])  # so that a wrong name gets only its error
            print(f"downloading {name} from the Hugging Face hub, to {constants.HF_HUB_CACHE}", file=sys.stderr)
        files = [_CONFIG, _PROCESSOR, _WEIGHTS]
        return Path(snapshot_download(name, allow_patterns=files, tqdm_class=Silent if is_cached else None))
    except Exception as error:  # the hub's client passes on its HTTP library's own types
        reason = str(error).partition("\n")[0]
        raise InputError(f"{name} is not a folder, and the hub does not serve it: {reason}") from error


def _require_shapes(found: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    have, want = (
        {name: leaf.shape for name, leaf in traverse_util.flatten_dict(dict(tree), sep="/").items()}
        for tree in (found, expected)
    )
    for name in sorted(have.keys() | want.keys()):
        if have.get(name) != want.get(name):
            raise InputError(f"its tensor {name} is {have.get(name, 'absent')}, not {want.get(name, 'absent')}")
