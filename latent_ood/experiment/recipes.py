"""From a config to what one network trains with."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from latent_ood.models.pretrained import Pretrained
from latent_ood.schema import JITTER
from latent_ood.trained.loading import build_network
from latent_ood.training import augment, losses
from latent_ood.training.optimizers import build_optimizer
from latent_ood.training.step import Examples, Recipe, initial_state, train_step

_LOSSES = {"enn": losses.evidential, "dpn": losses.forward_dpn}  # of the open-set study's networks


def build_recipe(config: ConfigDict, num_classes: int, name: str, pretrained: Pretrained | None) -> Recipe:
    train = config.train
    network = build_network(config, num_classes, name, pretrained, train.dtype)
    rate = {key: train[key] for key in ("learning_rate", "optimizer", "schedule", "warmup", "weight_decay")}
    return Recipe(
        model=network,
        augment=_augmentation(config),
        epochs=train.epochs,
        batch_size=train.batch_size,
        optimizer=partial(build_optimizer, **rate),
        l2=train.l2,
        loss=_LOSSES.get(name) or train.loss or partial(losses.cross_entropy, smoothing=train.label_smoothing),
        bn_momentum=train.bn_momentum,
        pretrained=None if pretrained is None else pretrained.backbone(network.head),
    )


def _augmentation(config: ConfigDict) -> Callable[[Array, Array], Array]:
    ours: Callable[[Array, Array], Array]
    if config.model.frozen_blocks:
        ours = augment.random_view
    elif "crop" in config.train:
        ours = partial(augment.crop_and_flip, share=config.train.crop)
    else:
        ours = partial(augment.jitter, **{key.removeprefix("train."): config[key] for key in JITTER})
    return partial(augment.in_turn, ours, config.train.augment) if config.train.augment else ours


def program_digest(function: Callable[..., Any], *arguments: Any) -> str:
    """It changes with what the function computes, wherever in the user's code that is written."""
    return hashlib.sha256(jax.jit(function).lower(*arguments).as_text().encode()).hexdigest()


def training_digest(recipe: Recipe, images: np.ndarray, with_outliers: bool) -> str:
    """Of a seed's first step. Tracing it also brings out any fault in the user's code."""
    recipe, batch = replace(recipe, pretrained=None), images[: recipe.batch_size]

    def first_step(examples: Examples) -> Any:
        return train_step(recipe, len(images), initial_state(recipe, 0, examples), examples)

    labels, weights = np.zeros(len(batch), np.int32), np.ones(len(batch), np.float32)
    return program_digest(first_step, Examples(batch, labels, weights, batch if with_outliers else None))
