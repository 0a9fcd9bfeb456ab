"""Training or resuming many seeds, with checkpoints, progress and TensorBoard scalars."""

import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
from tqdm import tqdm

from latent_ood.errors import InputError, Stopped
from latent_ood.training import checkpoints, stopping
from latent_ood.training.scalars import ScalarLog
from latent_ood.training.seeds import SeedTrainer, waves
from latent_ood.training.step import Examples, Recipe, initial_state


def train_seeds(
    recipe: Recipe,
    examples: Examples,
    seeds: Sequence[int],
    checkpoint_folder: Callable[[int], Path],
    log_folder: Callable[[int], Path],
    seeds_per_device: int = 1,
    checkpoint_seconds: float = 60.0,
    stream: str = "auto",
    title: str = "training",
) -> None:
    """Brings each seed to `recipe.epochs`, from its last good checkpoint if it has one."""
    done = {seed: checkpoints.last_good_epoch(checkpoint_folder(seed)) for seed in seeds}
    unfinished = sorted((seed for seed in seeds if done[seed] < recipe.epochs), key=lambda seed: -done[seed])
    if not unfinished:
        return
    trainers: dict[int, SeedTrainer] = {}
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

    def train_wave(wave: list[int], epoch: int) -> None:
        if len(wave) not in trainers:
            trainers.clear()  # each holds a copy of the examples on the devices
            trainers[len(wave)] = SeedTrainer(recipe, examples, len(wave), stream)
        trainer = trainers[len(wave)]
        states = [initial_state(recipe, seed, examples) for seed in wave]
        if epoch > 0:
            states = [checkpoints.restore(checkpoint_folder(seed), epoch, states[0]) for seed in wave]
        state, saved_epoch, saved_at = trainer.stack(states), epoch, time.monotonic()

        def save() -> None:
            nonlocal saved_epoch, saved_at
            if epoch > saved_epoch:
                saved_epoch = epoch
                for seed, own in zip(wave, trainer.unstack(state), strict=True):
                    checkpoints.save(checkpoint_folder(seed), epoch, own)
                saved_at = time.monotonic()

        def after_batch(size: int) -> None:
            progress.update(size * len(wave))
            check_stop()

        with stopping.deferred() as check_stop, ExitStack() as stack:
            logs = [stack.enter_context(closing(ScalarLog(log_folder(seed), epoch + 1))) for seed in wave]
            try:
                while epoch < recipe.epochs:
                    state, metrics = trainer.train_epoch(state, epoch + 1, after_batch)
                    epoch += 1
                    for log, scalars in zip(logs, metrics, strict=True):
                        log.add(epoch, scalars)
                    progress.set_postfix(loss=np.mean([scalars["loss"] for scalars in metrics]), refresh=False)
                    if epoch == recipe.epochs or time.monotonic() - saved_at >= checkpoint_seconds:
                        save()
            except (Stopped, InputError):
                save()
                raise

    with progress:
        for first_epoch, level_seeds in itertools.groupby(unfinished, key=done.__getitem__):
            for wave in waves(list(level_seeds), seeds_per_device):
                train_wave(wave, first_epoch)
