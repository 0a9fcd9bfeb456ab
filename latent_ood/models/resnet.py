"""ResNet v1.5 of any depth, with PyTorch's conventions so that published weights fit."""

from functools import reduce

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array, lax

from latent_ood.kernels.fusion import stored
from latent_ood.models.backbone import Activations, Backbone
from latent_ood.models.heads import keeps_last_relu
from latent_ood.models.layers import TorchConv, computed_once, spatial_mean


class Bottleneck(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        y = nn.relu(TorchConv(self.width, 1, name="conv1")(x, train))
        y = nn.relu(TorchConv(self.width, 3, self.stride, name="conv2")(y, train))
        y = TorchConv(4 * self.width, 1, name="conv3")(y, train)
        return y + (x if x.shape == y.shape else TorchConv(4 * self.width, 1, self.stride, name="shortcut")(x, train))


def _basic_block(x: Array, train: bool, width: int, stride: int, name: str) -> Array:
    """Not a module, since checkpoints hold its layers beside the stem."""
    y = nn.relu(TorchConv(width, 3, stride, name=f"{name}_conv1")(x, train))
    y = TorchConv(width, name=f"{name}_conv2")(y, train)
    return y + (x if x.shape == y.shape else TorchConv(width, 1, stride, name=f"{name}_shortcut")(x, train))


def _max_pool(x: Array) -> Array:
    """Over 3x3 pixels, at stride 2. Of equal values the first takes the gradient, as in PyTorch."""
    if jax.default_backend() != "cpu":
        return nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
    # On a CPU, XLA does not vectorise a window, and does vectorise slices.
    height, width = x.shape[1:3]
    x = stored(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=-jnp.inf))
    shifted = (
        lax.slice(x, (0, i, j, 0), (len(x), i + height, j + width, x.shape[3]), (1, 2, 2, 1))
        for i in range(3)
        for j in range(3)
    )
    return reduce(lambda best, other: jnp.where(other > best, other, best), shifted)


class ResNet(Backbone):
    """The defaults are ResNet-50. Its layers are the stages' means over space, and its features the last."""

    width: int = 64
    bottleneck: bool = True
    small_images: bool = False  # a 3x3 stem with no pooling, as OpenOOD has it for 32 pixels

    @nn.nowrap
    def run(self, x: Array, train: bool, span: range) -> Activations:
        if span.start == 0:
            size, stride = (3, 1) if self.small_images else (7, 2)
            x = nn.relu(TorchConv(self.width, size, stride, name="stem")(self.normalized(x), train))
            x = x if self.small_images else _max_pool(x)
        outputs, layers = [], {}
        for stage, block in self.places(span):
            width, stride, name = self.width << stage, 2 if stage and not block else 1, f"stage{stage + 1}_{block}"
            if self.bottleneck:
                x = Bottleneck(width, stride, name=name)(x, train)
            else:
                x = _basic_block(x, train, width, stride, name)
            x = nn.relu(x) if keeps_last_relu(self.head) or (stage, block) != (3, self.depths[3] - 1) else x
            outputs.append(x := computed_once(x, train))
            if block == self.depths[stage] - 1:
                layers[f"stage{stage + 1}"] = spatial_mean(x)
        return Activations(outputs, layers, layers.get("stage4"))
