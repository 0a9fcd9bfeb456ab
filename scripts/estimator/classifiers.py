"""Cheap classifiers of several families. Each trainer gives two seeds, as functions from inputs to outputs."""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.neural_network import MLPClassifier

from latent_ood.io.logits import PROBABILITIES, as_logits, with_both_classes
from latent_ood.models.inference import Runner
from latent_ood.models.resnet20 import ResNet20
from latent_ood.training.augment import jitter
from latent_ood.training.losses import cross_entropy
from latent_ood.training.optimizers import build_optimizer
from latent_ood.training.seeds import SeedTrainer
from latent_ood.training.step import Examples, Recipe, balanced_weights, initial_state

Embed = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # inputs to features and logits
Trainer = Callable[[np.ndarray, np.ndarray], list[Embed]]


def resnets(
    images: np.ndarray,
    labels: np.ndarray,
    plain: bool = False,
    noise: float = 0,
    seen: int = 16_000,
    first_seed: int = 100,
    **network: object,
) -> list[Embed]:
    """ResNet-8s that see `seen` images in all. `plain` ones have neither augmentation nor label smoothing."""
    model = ResNet20(int(labels.max()) + 1, **{"width": 8, "blocks": 1} | network)
    moves = {"max_shift": 0, "max_contrast": 0} if plain else {"max_shift": 2, "max_contrast": 0.2}
    augment = partial(jitter, **moves, noise_sigma=noise, noise_probability=0.5, symmetries=1)
    count = len(labels) // 32 * 32  # one batch shape compiles sooner
    examples = Examples(images[:count], labels[:count].astype(np.int32), balanced_weights(labels[:count]))
    epochs, loss = max(1, seen // count), partial(cross_entropy, smoothing=0 if plain else 0.1)
    optimizer = partial(build_optimizer, learning_rate=1e-2, schedule="cosine")
    recipe = Recipe(model, augment, epochs, 32, optimizer, l2=1e-4, loss=loss, bn_momentum=0.9)
    trainer = SeedTrainer(recipe, examples, 1)

    def trained(seed: int) -> Embed:
        state = trainer.stack([initial_state(recipe, first_seed + seed, examples)])
        for epoch in range(epochs):
            state, _ = trainer.train_epoch(state, epoch)
        variables = trainer.unstack(state)[0].variables
        run = Runner(model, variables)
        return lambda inputs: run(inputs)[:2]

    return [trained(seed) for seed in range(2)]


def from_sklearn(prototype: BaseEstimator, inputs: np.ndarray, labels: np.ndarray) -> list[Embed]:
    """The second seed leaves out a fifth of the rows. The features are the last hidden layer, or else the inputs."""
    inputs = inputs.reshape(len(inputs), -1)
    center, scale = inputs.mean(0), np.sqrt(inputs.var(0).mean())

    def trained(seed: int) -> Embed:
        model, rows = clone(prototype), np.arange(len(labels)) % 5 >= seed
        rows[np.unique(labels, return_index=True)[1]] = True
        model.set_params(**{"random_state": seed} if "random_state" in model.get_params() else {})
        with warnings.catch_warnings(action="ignore"):  # that it did not converge
            model.fit((inputs[rows] - center) / scale, labels[rows])

        def embed(given: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            x = ((given := given.reshape(len(given), -1)) - center) / scale
            if isinstance(model, MLPClassifier):
                for weights, bias in zip(model.coefs_[:-1], model.intercepts_, strict=False):
                    x = np.maximum(x @ weights + bias, 0)
                return x, with_both_classes(x @ model.coefs_[-1] + model.intercepts_[-1])
            if hasattr(model, "decision_function"):
                return given, with_both_classes(model.decision_function(x).reshape(len(x), -1)).astype(np.float32)
            return given, as_logits(model.predict_proba(x).astype(np.float32), PROBABILITIES)

        return embed

    return [trained(seed) for seed in range(2)]
