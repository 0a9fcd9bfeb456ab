"""The largest logit, negated (Hendrycks et al. 2022)."""

import numpy as np

from latent_ood.detectors.common import State, by_class
from latent_ood.embedding import Embedding
from latent_ood.kernels.rows import map_rows


def fit(reference: Embedding) -> State:
    return {}


def score(state: State, inputs: Embedding) -> np.ndarray:
    return -map_rows(lambda logits: by_class(logits).max(1), inputs.need("logits"))
