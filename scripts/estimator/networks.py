"""Fitting the estimator's networks to episodes."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from estimator.episodes import Episode
from latent_ood.accuracy.geometry import forward

_NOISE, _DECAY = 0.05, 0.6
_ROWS, _EPISODES, _HIDDEN = 1536, 160, 48  # at most, in a step; and the layers' width


def _initial(rng: np.random.Generator, inputs: int) -> dict[str, np.ndarray]:
    shapes = {
        "first": (2 * inputs, _HIDDEN),
        "second": (2 * _HIDDEN, _HIDDEN),
        "precision": (_HIDDEN + inputs, 1),
        "doubt": (2 * _HIDDEN, 16),
        "margins": (16, 2),
    }
    kernels = {f"{name}/kernel": rng.normal(0, 0.7 * shape[0] ** -0.5, shape) for name, shape in shapes.items()}
    return kernels | {f"{name}/bias": np.full(shape[1], -2.0 * (name == "margins")) for name, shape in shapes.items()}


def _loss(params: dict[str, Array], fixed: dict[str, Array], rows: Array, owners: Array, key: Array) -> Array:
    statistics, shares, precisions, accuracies = rows[:, :-3], *rows[:, -3:].T
    # Noise that a whole batch shares stands in for the quirks of classifiers that the pool lacks.
    noise = jax.random.normal(key, (_EPISODES, statistics.shape[1]))[owners]

    def pooled(values: Array) -> Array:
        return jax.ops.segment_sum(shares[:, None] * values, owners, _EPISODES)[owners]

    precision, value, margins = forward(params | fixed, statistics + _NOISE * fixed["deviation"] * noise, pooled)
    precision, error = precision.clip(1e-5, 1 - 1e-5), accuracies - value
    entropy = -precisions * jnp.log(precision) - (1 - precisions) * jnp.log(1 - precision)
    beyond = jax.lax.stop_gradient(error)[:, None] * jnp.array([-1, 1]) - margins
    pinball = jnp.maximum(0.95 * beyond, -0.05 * beyond).sum(1)
    return shares @ (jnp.abs(error) + 0.3 * entropy + pinball) / shares.sum()


def fit(episodes: Sequence[Episode], members: int, steps: int) -> dict[str, np.ndarray]:
    """Every array has a first axis of `members`, each fitted from its own start."""
    tables = [
        np.column_stack([x.evidence.statistics, x.evidence.shares, x.precisions, x.accuracy + 0 * x.precisions])
        for x in episodes
    ]
    sizes, table = np.array(list(map(len, tables))), np.concatenate(tables, dtype=np.float32)
    mean = np.average(table[:, :-3], 0, table[:, -3])
    fixed = {"mean": mean, "deviation": np.sqrt(np.average(np.square(table[:, :-3] - mean), 0, table[:, -3])) + 1e-3}
    optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 5e-3, 100, steps), weight_decay=_DECAY)

    @jax.jit
    def step(params: dict[str, Array], state: optax.OptState, rows: Array, owners: Array, number: int) -> tuple:
        slopes = jax.grad(_loss)(params, fixed, rows, owners, jax.random.key(number))
        updates, state = optimizer.update(slopes, state, params)
        return optax.apply_updates(params, updates), state

    fitted = []
    for member in range(members):
        rng = np.random.default_rng(member)
        params = jax.tree.map(jnp.float32, _initial(rng, len(mean)))
        state = optimizer.init(params)
        for number in range(steps):
            chosen = rng.integers(len(episodes), size=_EPISODES)
            chosen = chosen[np.cumsum(sizes[chosen]) <= _ROWS]
            owners = np.repeat(np.arange(len(chosen)), sizes[chosen])
            rows = np.concatenate([tables[each] for each in chosen], dtype=np.float32)
            padding = (0, _ROWS - len(rows))
            batch = np.pad(rows, (padding, (0, 0))), np.pad(owners, padding)
            params, state = step(params, state, *batch, member * steps + number)
        fitted.append(params | fixed)
    return jax.tree.map(lambda *arrays: np.stack(arrays).astype(np.float32), *fitted)
