"""Generalised entropy (Liu et al. 2023): Σ (p (1 - p))^γ over the `top` largest class probabilities."""

from latent_ood.detectors.common import State, by_class, log_sum_exp, option
from latent_ood.embedding import Embedding
from latent_ood.kernels.arrays import Array, namespace
from latent_ood.kernels.rows import map_rows


def fit(reference: Embedding, *, gamma: float = 0.1, top: int = 100) -> State:
    return State(gamma=option("gamma", gamma, 0), top=option("top", top, 0, whole=True))


def score(state: State, inputs: Embedding) -> Array:
    def of_block(logits: Array) -> Array:
        # In logarithms, since a confident network's largest p rounds to 1.
        xp, gamma = namespace(logits), state["gamma"].astype(logits.dtype)
        ordered = xp.sort(logits, 1)[:, ::-1]
        others = ordered[:, 1:] - ordered[:, :1]
        odds = log_sum_exp(others)
        total = xp.log1p(xp.exp(odds))
        log_p = by_class(others[:, : state["top"] - 1]) - total[:, None]
        rest = xp.exp(gamma * (log_p + xp.log(1 - xp.exp(log_p)))).sum(1)
        return xp.exp(gamma * (odds - 2 * total)) + rest

    return map_rows(of_block, inputs.need("logits"))
