"""A pretrained ResNet-50's variables, and the networks that start from them."""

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
        return cls(traverse_util.unflatten_dict(read_tensors(path), sep="/"))


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read weights from {path}: {error}") from error
