"""Your own data, here synthetic arrays. A folder, an archive or "tfds:NAME:SPLIT" can stand wherever they do.

latent-ood train --config=examples/own_data.py --workdir=runs/own_data
"""

import numpy as np
from ml_collections import ConfigDict

from latent_ood.settings import load_config


def stripes(angles: list[int], count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Noisy 8-bit images of stripes, and their angles in degrees as labels."""
    rng, (rows, columns) = np.random.default_rng(seed), np.mgrid[:16, :16]
    labels = rng.choice(angles, count)
    turn = np.radians(labels)[:, None, None]
    waves = np.sin(rows * np.cos(turn) + columns * np.sin(turn) + rng.uniform(0, 7, turn.shape))
    return (128 + 60 * waves + rng.uniform(-60, 60, waves.shape)).astype(np.uint8), labels


def get_config() -> ConfigDict:
    config = load_config("benchmark")
    config.data.size = 16
    config.data.train = stripes([0, 60, 120], 600, seed=0)
    config.data.test = stripes([0, 60, 120], 300, seed=1)
    config.data.near = {"other_angles": stripes([30, 90], 200, seed=2)}
    config.data.far = {"noise": np.random.default_rng(3).integers(256, size=(200, 16, 16), dtype=np.uint8)}
    config.model.width, config.model.blocks, config.train.epochs = 8, 1, 5
    return config
