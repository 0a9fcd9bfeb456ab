"""The mean distance to the decision boundaries, over the distance to the mean feature, negated (Liu and Qin 2024)."""

from latent_ood.detectors.common import State, by_class
from latent_ood.embedding import Embedding
from latent_ood.kernels.arrays import Array, namespace, resolution, root
from latent_ood.kernels.moments import mean_row
from latent_ood.kernels.rows import map_rows, squared_norms


def fit(reference: Embedding) -> State:
    weights, rows = reference.need("head").weights.astype(float), reference.need("features")
    xp, products = namespace(weights), weights.T @ weights
    gaps = products.diagonal() + products.diagonal()[:, None] - 2 * products
    apart = gaps > resolution(gaps) * products.max()  # a class has no boundary with itself, or with a copy
    inverse = apart / xp.sqrt(xp.where(apart, gaps, 1)) / (len(gaps) - 1)
    return State(mean=mean_row(rows).astype(rows.dtype), inverse_gaps=inverse.astype(rows.dtype))


def score(state: State, inputs: Embedding) -> Array:
    head = inputs.need("head")

    def of_block(block: Array) -> Array:
        xp, logits = namespace(block), head(block)
        boundaries = xp.vecdot(by_class(logits).max(1)[:, None] - logits, state["inverse_gaps"][logits.argmax(1)])
        distances = root(squared_norms(block - state["mean"]).astype(float))
        return -boundaries * xp.where(distances == 0, 1e30, 1 / xp.where(distances == 0, 1, distances))

    return map_rows(of_block, inputs.need("features"), least=512)
