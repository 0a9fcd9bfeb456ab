"""The mean distance to the decision boundaries, over the distance to the mean feature, negated (Liu and Qin 2024)."""

import numpy as np

from latent_ood.detectors.common import State, by_class, mean_row
from latent_ood.embedding import Embedding
from latent_ood.kernels.rows import map_rows, squared_norms


def fit(reference: Embedding) -> State:
    weights, rows = reference.need("head").weights.astype(np.float64), reference.need("features")
    products = weights.T @ weights
    gaps = products.diagonal() + products.diagonal()[:, None] - 2 * products
    apart = gaps > 1e-12 * products.max()  # a class has no boundary with itself, or with a copy
    inverse = apart / np.sqrt(np.where(apart, gaps, 1)) / (len(gaps) - 1)
    return {"mean": mean_row(rows).astype(rows.dtype), "inverse_gaps": inverse.astype(rows.dtype)}


def score(state: State, inputs: Embedding) -> np.ndarray:
    head = inputs.need("head")

    def of_block(block: np.ndarray) -> np.ndarray:
        logits = head(block)
        boundaries = np.vecdot(by_class(logits).max(1)[:, None] - logits, state["inverse_gaps"][logits.argmax(1)])
        return -boundaries / np.maximum(np.sqrt(squared_norms(block - state["mean"]), dtype=np.float64), 1e-30)

    return map_rows(of_block, inputs.need("features"), least=512)
