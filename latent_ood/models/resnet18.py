"""ResNet-18 for 32-pixel images, as OpenOOD has it: a 3x3 stem with no pooling, and PyTorch's conventions."""

from flax import linen as nn
from jax import Array
from jaxtyping import Float

from latent_ood.models.contract import Outputs
from latent_ood.models.heads import apply_head, keeps_last_relu
from latent_ood.models.layers import TorchConv, spatial_mean


class ResNet18(nn.Module):
    num_classes: int
    dtype: str = "float32"  # of activations; weights stay float32
    head: str = "linear"

    @nn.compact
    def __call__(self, images: Float[Array, "n h w c"], train: bool = False) -> Outputs:
        x, layers = nn.relu(TorchConv(64, name="stem")(images.astype(self.dtype), train)), {}
        for stage, channels in enumerate((64, 128, 256, 512), 1):
            for block in range(2):
                name, stride = f"stage{stage}_{block}", 2 if stage > 1 and block == 0 else 1
                y = nn.relu(TorchConv(channels, 3, stride, name=f"{name}_conv1")(x, train))
                y = TorchConv(channels, name=f"{name}_conv2")(y, train)
                x = y + (x if stride == 1 else TorchConv(channels, 1, stride, name=f"{name}_shortcut")(x, train))
                x = nn.relu(x) if keeps_last_relu(self.head) or name != "stage4_1" else x
            layers[f"stage{stage}"] = spatial_mean(x)
        return Outputs(layers["stage4"], apply_head(self.head, self.num_classes, layers["stage4"]), layers)
