"""Training one seed, as pure functions. `grid.py` adds the seed axis."""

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

from latent_ood.errors import InputError
from latent_ood.kernels.batch_last import suits
from latent_ood.models.contract import Outputs, Variables
from latent_ood.models.initial import initial_variables
from latent_ood.models.layers import BATCH_MOMENTS
from latent_ood.models.resnet20 import ResNet20
from latent_ood.training.losses import OUTLIER, cross_entropy

# Every random draw derives from (seed, stream, counter), so a seed needs no company and no stored key.
_INIT, _SHUFFLE, _AUGMENT, _OUTLIERS, _NETWORK = range(5)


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
    variables: Variables
    optimizer: Any


@dataclass(frozen=True)
class Recipe:
    """Everything that shapes training, apart from the examples and the seed."""

    model: nn.Module
    augment: Callable[[Array, Array], Array]  # (key, one input) to one input
    epochs: int
    batch_size: int
    optimizer: Callable[[int], optax.GradientTransformation]  # for that many steps in all
    l2: float = 0.0  # on convolution kernels
    loss: Callable[[Outputs, Array, Array], Array] = cross_entropy
    bn_momentum: float = 0.99
    pretrained: Mapping[str, Any] | None = None  # variables that replace the initial ones, layer by layer

    def steps_per_epoch(self, count: int) -> int:
        return math.ceil(count / self.batch_size)

    def batch_sizes(self, count: int) -> list[int]:
        """Of one epoch's steps. The last may be short."""
        return [min(self.batch_size, count - start) for start in range(0, count, self.batch_size)]

    def trains_in_halves(self, size: int) -> bool:
        """Whether a pair of devices can share a batch of that size."""
        return type(self.model) is ResNet20 and suits(size)

    def steps(self, count: int) -> int:
        return self.epochs * self.steps_per_epoch(count)


def balanced_weights(labels: np.ndarray) -> np.ndarray:
    """Weights inverse to the size of each example's class, averaging 1."""
    _, index, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return (len(labels) / (len(sizes) * sizes[index])).astype(np.float32)


def _key(seed: Array | int, stream: int, counter: Array | int) -> Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stream), counter)


def initial_state(recipe: Recipe, seed: int, examples: Examples) -> State:
    key = _key(seed, _INIT, 0)
    batch = jax.eval_shape(lambda one: recipe.augment(key, one)[None], examples.inputs[0])
    variables = initial_variables(recipe.model, key, batch)
    for kind, layers in (recipe.pretrained or {}).items():
        variables[kind] = {name: layers.get(name, own) for name, own in variables[kind].items()}
    optimizer = recipe.optimizer(recipe.steps(len(examples.labels))).init(variables["params"])
    return jax.tree.map(_plain_array, State(jnp.int32(seed), jnp.int32(0), variables, optimizer))


def _plain_array(leaf: Any) -> Array:
    """One that NumPy and a checkpoint can hold. Some optimizers keep a Python number or a typed key."""
    return (
        jax.random.key_data(leaf) if jnp.issubdtype(jnp.asarray(leaf).dtype, jax.dtypes.prng_key) else jnp.asarray(leaf)
    )


def epoch_order(seed: Array, epoch: Array, count: int) -> Array:
    return jax.random.permutation(_key(seed, _SHUFFLE, epoch), count)


def batch_loss(
    recipe: Recipe, params: Any, variables: Variables, batch: Examples, progress: Array, key: Array | None = None
) -> tuple[Array, tuple[Array, Variables]]:
    """The loss, with the logits and the network's other collections."""
    rngs = None if key is None else {"params": key, "dropout": jax.random.fold_in(key, 1)}  # Flax derives any other
    outputs, collections = recipe.model.apply(
        {**variables, "params": params}, batch.inputs, train=True, rngs=rngs, mutable=nn.DenyList("params")
    )
    losses = recipe.loss(outputs, batch.labels, progress)
    if getattr(losses, "shape", None) not in ((), batch.labels.shape):
        found = jax.tree.map(jnp.shape, losses)
        raise InputError(f"the loss must be one number, or one for each of {len(batch.labels)} images, not {found}")
    kernels = [leaf for leaf in jax.tree.leaves(params) if leaf.ndim == 4]
    penalty = recipe.l2 * sum(jnp.square(kernel).sum() for kernel in kernels)
    weighted = batch.weights * losses if jnp.ndim(losses) else losses
    return weighted.mean() + penalty, (
        outputs.logits,
        dict(collections),
    )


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

    params, steps = state.variables["params"], recipe.steps(count)
    progress, key = state.step.astype(jnp.float32) / max(1, steps - 1), _key(state.seed, _NETWORK, state.step)
    loss_of = partial(batch_loss, recipe, variables=state.variables, batch=batch, progress=progress, key=key)
    (loss, (logits, collections)), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
    updates, optimizer = optax.with_extra_args_support(recipe.optimizer(steps)).update(
        grads, state.optimizer, params, value=loss, grad=grads, value_fn=lambda params: loss_of(params)[0]
    )
    step = state.step + 1
    collections = _with_running_statistics(collections, recipe.bn_momentum, step)
    collections["params"] = optax.apply_updates(params, updates)
    variables = {name: collections[name] for name in state.variables}  # without what the call only sowed
    accuracy = (logits.argmax(-1) == batch.labels)[:size].mean(dtype=jnp.float32)
    return State(state.seed, step, variables, optimizer), {"loss": loss, "accuracy": accuracy}


def _with_running_statistics(collections: Variables, momentum: float, step: Array) -> Variables:
    """A debiased moving average, for our own layers: with a plain one, a short run is scored on the initial values."""
    rate = (1 - momentum) / (1 - momentum ** step.astype(jnp.float32))
    running = traverse_util.flatten_dict(collections.get("batch_stats", {}))
    for path, latest in traverse_util.flatten_dict(collections.get(BATCH_MOMENTS, {})).items():
        running[path] = optax.incremental_update(latest, running[path], rate)
    return collections | {"batch_stats": traverse_util.unflatten_dict(running)}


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
