"""Training epochs for several seeds at once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from latent_ood.kernels.halves import PAIRS
from latent_ood.parallel import usable_cores
from latent_ood.training.grid import CPU_STEP, CUDA_GRAPH, UNSHARED_LOOPS, SeedGrid, with_options
from latent_ood.training.step import (
    Examples,
    Recipe,
    State,
    batch_rows,
    epoch_order,
    take_rows,
    train_next_batch,
    train_step,
    train_whole_epoch,
)

History = list[dict[str, Array]]  # the metrics of each call in an epoch, still on the devices

_MOST_COPIED_BYTES = 2**30  # to each device that states no limit, as a CPU


class SeedTrainer(SeedGrid):
    """Compiled functions that train `count` seeds side by side. Nothing passes between seeds.

    With `whole_epochs`, an epoch is one call, and it consumes the state that it is given. That is the default except on
    the CPU, where convolutions' gradients are many times slower inside a scan. Streamed examples need a call a step.
    Where there are CPU devices to spare, each seed gets a pair, which share the batches that its network can halve.
    """

    def __init__(
        self, recipe: Recipe, examples: Examples, count: int, stream: str = "auto", *, whole_epochs: bool | None = None
    ) -> None:
        total = len(examples.labels)
        self._sizes = recipe.batch_sizes(total)
        has_room = not whole_epochs and 2 * count <= jax.local_device_count()
        halved = set(filter(recipe.trains_in_halves, self._sizes)) if has_room else set()
        super().__init__(count, copies=2 if halved else 1)
        room = (self.devices[0].memory_stats() or {}).get("bytes_limit", 2 * _MOST_COPIED_BYTES) / 2
        fits = sum(part.nbytes for part in jax.tree.leaves(examples)) <= room
        self._streams = stream == "always" or (stream == "auto" and not fits)
        if whole_epochs is None:
            whole_epochs = self.devices[0].platform != "cpu"
        self.whole_epochs = whole_epochs and not self._streams

        def rows(size: int, state: State, order: Array, ahead: Array) -> Any:
            return batch_rows(recipe, size, examples.outlier_count, state.seed, state.step + ahead, order)

        def step(function: Callable[..., Any], size: int) -> Callable[..., Any]:
            mapped = self.map(function, axis=PAIRS if size in halved else None)
            shares_loops = len(self.devices) < usable_cores() and not recipe.trains_in_halves(size)
            options = CPU_STEP if shares_loops else CPU_STEP | UNSHARED_LOOPS
            return with_options(options, mapped) if self.devices[0].platform == "cpu" else mapped

        def streamed(state: State, batch: Examples, _: None) -> tuple[State, dict[str, Array]]:
            return train_step(recipe, total, state, batch)

        # Each compiles at its first call, so those of the other ways to train cost nothing.
        self._epoch = with_options(
            CUDA_GRAPH, self.map(lambda state, both: train_whole_epoch(recipe, state, *both), donate=(0,))
        )
        self._order = self.map(lambda seed, epoch: epoch_order(seed, epoch, total))
        self._steps = {size: step(partial(train_next_batch, recipe, size), size) for size in set(self._sizes)}
        self._rows = {size: self.map(partial(rows, size)) for size in set(self._sizes)}
        self._streamed_steps = {size: step(streamed, size) for size in set(self._sizes)}
        self._examples = examples if self._streams else self.place(self.to_each(examples))

    def train_epoch(self, state: State, epoch: int) -> tuple[State, list[dict[str, float]]]:
        """Returns the new state, and each seed's mean loss and accuracy."""
        state, history = self.start_epoch(state, epoch)
        return state, self.mean_metrics(history)

    def start_epoch(
        self, state: State, epoch: int, before_call: Callable[[int], Any] = lambda size: None
    ) -> tuple[State, History]:
        """Hands an epoch to the devices, and does not wait for its end.

        `before_call` is told how many examples each call will train on. If it raises, `state` is still whole.
        """
        if self.whole_epochs:
            before_call(sum(self._sizes))
            state, metrics = self._epoch(state, (self.to_each(np.int32(epoch)), self._examples))
            return state, [metrics]
        order = self._order(state.seed, self.to_each(np.int32(epoch)))
        history = []
        if self._streams:  # the whole epoch's rows now, so that the host gathers a batch while the last one trains
            position = State(state.seed, state.step, {}, None)
            rows = [
                self._rows[size](position, order, self.to_each(np.int32(ahead)))
                for ahead, size in enumerate(self._sizes)
            ]
        for ahead, size in enumerate(self._sizes):
            before_call(size)
            if self._streams:
                batch = take_rows(self._examples, *jax.device_get(rows[ahead]))
                state, metrics = self._streamed_steps[size](state, batch, None)
            else:
                state, metrics = self._steps[size](state, order, self._examples)
            history.append(metrics)
            # Staying one step ahead keeps the devices busy, the progress bar true and Ctrl-C quick.
            jax.block_until_ready(history[max(0, len(history) - 2)])
        return state, history

    def mean_metrics(self, history: History) -> list[dict[str, float]]:
        """Waits for the epoch's end, and returns each seed's mean loss and accuracy."""

        def mean(*calls: np.ndarray) -> np.ndarray:
            return np.average(np.dstack(calls), axis=2, weights=self._sizes)  # over [devices, seeds on each, steps]

        return [jax.tree.map(float, own) for own in self.unstack(jax.tree.map(mean, *jax.device_get(history)))]
