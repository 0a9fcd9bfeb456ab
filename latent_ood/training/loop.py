"""Training or resuming many seeds, with checkpoints, progress and TensorBoard scalars."""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from tqdm import tqdm

from latent_ood.training import checkpoints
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
    title: str = "training",
) -> None:
    """Brings each seed to `recipe.epochs`, from its last checkpoint if it has one."""
    done = {seed: max(checkpoints.saved_epochs(checkpoint_folder(seed)), default=0) for seed in seeds}
    unfinished = sorted((seed for seed in seeds if done[seed] < recipe.epochs), key=lambda seed: -done[seed])
    if not unfinished:
        return
    trainer_for = functools.cache(functools.partial(SeedTrainer, recipe, examples))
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

    def train_wave(wave: list[int], first_epoch: int) -> None:
        from tensorboardX import SummaryWriter

        trainer = trainer_for(len(wave))
        states = [initial_state(recipe, seed, examples) for seed in wave]
        if first_epoch > 0:
            states = [checkpoints.restore(checkpoint_folder(s), first_epoch, states[0]) for s in wave]
        state = trainer.stack(states)
        saved_at = time.monotonic()
        with ExitStack() as stack:
            # `purge_step` hides the epochs that an interrupted run logged and then lost.
            writers = [
                stack.enter_context(SummaryWriter(str(log_folder(seed)), purge_step=first_epoch + 1)) for seed in wave
            ]
            for epoch in range(first_epoch + 1, recipe.epochs + 1):
                state, metrics = trainer.train_epoch(state, epoch, lambda n: progress.update(n * len(wave)))
                for writer, scalars in zip(writers, metrics, strict=True):
                    for name, value in scalars.items():
                        writer.add_scalar(f"train/{name}", value, epoch)
                progress.set_postfix(loss=np.mean([scalars["loss"] for scalars in metrics]), refresh=False)
                if epoch == recipe.epochs or time.monotonic() - saved_at >= checkpoint_seconds:
                    for seed, own, writer in zip(wave, trainer.unstack(state), writers, strict=True):
                        writer.flush()
                        checkpoints.save(checkpoint_folder(seed), epoch, own)
                    saved_at = time.monotonic()

    with progress:
        for first_epoch, level_seeds in itertools.groupby(unfinished, key=done.__getitem__):
            for wave in waves(list(level_seeds), seeds_per_device):
                train_wave(wave, first_epoch)
