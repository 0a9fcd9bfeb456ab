"""The largest class probability p (Hendrycks and Gimpel 2017), as log((1 - p) / p).

That ranks inputs as 1 - p does, but cannot round to a tie for a very confident network.
"""

import numpy as np
from scipy.special import logsumexp

from latent_ood.embedding import Embedding
from latent_ood.errors import InputError


def fit(reference: Embedding) -> dict[str, np.ndarray]:
    if reference.need("logits").shape[1] < 2:
        raise InputError("msp needs logits of at least two classes")
    return {}


def score(state: dict[str, np.ndarray], inputs: Embedding) -> np.ndarray:
    logits = np.sort(inputs.need("logits").astype(np.float64), 1)
    return logsumexp(logits[:, :-1], 1) - logits[:, -1]
