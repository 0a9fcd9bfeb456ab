"""Your own Flax module, here one with LayerNorm and dropout. It trains on the demo's synthetic chips.

latent-ood train --config=examples/own_model.py --workdir=runs/own_model --config.model.module.dropout=0.2
"""

from flax import linen as nn
from jax import Array
from ml_collections import ConfigDict

from latent_ood.settings import load_config


class Mixer(nn.Module):
    num_classes: int
    width: int = 32
    dropout: float = 0.1

    @nn.compact
    def __call__(self, images: Array, train: bool) -> tuple[Array, Array, dict[str, Array]]:
        patches = nn.gelu(nn.Conv(self.width, (4, 4), 4)(images))
        x = nn.LayerNorm()(nn.Dense(self.width)(patches.reshape(len(images), -1)))
        features = nn.Dropout(self.dropout, deterministic=not train)(nn.gelu(x))
        return features, nn.Dense(self.num_classes)(features), {"patches": patches.mean((1, 2))}


def get_config() -> ConfigDict:
    config = load_config("demo")
    config.model.module = Mixer
    return config
