"""The largest class probability p (Hendrycks and Gimpel 2017), as log((1 - p) / p).

That ranks inputs as 1 - p does, but cannot round to a tie for a very confident network.
"""

from latent_ood.detectors.common import State, log_sum_exp
from latent_ood.embedding import Embedding
from latent_ood.kernels.arrays import Array, namespace, updated
from latent_ood.kernels.rows import map_rows


def fit(reference: Embedding) -> State:
    return State()


def score(state: State, inputs: Embedding) -> Array:
    return map_rows(_log_odds_against, inputs.need("logits"))


def _log_odds_against(logits: Array) -> Array:
    xp = namespace(logits)
    largest = xp.arange(len(logits)), logits.argmax(1)
    return log_sum_exp(updated(logits - logits[largest][:, None], largest, -xp.inf))
