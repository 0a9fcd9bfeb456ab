"""Training or resuming many seeds, with checkpoints, progress and TensorBoard scalars."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from latent_ood.errors import Stopped
from latent_ood.models.contract import Variables
from latent_ood.training import checkpoints, stopping
from latent_ood.training.grid import waves
from latent_ood.training.scalars import ScalarLog
from latent_ood.training.seeds import History, SeedTrainer
from latent_ood.training.step import Examples, Recipe, State, initial_state


def train_seeds(
    recipe: Recipe,
    examples: Examples | Callable[[], Examples],
    seeds: Sequence[int],
    checkpoint_folder: Callable[[int], Path],
    log_folder: Callable[[int], Path],
    seeds_per_device: int = 1,
    checkpoint_seconds: float = 60.0,
    stream: str = "auto",
    title: str = "training",
    whole_epochs: bool | None = None,
) -> dict[int, Variables]:
    """Brings each seed to `recipe.epochs`, from its last good checkpoint if it has one. Returns their variables."""
    done, stored, trained = {}, {}, {}
    for seed in seeds:
        done[seed], state = checkpoints.newest(checkpoint_folder(seed))
        if state is not None and done[seed] == recipe.epochs:
            trained[seed] = state.variables
        elif state is not None:
            stored[seed] = state
    unfinished = sorted((seed for seed in seeds if done[seed] < recipe.epochs), key=lambda seed: -done[seed])
    if not unfinished:
        return trained
    trainers: dict[int, SeedTrainer] = {}
    examples = examples() if callable(examples) else examples
    count = len(examples.labels)
    progress = tqdm(
        desc=title,
        total=len(seeds) * recipe.epochs * count,
        initial=sum(done.values()) * count,
        unit="img",
        unit_scale=True,
        smoothing=0.02,
        mininterval=1.0,
    )

    def train_wave(wave: list[int], epoch: int) -> list[State]:
        if len(wave) not in trainers:
            trainers.clear()  # each holds a copy of the examples on the devices
            trainers[len(wave)] = SeedTrainer(recipe, examples, len(wave), stream, whole_epochs=whole_epochs)
        states = [initial_state(recipe, seed, examples) for seed in (wave[:1] if epoch else wave)]
        if epoch:
            states = [checkpoints.shaped_like(stored.pop(seed), states[0], checkpoint_folder(seed)) for seed in wave]
        with ExitStack() as stack:
            logs = [stack.enter_context(closing(ScalarLog(log_folder(seed), epoch + 1))) for seed in wave]

            def before_call(size: int) -> None:
                check_stop()
                saver.raise_if_failed()
                progress.update(size * len(wave))

            def log(epoch: int, metrics: list[dict[str, float]]) -> None:
                for own, scalars in zip(logs, metrics, strict=True):
                    own.add(epoch, scalars)
                progress.set_postfix(loss=np.mean([scalars["loss"] for scalars in metrics]), refresh=False)

            epochs, save = range(epoch + 1, recipe.epochs + 1), partial(saver.start, list(map(checkpoint_folder, wave)))
            return _train_epochs(trainers[len(wave)], states, epochs, checkpoint_seconds, before_call, log, save)

    # One saver for all waves, so that each trains while the last is written.
    with progress, stopping.deferred() as check_stop, closing(checkpoints.BackgroundSaver()) as saver:
        for first_epoch, level_seeds in itertools.groupby(unfinished, key=done.__getitem__):
            for wave in waves(list(level_seeds), seeds_per_device):
                check_stop()
                trained |= {seed: x.variables for seed, x in zip(wave, train_wave(wave, first_epoch), strict=True)}
    return trained


def _train_epochs(
    trainer: SeedTrainer,
    states: Sequence[State],
    epochs: range,
    checkpoint_seconds: float,
    before_call: Callable[[int], None],
    log: Callable[[int, list[dict[str, float]]], None],
    save: Callable[[int, Sequence[State]], None],
) -> list[State]:
    """Saves from time to time, at the end, and before it passes on a stop or an error.

    Only the newest state is ever saved, as the ones before may have been donated.
    """
    state, unlogged = trainer.stack(states), deque[tuple[int, History]]()
    newest = saved = epochs.start - 1
    saved_at = time.monotonic()

    def log_all_but(running: int) -> None:
        while len(unlogged) > running:
            epoch, history = unlogged.popleft()
            log(epoch, trainer.mean_metrics(history))

    try:
        for epoch in epochs:
            state, history = trainer.start_epoch(state, epoch, before_call)
            newest = epoch
            unlogged.append((epoch, history))
            # Reading metrics waits for their epoch, so a whole one is read only when the next is queued behind it.
            log_all_but(1 if trainer.whole_epochs else 0)
            if epoch == epochs[-1] or time.monotonic() - saved_at >= checkpoint_seconds:
                log_all_but(0)
                save(epoch, states := trainer.unstack(state))
                saved, saved_at = epoch, time.monotonic()
    except (Stopped, Exception):
        with suppress(RuntimeError):  # a call that failed on the device leaves no state to read
            with suppress(OSError):  # the checkpoint matters more than the log
                log_all_but(0)
            if newest > saved:
                save(newest, trainer.unstack(state))
        raise
    return list(states)
