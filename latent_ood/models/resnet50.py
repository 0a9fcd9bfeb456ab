"""ResNet-50 v1.5, with PyTorch's conventions so that its published weights fit.

The network can be cut between two blocks: `FrozenStages` computes the part before the cut, and `ResNet50` the rest.
"""

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

from latent_ood.models.contract import Outputs
from latent_ood.models.heads import apply_head, keeps_last_relu
from latent_ood.models.layers import TorchConv, spatial_mean

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


class Bottleneck(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        y = nn.relu(TorchConv(self.width, 1, name="conv1")(x, train))
        y = nn.relu(TorchConv(self.width, 3, self.stride, name="conv2")(y, train))
        y = TorchConv(4 * self.width, 1, name="conv3")(y, train)
        return y + (x if x.shape == y.shape else TorchConv(4 * self.width, 1, self.stride, name="shortcut")(x, train))


def _run_blocks(
    x: Array, train: bool, depths: tuple[int, ...], width: int, span: range, last_relu: bool = True
) -> tuple[list[Array], dict[str, Array]]:
    """The output of each block in `span`, and of each stage that ends there. Block 0 comes with the stem."""
    places = [(stage, block) for stage, depth in enumerate(depths) for block in range(depth)]
    if span.start == 0:
        x = (((x.astype(jnp.float32) + 1) / 2 - _IMAGENET_MEAN) / _IMAGENET_STD).astype(x.dtype)
        x = nn.max_pool(nn.relu(TorchConv(width, 7, 2, name="stem")(x, train)), (3, 3), (2, 2), ((1, 1), (1, 1)))
    outputs, layers = [], {}
    for stage, block in places[span.start : span.stop]:
        x = Bottleneck(width << stage, 2 if stage and not block else 1, name=f"stage{stage + 1}_{block}")(x, train)
        x = nn.relu(x) if last_relu or (stage, block) != places[-1] else x
        outputs.append(x)
        if block == depths[stage] - 1:
            layers[f"stage{stage + 1}"] = spatial_mean(x)
    return outputs, layers


class ResNet50(nn.Module):
    """Takes RGB images in [-1, 1], or with `frozen_blocks` what `FrozenStages` made of them."""

    num_classes: int
    head: str = "linear"
    depths: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64
    frozen_blocks: int = 0
    dtype: str = "float32"  # of activations; weights stay float32

    @nn.compact
    def __call__(self, inputs: Array, train: bool = False) -> Outputs:
        span = range(self.frozen_blocks, sum(self.depths))
        x = inputs.astype(self.dtype)
        _, layers = _run_blocks(x, train, self.depths, self.width, span, keeps_last_relu(self.head))
        return Outputs(layers["stage4"], apply_head(self.head, self.num_classes, layers["stage4"]), layers)


class FrozenStages(nn.Module):
    """The pretrained network through `frozen_blocks`, and at least through its third stage.

    Returns the activations at the cut (None if nothing is frozen), and the stages' outputs as `frozen_stageN`.
    """

    depths: tuple[int, ...]
    width: int
    frozen_blocks: int

    @nn.compact
    def __call__(self, images: Array) -> tuple[Array | None, dict[str, Array]]:
        span = range(max(self.frozen_blocks, sum(self.depths[:3])))
        outputs, layers = _run_blocks(images.astype(jnp.float32), False, self.depths, self.width, span)
        # Half precision, because a study keeps these for every image and view.
        at_cut = outputs[self.frozen_blocks - 1].astype(jnp.float16) if self.frozen_blocks else None
        return at_cut, {f"frozen_{name}": layer for name, layer in layers.items()}
