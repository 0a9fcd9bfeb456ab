"""NECO (Ben Ammar et al. 2024): the share of a centred row's length that lies in the principal subspace, negated.

A collapsed network puts known rows in the span of its class means, and others across it. With `max_logit`, the share is
multiplied by the largest logit. That is measured from the row's mean logit, as a negative one would reverse the order.
"""

from latent_ood.detectors.common import State, by_class, option, switch
from latent_ood.embedding import Embedding
from latent_ood.kernels.arrays import Array, root
from latent_ood.kernels.moments import mean_row
from latent_ood.kernels.principal import principal_axes
from latent_ood.kernels.rows import map_rows, squared_norms, unit_rows

REMEMBERS = "directions"


def fit(reference: Embedding, *, dimension: int | None = None, max_logit: bool = True) -> State:
    """`dimension` is by default that of the class means, one less than their number, up to half the width or rows."""
    rows = reference.need("features")
    most, mean = min(rows.shape), mean_row(rows).astype(rows.dtype)
    if dimension is None:
        dimension = max(1, min(reference[:0].need("logits").shape[1] - 1, most // 2))
    else:
        dimension = option("dimension", dimension, 0, most, whole=True)
    return State(mean=mean, axes=principal_axes(rows, mean, dimension)[0], max_logit=switch("max_logit", max_logit))


def score(state: State, inputs: Embedding) -> Array:
    def share(block: Array) -> Array:
        return root(squared_norms(unit_rows(block - state["mean"]) @ state["axes"].T))

    shares = map_rows(share, inputs.need("features"), least=512)
    if not state["max_logit"]:
        return -shares
    logits = by_class(inputs.need("logits"))
    return -shares * (logits.max(1) - logits.mean(1))
