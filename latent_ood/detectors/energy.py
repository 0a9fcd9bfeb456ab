"""The free energy of the logits, -T log Σ exp(logit / T) (Liu et al. 2020)."""

import numpy as np

from latent_ood.detectors.common import State, log_sum_exp, option
from latent_ood.embedding import Embedding
from latent_ood.kernels.rows import map_rows


def fit(reference: Embedding, *, temperature: float = 1.0) -> State:
    return {"temperature": option("temperature", temperature, 0)}


def score(state: State, inputs: Embedding) -> np.ndarray:
    temperature = float(state["temperature"])
    return -temperature * map_rows(lambda logits: log_sum_exp(logits / temperature), inputs.need("logits"))
