"""The largest logit, negated (Hendrycks et al. 2022)."""

from latent_ood.detectors.common import State, by_class
from latent_ood.embedding import Embedding
from latent_ood.kernels.arrays import Array
from latent_ood.kernels.rows import map_rows

NEEDS_RAW_LOGITS = True


def fit(reference: Embedding) -> State:
    return State()


def score(state: State, inputs: Embedding) -> Array:
    return -map_rows(lambda logits: by_class(logits).max(1), inputs.need("logits"))
