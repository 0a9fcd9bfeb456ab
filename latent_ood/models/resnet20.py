"""ResNet-20 v1, as in Keras' CIFAR example."""

from functools import partial

import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jaxtyping import Float

from latent_ood.kernels import batch_last
from latent_ood.models.contract import Outputs
from latent_ood.models.heads import apply_head, keeps_last_relu
from latent_ood.models.layers import Conv, computed_once, spatial_mean


class BasicBlock(nn.Module):
    channels: int
    stride: int
    batch_last: bool

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        conv = partial(Conv, self.channels, batch_last=self.batch_last)
        y = nn.relu(conv(stride=self.stride, name="conv1")(x, train))
        y = conv(name="conv2")(y, train)
        if self.stride > 1:
            x = conv(size=1, stride=self.stride, normalize=False, name="shortcut")(x, train)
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
        last = train and batch_last.suits(len(images))
        x = jnp.moveaxis(images.astype(self.dtype), 0, 3 if last else 0)
        x = nn.relu(Conv(self.width, batch_last=last, name="stem")(x, train))
        layers = {}
        for stage in range(3):
            for block in range(self.blocks):
                stride = 2 if stage > 0 and block == 0 else 1
                x = BasicBlock(self.width << stage, stride, last, name=f"stage{stage + 1}_{block}")(x, train)
                x = nn.relu(x) if keeps_last_relu(self.head) or (stage, block) != (2, self.blocks - 1) else x
                x = computed_once(x, train)
            layers[f"stage{stage + 1}"] = x.mean((0, 1), dtype=jnp.float32).T if last else spatial_mean(x)
        x = jnp.moveaxis(x, 3 if last else 0, 0)
        count, height, width, channels = x.shape
        cells = x.reshape(count, self.cells, height // self.cells, self.cells, width // self.cells, channels)
        features = cells.mean((2, 4), dtype=jnp.float32).reshape(count, -1)
        return Outputs(features, apply_head(self.head, self.num_classes, features), layers)
