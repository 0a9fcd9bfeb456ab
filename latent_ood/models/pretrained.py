"""ImageNet weights for ResNet-50, from safetensors files in the layouts of transformers and timm."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from latent_ood.errors import InputError
from latent_ood.files import replacing
from latent_ood.models.heads import keeps_last_relu
from latent_ood.models.resnet50 import FrozenStages, ResNet50

_NORM_PARTS = {
    "weight": ("params", "scale"),
    "bias": ("params", "offset"),
    "running_mean": ("batch_stats", "mean"),
    "running_var": ("batch_stats", "variance"),
}
_TIMM_NAME = re.compile(
    r"(?:layer(\d)\.(\d+)\.)?(conv\d|bn\d|downsample\.[01])\.(weight|bias|running_mean|running_var)"
)


@dataclass(frozen=True)
class Pretrained:
    variables: dict[str, Any] = field(repr=False)
    classes: tuple[str, ...] = field(default=(), repr=False)

    @property
    def depths(self) -> tuple[int, ...]:
        return tuple(sum(name.startswith(f"stage{s}_") for name in self.variables["params"]) for s in (1, 2, 3, 4))

    @property
    def width(self) -> int:
        return self.variables["params"]["stem"]["kernel"].shape[-1]

    def network(self, num_classes: int, **options: Any) -> ResNet50:
        return ResNet50(num_classes, depths=self.depths, width=self.width, **options)

    def frozen_stages(self, frozen_blocks: int) -> FrozenStages:
        return FrozenStages(self.depths, self.width, frozen_blocks)

    def backbone(self, head: str) -> dict[str, Any]:
        """The variables that fine-tuning under `head` starts from."""
        variables = jax.tree.map(np.asarray, self.variables)  # new dicts around the same arrays
        del variables["params"]["head"]
        if not keeps_last_relu(head):
            # The last offsets are far below zero, to make the ReLU sparse. Without it they would drown the latent.
            last = variables["params"][f"stage4_{self.depths[-1] - 1}"]["conv3"]
            last.update(offset=np.zeros_like(last["offset"]), scale=np.full_like(last["scale"], 0.5))
        return variables

    def save(self, path: Path) -> None:
        with replacing(path) as partial:
            save_file(traverse_util.flatten_dict(self.variables, sep="/"), partial)

    @classmethod
    def open(cls, path: Path) -> "Pretrained":
        """Reads what `save` wrote."""
        return cls(traverse_util.unflatten_dict(_read(path), sep="/"))


def load_pretrained(source: str) -> Pretrained:
    """`source` is a hub name, or a folder with `model.safetensors` and, if it has one, `config.json`."""
    folder = Path(source) if Path(source).exists() else _download(source)
    weights = folder if folder.is_file() else folder / "model.safetensors"
    config_file = weights.with_name("config.json")
    try:
        config = json.loads(config_file.read_bytes()) if config_file.is_file() else {}
    except ValueError as error:
        raise InputError(f"{config_file} is not JSON: {error}") from error
    # These variants have the same tensors as ours, and would give wrong features without a word.
    stated = config | config.get("pretrained_cfg", {})
    ours = {"downsample_in_bottleneck": False, "downsample_in_first_stage": False, "hidden_act": "relu"}
    for key, value in (ours | {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}).items():
        if stated.get(key, value) != value:
            raise InputError(f"{source} is not a standard ResNet-50: its {key} is {stated[key]}, not {value}")

    tensors = {name: array for name, array in _read(weights).items() if not name.endswith("num_batches_tracked")}
    variables = traverse_util.unflatten_dict(dict(_convert(source, *item) for item in tensors.items()))
    if not {"stem", "stage4_0", "head"} <= variables.get("params", {}).keys():
        raise InputError(f"{source} is not a whole ResNet-50 classifier")
    names = config.get("id2label", {})
    count = variables["params"]["head"]["kernel"].shape[1]
    pretrained = Pretrained(variables, tuple(names.get(str(index), str(index)) for index in range(count)))
    image = jax.ShapeDtypeStruct((1, 32, 32, 3), np.float32)
    _require_shapes(source, variables, jax.eval_shape(pretrained.network(count).init, jax.random.key(0), image))
    return pretrained


def _download(name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise InputError(f"{name} is neither a folder nor a hub name such as microsoft/resnet-50")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=["config.json", "model.safetensors"]))
    except Exception as error:  # the hub's client passes on its HTTP library's own types
        reason = str(error).partition("\n")[0]
        raise InputError(f"{name} is not a folder, and the hub does not serve it: {reason}") from error


def _read(path: Path) -> dict[str, np.ndarray]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read weights from {path}: {error}") from error


def _as_timm(name: str) -> str:
    """Renames one of transformers' tensors; any other passes through."""
    name = re.sub(r"^resnet\.encoder\.stages\.(\d)\.layers", lambda match: f"layer{int(match[1]) + 1}", name)
    name = name.replace("resnet.embedder.embedder.", "layer.0.").replace("classifier.1.", "fc.")
    for theirs, short, index in (("convolution", "conv", 0), ("normalization", "bn", 1)):
        name = name.replace(f"shortcut.{theirs}", f"downsample.{index}")
        for layer in range(3):
            name = name.replace(f"layer.{layer}.{theirs}", f"{short}{layer + 1}")
    return name


def _convert(source: str, original: str, array: np.ndarray) -> tuple[tuple[str, ...], np.ndarray]:
    name, array = _as_timm(original), array.astype(np.float32, copy=False)
    if name in ("fc.weight", "fc.bias"):
        return ("params", "head", "kernel" if array.ndim == 2 else "bias"), np.ascontiguousarray(array.T)
    if (match := _TIMM_NAME.fullmatch(name)) is None:
        raise InputError(f"{source} is not a standard ResNet-50: it has the tensor {original}")
    stage, block, layer, part = match.groups()
    place = (f"stage{stage}_{block}", "shortcut" if "." in layer else f"conv{layer[-1]}") if stage else ("stem",)
    if array.ndim == 4:
        return ("params", *place, "kernel"), np.ascontiguousarray(array.transpose(2, 3, 1, 0))
    return (_NORM_PARTS[part][0], *place, _NORM_PARTS[part][1]), array


def _require_shapes(source: str, found: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    have, want = (
        {name: leaf.shape for name, leaf in traverse_util.flatten_dict(dict(tree), sep="/").items()}
        for tree in (found, expected)
    )
    for name in sorted(have.keys() | want.keys()):
        if have.get(name) != want.get(name):
            raise InputError(f"{source} is not a standard ResNet-50: {name} is {have.get(name)}, not {want.get(name)}")
