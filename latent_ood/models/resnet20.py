"""ResNet-20 v1, as in Keras' CIFAR example."""

import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jaxtyping import Float

from latent_ood.models.contract import Outputs
from latent_ood.models.heads import apply_head, keeps_last_relu
from latent_ood.models.layers import Conv, spatial_mean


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
        x = nn.relu(Conv(self.width, name="stem")(images.astype(self.dtype), train))
        layers = {}
        for stage in range(3):
            for block in range(self.blocks):
                stride = 2 if stage > 0 and block == 0 else 1
                x = BasicBlock(self.width << stage, stride, name=f"stage{stage + 1}_{block}")(x, train)
                x = nn.relu(x) if keeps_last_relu(self.head) or (stage, block) != (2, self.blocks - 1) else x
            layers[f"stage{stage + 1}"] = spatial_mean(x)
        count, height, width, channels = x.shape
        cells = x.reshape(count, self.cells, height // self.cells, self.cells, width // self.cells, channels)
        features = cells.mean((2, 4), dtype=jnp.float32).reshape(count, -1)
        return Outputs(features, apply_head(self.head, self.num_classes, features), layers)
