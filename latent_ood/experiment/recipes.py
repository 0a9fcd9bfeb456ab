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

from latent_ood.errors import InputError
from latent_ood.models.pretrained import Pretrained
from latent_ood.plugins import blamed
from latent_ood.schema import JITTER
from latent_ood.trained.loading import build_network
from latent_ood.training import augment, losses
from latent_ood.training.optimizers import build_optimizer
from latent_ood.training.step import Examples, Recipe, initial_state, train_step

_LOSSES = {"enn": losses.evidential, "dpn": losses.forward_dpn}  # of the open-set study's networks
_INLINED = "jax_embedded_constants_max_bytes"


def build_recipe(config: ConfigDict, num_classes: int, name: str, pretrained: Pretrained | None) -> Recipe:
    train = config.train
    network = build_network(config, num_classes, name, pretrained, train.dtype)
    rate = {key: train[key] for key in ("learning_rate", "optimizer", "schedule", "warmup", "weight_decay")}
    loss = partial(losses.cross_entropy, smoothing=train.label_smoothing)
    if train.loss != "":
        loss = blamed("train.loss(outputs, labels, progress)")(train.loss)
    return Recipe(
        model=network,
        augment=_augmentation(config),
        epochs=train.epochs,
        batch_size=train.batch_size,
        optimizer=blamed("train.optimizer or train.schedule")(partial(build_optimizer, **rate)),
        l2=train.l2,
        loss=_LOSSES.get(name, loss),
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
    if config.train.augment == "":
        return ours
    return partial(augment.in_turn, ours, blamed("train.augment(key, image)")(config.train.augment))


def program_digest(function: Callable[..., Any], *arguments: Any) -> str:
    """It changes with what the function computes, wherever in the user's code that is written."""
    earlier = {name: value for name, value in jax.config.values.items() if name == _INLINED}
    try:
        for name in earlier:  # or newer JAX leaves large constants out of the text
            jax.config.update(name, 2**31 - 1)
        return hashlib.sha256(jax.jit(partial(function)).lower(*arguments).as_text().encode()).hexdigest()
    finally:
        for name, value in earlier.items():
            jax.config.update(name, value)


def training_digest(recipe: Recipe, images: np.ndarray, with_outliers: bool) -> str:
    """Of a seed's first step. Tracing it also brings out any fault in the user's code."""
    recipe, batch = replace(recipe, pretrained=None), images[: recipe.batch_size]

    def first_step(examples: Examples) -> Any:
        return train_step(recipe, len(images), initial_state(recipe, 0, examples), examples)

    labels, weights = np.zeros(len(batch), np.int32), np.ones(len(batch), np.float32)
    examples = Examples(batch, labels, weights, batch if with_outliers else None)
    with blamed("training with your own code"):
        found, again = (program_digest(first_step, examples) for _ in range(2))
    if found != again:
        raise InputError("your code draws random numbers outside JAX, which compiling would freeze; use jax.random")
    return found
