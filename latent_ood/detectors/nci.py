"""Neural-collapse-inspired detection (Liu and Qin 2025): -(w · (h - μ) / |h - μ| + `norm_weight` |h|₁).

h is the row, μ the reference's mean, and w the weights of the predicted class. The paper tunes the norm's weight on
outliers. It is 0 by default, since no other value suits every network.
"""

from latent_ood.detectors.common import State, option
from latent_ood.embedding import Embedding
from latent_ood.kernels.arrays import Array, namespace, transposed
from latent_ood.kernels.moments import mean_row
from latent_ood.kernels.rows import lengths, map_rows


def fit(reference: Embedding, *, norm_weight: float = 0) -> State:
    reference.need("head")
    rows = reference.need("features")
    weight = option("norm_weight", norm_weight, 0) if norm_weight != 0 else 0
    return State(mean=mean_row(rows).astype(rows.dtype), norm_weight=weight)


def score(state: State, inputs: Embedding) -> Array:
    head, weight = inputs.need("head"), state["norm_weight"]
    rows, class_weights = inputs.need("features"), head.weights.T
    if len(rows) > len(class_weights):  # it then pays to put each class's together in memory
        class_weights = transposed(head.weights)

    def of_block(block: Array, logits: Array = None) -> Array:
        xp, predicted = namespace(block), (head(block) if logits is None else logits).argmax(1)
        sizes = lengths(offsets := block - state["mean"])
        alignment = xp.vecdot(offsets, xp.asarray(class_weights)[predicted]) / xp.where(sizes > 0, sizes, 1)
        return -alignment if isinstance(weight, int) else -alignment - weight * abs(block).sum(1)

    given = () if inputs.logits is None else (inputs.logits,)
    return map_rows(of_block, rows, least=512, beside=given, width=max(head.weights.shape))
