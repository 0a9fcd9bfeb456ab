"""Training one seed, as pure functions. `seeds.py` adds the seed axis."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import traverse_util
from jax import Array, lax

from latent_ood.training.losses import OUTLIER, cross_entropy

# Every random draw derives from (seed, stream, counter), so a seed needs no company and no stored key.
_INIT, _SHUFFLE, _AUGMENT, _OUTLIERS = range(4)


class Examples(NamedTuple):
    inputs: Any  # [n, ...]
    labels: Any  # [n]
    weights: Any  # [n], each example's factor in the loss
    outliers: Any = None  # inputs of no known class; each batch gets as many of them as of the others

    @property
    def outlier_count(self) -> int:
        return 0 if self.outliers is None else len(self.outliers)


class State(NamedTuple):
    seed: Array
    step: Array
    variables: dict[str, Any]
    optimizer: Any


@dataclass(frozen=True)
class Recipe:
    """Everything that shapes training, apart from the examples and the seed."""

    model: nn.Module
    augment: Callable[[Array, Array], Array]  # (key, one input) to one input
    epochs: int
    batch_size: int
    learning_rate: float
    schedule: str = "constant"  # or "cosine", after a warm-up over 5% of the steps
    l2: float = 0.0  # on convolution kernels
    loss: Callable[[Array, Array, Array], Array] = cross_entropy
    bn_momentum: float = 0.99
    pretrained: Mapping[str, Any] | None = None  # variables that replace the initial ones, layer by layer

    def steps_per_epoch(self, count: int) -> int:
        return math.ceil(count / self.batch_size)

    def batch_sizes(self, count: int) -> list[int]:
        """Of one epoch's steps. The last may be short."""
        return [min(self.batch_size, count - start) for start in range(0, count, self.batch_size)]

    def optimizer(self, count: int) -> optax.GradientTransformation:
        rate: optax.ScalarOrSchedule = self.learning_rate
        if self.schedule == "cosine":
            steps = self.epochs * self.steps_per_epoch(count)
            rate = optax.warmup_cosine_decay_schedule(self.learning_rate / 20, self.learning_rate, steps // 20, steps)
        return optax.adam(rate, eps=1e-7)  # Keras' epsilon


def balanced_weights(labels: np.ndarray) -> np.ndarray:
    """Weights inverse to the size of each example's class, averaging 1."""
    _, index, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return (len(labels) / (len(sizes) * sizes[index])).astype(np.float32)


def _key(seed: Array | int, stream: int, counter: Array | int) -> Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stream), counter)


def initial_state(recipe: Recipe, seed: int, examples: Examples) -> State:
    # Not jitted: one program with every layer's random draw takes many seconds to compile.
    key = _key(seed, _INIT, 0)
    batch = jax.eval_shape(lambda one: recipe.augment(key, one)[None], examples.inputs[0])
    variables = dict(recipe.model.lazy_init(key, batch))
    for kind, layers in (recipe.pretrained or {}).items():
        variables[kind] = {name: layers.get(name, own) for name, own in variables[kind].items()}
    optimizer = recipe.optimizer(len(examples.labels)).init(variables["params"])
    return State(jnp.int32(seed), jnp.int32(0), variables, optimizer)


def epoch_order(seed: Array, epoch: Array, count: int) -> Array:
    return jax.random.permutation(_key(seed, _SHUFFLE, epoch), count)


def batch_loss(
    recipe: Recipe, params: Any, variables: dict[str, Any], batch: Examples, progress: Array
) -> tuple[Array, tuple[Array, Any]]:
    """The loss, with the logits and the batch's BatchNorm statistics."""
    outputs, changed = recipe.model.apply(
        {**variables, "params": params}, batch.inputs, train=True, mutable=["batch_stats"]
    )
    losses = recipe.loss(outputs.logits, batch.labels, progress)
    kernels = [leaf for leaf in traverse_util.flatten_dict(params).values() if leaf.ndim == 4]
    penalty = recipe.l2 * sum(jnp.square(kernel).sum() for kernel in kernels)
    return (batch.weights * losses).mean() + penalty, (outputs.logits, changed["batch_stats"])


def batch_rows(recipe: Recipe, size: int, outliers: int, seed: Array, step: Array, order: Array) -> tuple[Array, Any]:
    """The next `size` rows of `order`, and as many outliers if there are any. An epoch's last batch may be short."""
    chosen = lax.dynamic_slice_in_dim(order, step % recipe.steps_per_epoch(len(order)) * recipe.batch_size, size)
    return chosen, jax.random.randint(_key(seed, _OUTLIERS, step), (size,), 0, outliers) if outliers else None


def take_rows(examples: Examples, chosen: Any, drawn: Any) -> Examples:
    """On the device or on the host, wherever the examples are."""
    outliers = None if drawn is None else examples.outliers[drawn]
    return Examples(examples.inputs[chosen], examples.labels[chosen], examples.weights[chosen], outliers)


def train_step(recipe: Recipe, count: int, state: State, batch: Examples) -> tuple[State, dict[str, Array]]:
    """Trains on one batch out of `count` examples."""
    size = len(batch.labels)
    if batch.outliers is not None:
        extra = Examples(batch.outliers, jnp.full_like(batch.labels, OUTLIER), jnp.ones_like(batch.weights))
        batch = jax.tree.map(lambda *halves: jnp.concatenate(halves), Examples(*batch[:3]), extra)
    keys = jax.random.split(_key(state.seed, _AUGMENT, state.step), len(batch.labels))
    batch = batch._replace(inputs=jax.vmap(recipe.augment)(keys, batch.inputs))

    params = state.variables["params"]
    progress = state.step.astype(jnp.float32) / max(1, recipe.epochs * recipe.steps_per_epoch(count) - 1)
    (loss, (logits, batch_stats)), grads = jax.value_and_grad(batch_loss, argnums=1, has_aux=True)(
        recipe, params, state.variables, batch, progress
    )
    updates, optimizer = recipe.optimizer(count).update(grads, state.optimizer, params)

    # A debiased moving average: with Keras' plain one, a short run is scored on the initial statistics.
    step = state.step + 1
    rate = (1 - recipe.bn_momentum) / (1 - recipe.bn_momentum ** step.astype(jnp.float32))
    variables = {
        **state.variables,
        "params": optax.apply_updates(params, updates),
        "batch_stats": optax.incremental_update(batch_stats, state.variables["batch_stats"], rate),
    }
    accuracy = (logits.argmax(-1) == batch.labels)[:size].mean(dtype=jnp.float32)
    return State(state.seed, step, variables, optimizer), {"loss": loss, "accuracy": accuracy}


def train_next_batch(
    recipe: Recipe, size: int, state: State, order: Array, examples: Examples
) -> tuple[State, dict[str, Array]]:
    """Trains on the next `size` rows of `order`."""
    rows = batch_rows(recipe, size, examples.outlier_count, state.seed, state.step, order)
    return train_step(recipe, len(order), state, take_rows(examples, *rows))


def train_whole_epoch(recipe: Recipe, state: State, epoch: Array, examples: Examples) -> tuple[State, dict[str, Array]]:
    """Shuffles, then trains on every batch. The metrics have an entry for each step."""
    order, history = epoch_order(state.seed, epoch, len(examples.labels)), []

    def step(size: int, state: State, _: None) -> tuple[State, dict[str, Array]]:
        return train_next_batch(recipe, size, state, order, examples)

    # A scan for each batch size: padding the short batch would change its BatchNorm statistics.
    for size, run in itertools.groupby(recipe.batch_sizes(len(order))):
        state, metrics = lax.scan(partial(step, size), state, length=len(list(run)))
        history.append(metrics)
    return state, jax.tree.map(lambda *runs: jnp.concatenate(runs), *history)
