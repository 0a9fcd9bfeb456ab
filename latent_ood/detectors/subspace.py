"""The spectral discrepancy of Saha et al.: the angle to the nearest class's first singular vector."""

import numpy as np

from latent_ood.embedding import Embedding
from latent_ood.kernels.subspace import class_directions, spectral_discrepancy


def fit(reference: Embedding) -> dict[str, np.ndarray]:
    return {"directions": class_directions(reference.features, reference.need("labels"))}


def score(state: dict[str, np.ndarray], inputs: Embedding) -> np.ndarray:
    return spectral_discrepancy(inputs.features, state["directions"])
