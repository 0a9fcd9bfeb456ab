"""The seed axis: `pmap` over devices, and `vmap` over the seeds that share one."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from latent_ood.training.step import Examples, Recipe, State, batch_rows, epoch_order, take_rows, train_step

_MOST_COPIED_BYTES = 2**30  # to each device that states no limit, as a CPU


def waves(seeds: Sequence[int], seeds_per_device: int) -> list[list[int]]:
    """Splits seeds into the groups that train at the same time."""
    size = jax.local_device_count() * seeds_per_device
    return [list(seeds[start : start + size]) for start in range(0, len(seeds), size)]


class SeedTrainer:
    """Compiled functions that train `count` seeds side by side. Nothing passes between seeds.

    A stacked state has the leading axes [devices, seeds on each].
    """

    def __init__(self, recipe: Recipe, examples: Examples, count: int, stream: str = "auto") -> None:
        per_device = math.ceil(count / jax.local_device_count())
        self._devices = jax.local_devices()[: math.ceil(count / per_device)]
        self._grid = (len(self._devices), per_device)
        self._count = count

        total, outliers = len(examples.labels), 0 if examples.outliers is None else len(examples.outliers)
        self._sizes = [min(recipe.batch_size, total - start) for start in range(0, total, recipe.batch_size)]
        self._order = self._map(lambda seed, epoch: epoch_order(seed, epoch, total))
        room = (self._devices[0].memory_stats() or {}).get("bytes_limit", 2 * _MOST_COPIED_BYTES) / 2
        fits = sum(part.nbytes for part in jax.tree.leaves(examples)) <= room
        self._streams = stream == "always" or (stream == "auto" and not fits)

        def rows(size: int, state: State, order: Array, ahead: Array | int) -> Any:
            return batch_rows(recipe, size, outliers, state.seed, state.step + ahead, order)

        def step(size: int, state: State, order: Array, examples: Examples) -> Any:
            return train_step(recipe, total, state, take_rows(examples, *rows(size, state, order, 0)))

        if self._streams:
            self._examples = examples
            self._rows = {size: self._map(partial(rows, size)) for size in set(self._sizes)}
            self._step = self._map(lambda state, batch, _: train_step(recipe, total, state, batch))
        else:
            self._examples = self._place(
                jax.tree.map(lambda x: np.broadcast_to(x, (len(self._devices), *x.shape)), examples)
            )
            self._steps = {size: self._map(partial(step, size)) for size in set(self._sizes)}

    def stack(self, states: Sequence[State]) -> State:
        # Spare places repeat the last seed, and are dropped by `unstack`.
        filled = [*states, *[states[-1]] * (math.prod(self._grid) - len(states))]
        return self._place(jax.tree.map(lambda *xs: np.stack(xs).reshape(*self._grid, *xs[0].shape), *filled))

    def unstack(self, stacked: Any) -> list[Any]:
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), jax.device_get(stacked))
        return [jax.tree.map(lambda x, i=i: np.asarray(x[i]), flat) for i in range(self._count)]

    def train_epoch(
        self, state: State, epoch: int, on_batch: Callable[[int], Any] = lambda size: None
    ) -> tuple[State, list[dict[str, float]]]:
        """Returns the new state, and each seed's mean loss and accuracy."""
        order = self._order(state.seed, self._each(epoch))
        history = []
        if self._streams:  # the whole epoch's rows now, so that the host gathers a batch while the last one trains
            position = State(state.seed, state.step, {}, None)
            rows = [self._rows[size](position, order, self._each(ahead)) for ahead, size in enumerate(self._sizes)]
        for ahead, size in enumerate(self._sizes):
            if self._streams:
                state, metrics = self._step(state, take_rows(self._examples, *jax.device_get(rows[ahead])), None)
            else:
                state, metrics = self._steps[size](state, order, self._examples)
            history.append(metrics)
            # Staying one step ahead keeps the devices busy, the progress bar true and Ctrl-C quick.
            jax.block_until_ready(history[max(0, len(history) - 2)])
            on_batch(size)
        means = jax.tree.map(lambda *steps: np.average(steps, axis=0, weights=self._sizes), *jax.device_get(history))
        return state, [jax.tree.map(float, metrics) for metrics in self.unstack(means)]

    def _each(self, number: int) -> np.ndarray:
        return np.full(len(self._devices), number, np.int32)

    def _place(self, tree: Any) -> Any:
        return jax.pmap(lambda tree: tree, devices=self._devices)(tree)

    def _map(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Maps a one-seed function over the grid. Its last argument is shared by a device's seeds."""

        def on_device(*args: Any) -> Any:
            *per_seed, shared = args
            if self._grid[1] > 1:
                return jax.vmap(lambda *own: function(*own, shared))(*per_seed)
            # Even a vmap of one would turn every convolution into a slower, grouped one.
            return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], per_seed), shared))

        return jax.pmap(on_device, devices=self._devices)
