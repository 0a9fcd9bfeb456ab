"""Your own augmentation of one image: Cutout (DeVries and Taylor 2017). It trains on the demo's synthetic chips.

latent-ood train --config=examples/own_augmentation.py --workdir=runs/own_augmentation
"""

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from latent_ood.settings import load_config


def cutout(key: Array, image: Array, side: int = 4) -> Array:
    row, column = jax.random.randint(key, (2,), 0, len(image) - side + 1)
    return jax.lax.dynamic_update_slice(image, jnp.zeros((side, side, image.shape[-1])), (row, column, 0))


def get_config() -> ConfigDict:
    config = load_config("demo")
    config.train.augment = cutout
    return config
