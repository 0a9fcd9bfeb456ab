"""The synthetic work that the benchmarks share. Speed does not depend on what the images show."""

from functools import partial

import numpy as np
from scipy.spatial.distance import cdist

from latent_ood.kernels.rows import unit_rows
from latent_ood.models.resnet20 import ResNet20
from latent_ood.training.augment import clipped_noise
from latent_ood.training.step import Examples, Recipe, balanced_weights

BATCH = 128
SIGMA = 1.2


def paper_recipe(dtype: str = "float32") -> Recipe:
    model = ResNet20(num_classes=10, dtype=dtype)
    return Recipe(model, partial(clipped_noise, sigma=SIGMA), 500, BATCH, learning_rate=1e-3, l2=1e-4)


def random_examples(count: int) -> Examples:
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=count, dtype=np.int32)
    return Examples(rng.uniform(-1, 1, (count, 64, 64, 1)).astype(np.float32), labels, balanced_weights(labels))


def clustered_latents(count: int, width: int, spread: float) -> np.ndarray:
    """Unit rows in ten clusters of radius about `spread`, with a falling spectrum as in trained latents."""
    rng = np.random.default_rng(0)
    centers = unit_rows(np.abs(rng.normal(size=(10, width))).astype(np.float32))
    mixing = (rng.normal(size=(width, width)) / np.arange(1, width + 1)[:, None]).astype(np.float32)
    noise = rng.standard_normal((count, width), np.float32) @ (spread * mixing / np.linalg.norm(mixing))
    return unit_rows(centers[rng.integers(10, size=count)] + noise)


def float64_distances(queries: np.ndarray, reference: np.ndarray, k: int) -> np.ndarray:
    """The k-th neighbour distance by plain differences."""
    return np.partition(cdist(queries, reference), k - 1)[:, k - 1]
