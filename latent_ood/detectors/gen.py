"""Generalised entropy (Liu et al. 2023): Σ (p (1 - p))^γ over the `top` largest class probabilities."""

import numpy as np

from latent_ood.detectors.common import State, log_sum_exp, option
from latent_ood.embedding import Embedding
from latent_ood.kernels.rows import map_rows


def fit(reference: Embedding, *, gamma: float = 0.1, top: int = 100) -> State:
    return {"gamma": option("gamma", gamma, 0), "top": option("top", top, 0, whole=True)}


def score(state: State, inputs: Embedding) -> np.ndarray:
    gamma, top = float(state["gamma"]), int(state["top"])

    def of_block(logits: np.ndarray) -> np.ndarray:
        # In logarithms, since a confident network's largest p rounds to 1.
        ordered = np.sort(logits, 1)[:, ::-1]
        others = ordered[:, 1:] - ordered[:, :1]
        odds = log_sum_exp(others)
        total = np.log1p(np.exp(odds))
        log_p = np.asfortranarray(others[:, : top - 1]) - total[:, None]
        rest = np.exp(gamma * (log_p + np.log(1 - np.exp(log_p)))).sum(1)
        return np.exp(gamma * (odds - 2 * total)) + rest

    return map_rows(of_block, inputs.need("logits"))
