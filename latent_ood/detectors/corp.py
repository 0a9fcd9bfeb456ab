"""CoRP (Fang et al. 2024): the reconstruction error of kernel PCA, under a Gaussian kernel between unit-length rows.

The kernel exp(-`gamma` |a - b|²) is approximated by random Fourier features, which are the same in every run. The
subspace has the fewest principal axes that explain the share `variance`.
"""

import math

import numpy as np

from latent_ood.detectors.common import State, option
from latent_ood.embedding import Embedding
from latent_ood.kernels.arrays import Array, namespace, root
from latent_ood.kernels.moments import mean_row
from latent_ood.kernels.principal import principal_axes
from latent_ood.kernels.rows import map_rows, sampled_rows, squared_norms, unit_rows

REMEMBERS = "directions"

_MOST_ROWS = 16_384  # that find the subspace


def fit(reference: Embedding, *, gamma: float = 2.0, variance: float = 0.8, fourier_features: int = 2048) -> State:
    rows, rng = reference.need("features"), np.random.default_rng(0)
    gamma, variance = float(option("gamma", gamma, 0)), float(option("variance", variance, 0, 1))
    count = option("fourier_features", fourier_features, 1, whole=True)
    state = State(
        frequencies=math.sqrt(2 * gamma) * rng.standard_normal((rows.shape[1], count), np.float32),
        phases=2 * math.pi * rng.random(count, np.float32),
    )
    mapped = map_rows(lambda x: _mapped(state, x), rows, sampled_rows(len(rows), _MOST_ROWS), least=512, width=count)
    center = mean_row(mapped).astype(rows.dtype)
    # Shapes may not depend on values, so all axes that could be needed are stored, and the spare ones are zero.
    axes, kept = principal_axes(mapped, center, math.ceil(variance * min(mapped.shape)), variance)
    return State(state, mapped_mean=center, axes=axes, kept=kept)


def score(state: State, inputs: Embedding) -> Array:
    xp, count = namespace(rows := inputs.need("features"), state["axes"]), len(state["phases"])
    axes = state["axes"][: state["kept"] if xp is np else None]  # the host can skip the zeros

    def of_block(block: Array) -> Array:
        points = _mapped(state, block) - state["mapped_mean"]
        return root(xp.maximum(squared_norms(points) - squared_norms(points @ axes.T), 0) * (2 / count))

    return map_rows(of_block, rows, least=512, width=count)


def _mapped(state: State, rows: Array) -> Array:
    """But for the factor √(2 / their number)."""
    return namespace(rows).cos(unit_rows(rows) @ state["frequencies"] + state["phases"])
