"""A pretrained network with its variables, and the networks that start from them."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from latent_ood.errors import InputError
from latent_ood.files import replacing
from latent_ood.models.backbone import Backbone, FrozenStages
from latent_ood.models.catalogue import description_of, network_from
from latent_ood.models.contract import Variables
from latent_ood.models.heads import keeps_last_relu
from latent_ood.models.inference import Runner
from latent_ood.models.resnet import ResNet


@dataclass(frozen=True)
class Pretrained:
    whole: Backbone  # with a linear head if any, and no cut
    variables: Variables = field(repr=False)
    _runners: dict[int, Runner] = field(default_factory=dict, init=False, repr=False, compare=False)

    def network(self, num_classes: int, **options: Any) -> Backbone:
        return self.whole.clone(num_classes=num_classes, **options)

    def frozen_stages(self, frozen_blocks: int) -> Runner:
        return self._runners.setdefault(frozen_blocks, Runner(FrozenStages(self.whole, frozen_blocks), self.variables))

    def backbone(self, head: str) -> Variables:
        """The variables that fine-tuning under `head` starts from."""
        variables = jax.tree.map(np.asarray, self.variables)  # new dicts around the same arrays
        params = variables["params"]
        params.pop("head", None)
        if isinstance(self.whole, ResNet) and not keeps_last_relu(head):
            # The last offsets are far below zero, to make the ReLU sparse. Without it they would drown the latent.
            block = f"stage4_{self.whole.depths[-1] - 1}"
            last = params[block]["conv3"] if self.whole.bottleneck else params[f"{block}_conv2"]
            last.update(offset=np.zeros_like(last["offset"]), scale=np.full_like(last["scale"], 0.5))
        return variables

    def save(self, path: Path) -> None:
        notes = {"network": json.dumps(description_of(self.whole))}
        with replacing(path) as partial:
            save_file(traverse_util.flatten_dict(self.variables, sep="/"), partial, notes)

    @classmethod
    def open(cls, path: Path) -> "Pretrained":
        """Reads what `save` wrote. A file that describes no network is from when all were ResNets."""
        tensors, notes = read_tensors(path)
        variables = traverse_util.unflatten_dict(tensors, sep="/")
        return cls(network_from(json.loads(notes["network"])) if notes else resnet_for(variables["params"]), variables)


def resnet_for(params: Variables) -> ResNet:
    """The ResNet that has layers of these names and widths."""
    blocks = {tuple(name.split("_")[:2]) for name in params}
    return ResNet(
        params["head"]["kernel"].shape[-1] if "head" in params else 0,
        depths=tuple(sum(block[0] == f"stage{stage}" for block in blocks) for stage in (1, 2, 3, 4)),
        width=params["stem"]["kernel"].shape[-1],
        bottleneck="stage1_0" in params,
    )


def read_tensors(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """With the file's notes."""
    try:
        with safe_open(path, "numpy") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (OSError, SafetensorError, TypeError, AttributeError) as error:  # the last two, of types that NumPy lacks
        raise InputError(f"cannot read weights from {path}: {error}") from error
