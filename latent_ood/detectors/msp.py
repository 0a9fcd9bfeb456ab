"""The largest class probability p (Hendrycks and Gimpel 2017), as log((1 - p) / p).

That ranks inputs as 1 - p does, but cannot round to a tie for a very confident network.
"""

import numpy as np

from latent_ood.detectors.common import State, log_sum_exp
from latent_ood.embedding import Embedding
from latent_ood.kernels.rows import map_rows


def fit(reference: Embedding) -> State:
    return {}


def score(state: State, inputs: Embedding) -> np.ndarray:
    return map_rows(_log_odds_against, inputs.need("logits"))


def _log_odds_against(logits: np.ndarray) -> np.ndarray:
    places = logits.argmax(1) + logits.shape[1] * np.arange(len(logits))
    others = logits - logits.take(places)[:, None]
    others.put(places, -np.inf)
    return log_sum_exp(others)
