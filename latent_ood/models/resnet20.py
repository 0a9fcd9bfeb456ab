"""ResNet-20 v1, as in Keras' CIFAR example."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jaxtyping import Float

from latent_ood.kernels import batch_last
from latent_ood.models.contract import Outputs
from latent_ood.models.heads import apply_head, keeps_last_relu
from latent_ood.models.layers import Conv, batch_last_convs, computed_once


class BasicBlock(nn.Module):
    channels: int
    stride: int

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        y = nn.relu(Conv(self.channels, stride=self.stride, name="conv1")(x, train))
        y = Conv(self.channels, name="conv2")(y, train)
        if self.stride > 1:
            x = Conv(self.channels, size=1, stride=self.stride, normalize=False, name="shortcut")(x, train)
        return x + y


class BatchLastBlock(BasicBlock):
    """The same block in training, on its variables and on images whose last axis is the batch."""

    def __call__(self, x: Array, train: bool) -> Array:
        y = batch_last_convs(self, ("conv1", "conv2"), x, self.stride)
        if self.stride > 1:
            shortcut: dict[str, Array] = self.get_variable("params", "shortcut")
            x = batch_last.pointwise(x, shortcut["kernel"], shortcut["bias"], self.stride)
        return x + y


class ResNet20(nn.Module):
    """The defaults are the paper's network; fewer `blocks` or a smaller `width` give its small relatives."""

    num_classes: int
    width: int = 16
    blocks: int = 3
    dtype: str = "float32"  # of activations; weights stay float32
    head: str = "linear"
    cells: int = 2  # along each side of the last pool; the paper's 8x8 window leaves 2x2 of them at 64 pixels

    @nn.compact
    def __call__(self, images: Float[Array, "n h w c"], train: bool = False) -> Outputs:
        x, layers = images.astype(self.dtype), {}
        make_block: type[BasicBlock]
        relu: Callable[[Array], Array]
        if train and not self.is_initializing() and batch_last.suits(len(x)):
            make_block, relu, pool = BatchLastBlock, batch_last.relu, batch_last.pool
            x = relu(batch_last_convs(self, ("stem",), batch_last.from_images(x)))
        else:
            make_block, relu, pool = BasicBlock, nn.relu, _pool
            x = relu(Conv(self.width, name="stem")(x, train))
        for stage in range(3):
            for block in range(self.blocks):
                stride = 2 if stage > 0 and block == 0 else 1
                x = make_block(self.width << stage, stride, name=f"stage{stage + 1}_{block}")(x, train)
                x = relu(x) if keeps_last_relu(self.head) or (stage, block) != (2, self.blocks - 1) else x
                x = computed_once(x, train)
            layers[f"stage{stage + 1}"] = pool(x, 1)
        features = pool(x, self.cells)
        return Outputs(features, apply_head(self.head, self.num_classes, features), layers)


def _pool(x: Float[Array, "n h w c"], cells: int) -> Float[Array, "n features"]:
    count, height, width, channels = x.shape
    x = x.reshape(count, cells, height // cells, cells, width // cells, channels)
    return x.mean((2, 4), dtype=jnp.float32).reshape(count, -1)
