"""The free energy of the logits, -T log Σ exp(logit / T) (Liu et al. 2020)."""

from latent_ood.detectors.common import State, log_sum_exp, option
from latent_ood.embedding import Embedding
from latent_ood.kernels.arrays import Array
from latent_ood.kernels.rows import map_rows

NEEDS_RAW_LOGITS = True


def fit(reference: Embedding, *, temperature: float = 1.0) -> State:
    return State(temperature=option("temperature", temperature, 0))


def score(state: State, inputs: Embedding) -> Array:
    logits = inputs.need("logits")
    temperature = state["temperature"].astype(logits.dtype)
    return -temperature * map_rows(lambda block: log_sum_exp(block / temperature), logits)
