"""Reading ResNet-50 weights from safetensors files in the layouts of transformers and timm. The one door to the hub."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from latent_ood.errors import InputError
from latent_ood.files import as_path
from latent_ood.models.pretrained import Pretrained, read_tensors

_MEAN, _STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_PLAIN_RESNET = re.compile(r"(tv_|ssl_|swsl_)?resnet(26|50|101|152|200)(\.[\w-]+)?|gluon_resnet(50|101|152)_v1b")

# Many variants have our very tensors, so a config may state only these values, and the keys of `_HARMLESS`.
_OURS = {
    "model_type": "resnet",
    "architectures": ["ResNetForImageClassification"],
    "layer_type": "bottleneck",
    "hidden_act": "relu",
    "downsample_in_bottleneck": False,
    "downsample_in_first_stage": False,
    "act_layer": "relu",
    "aa_layer": None,
    "avg_down": False,
    "global_pool": "avg",
    "output_stride": 32,
    "mean": _MEAN,
    "std": _STD,
    "image_mean": _MEAN,
    "image_std": _STD,
    "do_normalize": True,
}
_HARMLESS = re.compile(
    # Sizes, which the tensors' shapes are checked for
    r"depths|layers|channels|embedding_size|hidden_sizes|num_(channels|classes|features|labels)|in_chans"
    # Names and records
    r"|id2label|label2id|label_(names|descriptions)|_\w+|\w+_version|(torch_)?dtype|stage_names|out_(features|indices)"
    r"|return_dict|output_hidden_states|first_conv|classifier|url|tag"
    # Training, and the publisher's crop
    r"|problem_type|finetuning_task|drop_(path_|block_)?rate|zero_init_last"
    r"|(test_|fixed_)?input_size|image_size|pool_size|(test_)?crop_pct|crop_mode|interpolation"
)
_PREPROCESSOR = "preprocessor_config.json"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")

_NORM_PARTS = {
    "weight": ("params", "scale"),
    "bias": ("params", "offset"),
    "running_mean": ("batch_stats", "mean"),
    "running_var": ("batch_stats", "variance"),
}
_TIMM_NAME = re.compile(
    r"(?:layer(\d)\.(\d+)\.)?(conv\d|bn\d|downsample\.[01])\.(weight|bias|running_mean|running_var)"
)


def holds_weights(folder: Path) -> bool:
    """In any format, and not as a stray file in a workdir."""
    has_pickle = any(file.suffix in _PICKLES for file in folder.iterdir())
    return os.path.lexists(folder / "model.safetensors") or (has_pickle and not (folder / "checkpoints").is_dir())


def load_pretrained(source: str) -> Pretrained:
    """`source` is a hub name, or a folder with `model.safetensors` and, if it has one, `config.json`."""
    path = as_path(source)
    path = path if path.exists() else _download(source)
    weights = path if path.is_file() else path / "model.safetensors"
    if weights.suffix in _PICKLES or not weights.exists():
        pickles = [file.name for file in ([path] if path.is_file() else path.iterdir()) if file.suffix in _PICKLES]
        cause = f"{min(pickles)} is a pickle, which can run code" if pickles else "it has no model.safetensors"
        raise InputError(f"cannot read weights from {source}: {cause}; save them as model.safetensors")
    config = _read_json(weights.with_name("config.json"))
    _require_ours(source, config, _read_json(weights.with_name(_PREPROCESSOR)))

    tensors = {name: array for name, array in read_tensors(weights).items() if not name.endswith("num_batches_tracked")}
    variables = traverse_util.unflatten_dict(dict(_convert(source, *item) for item in tensors.items()))
    if not {"stem", "stage4_0", "head"} <= variables.get("params", {}).keys():
        raise InputError(f"{source} is not a whole ResNet-50 classifier")
    names = config.get("id2label", {})
    count = variables["params"]["head"]["kernel"].shape[1]
    pretrained = Pretrained(variables, tuple(names.get(str(index), str(index)) for index in range(count)))
    image = jax.ShapeDtypeStruct((1, 32, 32, 3), np.float32)
    _require_shapes(source, variables, jax.eval_shape(pretrained.network(count).init, jax.random.key(0), image))
    return pretrained


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return {**json.loads(file.read_bytes())} if file.is_file() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{file} is not a JSON object: {error}") from error


def _require_ours(source: str, config: dict[str, Any], preprocessor: dict[str, Any]) -> None:
    stated = dict(config)
    arguments, data = (stated.pop(key, None) or {} for key in ("model_args", "pretrained_cfg"))
    if not isinstance(arguments, dict) or not isinstance(data, dict):
        raise InputError(f"the model_args and pretrained_cfg of {source} must be JSON objects")
    # What else these two say is about sizes, crops and the publisher.
    scaling = [(key, value) for key, value in (data | preprocessor).items() if key in _OURS]
    for key, value in (*stated.items(), *arguments.items(), *scaling):
        is_ours = _PLAIN_RESNET.fullmatch(str(value)) if key == "architecture" else key in _OURS and value == _OURS[key]
        if not is_ours and not _HARMLESS.fullmatch(key):
            raise InputError(f"{source} is not a standard ResNet-50: its {key} is {value!r}, which is not implemented")


def _download(name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise InputError(f"{name} is neither a folder nor a hub name such as microsoft/resnet-50")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=["config.json", _PREPROCESSOR, "model.safetensors"]))
    except Exception as error:  # the hub's client passes on its HTTP library's own types
        reason = str(error).partition("\n")[0]
        raise InputError(f"{name} is not a folder, and the hub does not serve it: {reason}") from error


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
