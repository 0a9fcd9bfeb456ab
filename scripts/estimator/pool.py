"""The classifiers and shifts that the accuracy estimator is fitted on.

Speckle, rotation, occlusion and resolution are held out of the fit, as are the images that it is measured on: MSTAR at
15°, and the half of UC Merced that the `folder` config keeps back at `data.test_share=0.5`.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier
from support.inputs import Arrays, Inputs

from latent_ood import load_model, shifts
from latent_ood.data import mstar, photos
from latent_ood.data.labelled import LabelledImages, stratified_split
from latent_ood.data.synthetic import synthetic_chips
from latent_ood.files import write_arrays
from latent_ood.io.decoding import read_image
from latent_ood.io.images import PhotoPreprocessing, read_all, resize, stack_images
from latent_ood.io.listing import list_images
from latent_ood.models.inference import run_batches
from latent_ood.models.resnet20 import ResNet20
from latent_ood.training.augment import jitter
from latent_ood.training.losses import cross_entropy
from latent_ood.training.optimizers import build_optimizer
from latent_ood.training.seeds import SeedTrainer
from latent_ood.training.step import Examples, Recipe, balanced_weights, initial_state

Embed = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # inputs to features and logits


def _impulses(key: Array, image: Array, share: Array) -> Array:
    draw = jax.random.uniform(key, (*image.shape[:2], 1))
    return jnp.where(draw < share / 2, -1, jnp.where(draw > 1 - share / 2, 1, image))


def _stripes(key: Array, image: Array, sigma: Array) -> Array:
    return image + sigma * jax.random.normal(key, (len(image), 1, 1))


def _haze(key: Array, image: Array, share: Array) -> Array:
    return image + share * jax.random.uniform(key, minval=0.5) * (0.6 - image)


def _zoom(key: Array, image: Array, factor: Array) -> Array:
    return shifts.warped(image, jnp.eye(2) / factor)


DESIGN_SHIFTS = {kind: shifts.SHIFTS[kind] for kind in ("noise", "blur", "gain", "gamma", "translation")} | {
    "impulses": shifts.Shift(_impulses, (0.005, 0.02, 0.06, 0.15)),
    "stripes": shifts.Shift(_stripes, (0.05, 0.12, 0.25, 0.45)),
    "haze": shifts.Shift(_haze, (0.15, 0.3, 0.5, 0.75)),
    "zoom": shifts.Shift(_zoom, (1.1, 1.25, 1.5, 2.0)),
}


def _images(data: Path, name: str, size: int) -> LabelledImages:
    if name == "mstar":
        return mstar.load_image_folders(data / "mstar10/train", size)
    if name == "synthetic":
        return synthetic_chips(60, 40, (17,), "cluttered", size, 0)
    if name == "gaussian":  # more classes where there are more dimensions
        labels, rng = np.arange(3600) % size**2 // (3 if size < 10 else 1), np.random.default_rng(size)
        centers = rng.normal(0, max(0.8 / size, 0.08), (size**2, size, size, 1))
        points = centers[labels] + rng.normal(0, 0.2, (3600, size, size, 1))
        return LabelledImages.of(points.clip(-1, 1).astype(np.float32), list(map(str, labels)), [""] * 3600)
    if name == "digits":
        digits = load_digits()
        images = stack_images(resize(image / 8 - 1, size) for image in digits.images)
        return LabelledImages.of(images, list(map(str, digits.target)), list(map(str, range(len(images)))))
    listing, prepare = list_images(min(data.glob(f"{name}*"))), PhotoPreprocessing(size)
    images = read_all(lambda file: prepare(read_image(file, 3), file), listing.files)
    if name == "coil":
        return LabelledImages.of(images, [Path(each).name.partition("__")[0] for each in listing.ids], listing.ids)
    scenes = LabelledImages.of(images, listing.labels, listing.ids)
    return scenes[~photos.held_out(scenes, 0.5, [0])]


def _resnets(
    images: np.ndarray, labels: np.ndarray, plain: bool = False, noise: float = 0, epochs: int = 80, **network: object
) -> list[Embed]:
    model, photo = ResNet20(labels.max() + 1, **{"width": 8, "blocks": 1} | network), images.shape[-1] == 3
    moves = {"max_shift": 0, "max_contrast": 0} if plain else {"max_shift": 2, "max_contrast": 0.2}
    augment = partial(jitter, **moves, noise_sigma=noise, noise_probability=0.5, symmetries=8 if photo else 1)
    count = len(labels) // 32 * 32  # one batch shape compiles sooner
    rows = np.random.RandomState(0).permutation(len(labels))[:count]
    examples = Examples(images[rows], labels[rows], balanced_weights(labels[rows]))
    epochs, loss = min(epochs, 30_000 // count), partial(cross_entropy, smoothing=0 if plain or noise else 0.1)
    optimizer = partial(build_optimizer, learning_rate=1e-2, schedule="cosine")
    recipe = Recipe(model, augment, epochs, 32, optimizer, l2=1e-4, loss=loss, bn_momentum=0.9)
    trainer = SeedTrainer(recipe, examples, 1)

    def trained(seed: int) -> Embed:
        state = trainer.stack([initial_state(recipe, 100 + seed, examples)])
        for epoch in range(epochs):
            state, _ = trainer.train_epoch(state, epoch)
        variables = trainer.unstack(state)[0].variables
        return lambda inputs: run_batches(model, variables, inputs)[:2]

    return [trained(seed) for seed in range(2)]


def _perceptrons(inputs: np.ndarray, labels: np.ndarray, hidden: tuple[int, ...] = (), l2: float = 1e-4) -> list[Embed]:
    mean = inputs.reshape(len(inputs), -1).mean(0)

    def trained(seed: int) -> Embed:
        with warnings.catch_warnings(action="ignore"):  # that 40 epochs did not converge
            model = MLPClassifier(hidden, alpha=l2, batch_size=64, max_iter=40, random_state=seed)
            model.fit(inputs.reshape(len(inputs), -1) - mean, labels)

        def embed(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            x = rows.reshape(len(rows), -1) - mean
            for weights, bias in zip(model.coefs_[:-1], model.intercepts_, strict=False):
                x = np.maximum(x @ weights + bias, 0)
            logits = x @ model.coefs_[-1] + model.intercepts_[-1]
            return x if hidden else x + mean, logits if logits.shape[1] > 1 else np.hstack([0 * logits, logits])

        return embed

    return [trained(seed) for seed in range(3)]


# By dataset, size and whether ImageNet's ResNet-50 comes first: each classifier's number of classes and its trainer.
CLASSIFIERS = {
    ("digits", 16, False): [
        (10, partial(_perceptrons, hidden=(128, 64))),
        (2, partial(_perceptrons, hidden=(32,))),
        (5, partial(_perceptrons, hidden=(256,), l2=0.1)),
        (10, partial(_resnets, plain=True)),
    ],
    ("mstar", 32, False): [
        (10, partial(_perceptrons, hidden=(128, 64))),
        (10, _resnets),
        (10, partial(_resnets, noise=0.6)),
        (7, partial(_resnets, head="cosine")),
        (3, partial(_resnets, plain=True)),
    ],
    ("ucm", 32, False): [(21, _resnets), (12, partial(_resnets, plain=True)), (7, partial(_resnets, noise=0.2))],
    ("ucm", 64, True): [
        (21, partial(_perceptrons, l2=0.1)),
        (21, partial(_perceptrons, hidden=(128,))),
        (8, _perceptrons),
        (4, partial(_perceptrons, hidden=(64,))),
    ],
    ("mstar", 48, False): [(10, partial(_resnets, plain=True)), (10, partial(_resnets, noise=0.15))],
    ("gaussian", 6, False): [(12, _perceptrons), (5, _perceptrons)],
    ("gaussian", 10, False): [(100, _perceptrons), (20, partial(_perceptrons, hidden=(128,)))],
    ("gaussian", 17, False): [(289, _perceptrons)],
    ("coil", 24, False): [(17, partial(_perceptrons, hidden=(64,))), (17, _resnets)],
    ("synthetic", 24, False): [(60, partial(_perceptrons, hidden=(256, 128))), (30, _resnets)],
}
# A rehearsal's: every reader and trainer once, at one size so that the shifts compile once.
_SMALL_CLASSIFIERS = {
    ("digits", 16, False): [(2, partial(_perceptrons, hidden=(8,)))],
    ("mstar", 16, False): [(3, partial(_resnets, epochs=8, width=4))],
    ("ucm", 16, True): [(8, _perceptrons)],
    ("gaussian", 16, False): [(20, _perceptrons)],
    ("coil", 16, False): [(3, _perceptrons)],
    ("synthetic", 16, False): [(5, _perceptrons)],
}


@lru_cache(1)  # for the classifiers that share them
def _sets(inputs: Inputs, name: str, size: int, pretrained: bool) -> tuple[Arrays, Arrays]:
    """Inputs by set, and the class names of "train", "source" and "target"."""
    parts = stratified_split(_images(inputs.data, name, size), (0.42, 0.2, 0.38), np.random.RandomState(0))
    train, source, target = (part.images for part in parts)
    sets = {"train": train, "source": source, "none_0": target} | {
        f"{kind}_{level}": shifts.changed(shift.change, target, strength)
        for kind, shift in DESIGN_SHIFTS.items()
        for level, strength in enumerate(shift.strengths[: 1 if inputs.small else None], 1)
    }
    if pretrained:
        model = load_model(inputs.resnet50())
        sets = {name: run_batches(model.network, model.variables, x).features for name, x in sets.items()}
    return sets, {name: part.names for name, part in zip(("train", "source", "target"), parts, strict=True)}


def _outputs(sets: Arrays, names: Arrays, number: int, count: int, trainer: Callable[..., list[Embed]]) -> Arrays:
    """Of a classifier of `count` classes: every set's `features` of the first seed, all `logits`, and `labels`."""
    classes, arrays = np.sort(np.random.RandomState(number).permutation(np.unique(names["train"]))[:count]), {}
    for part, inputs in sets.items():
        rows = np.isin(own := names.get(part, names["target"]), classes)
        labels = np.searchsorted(classes, own[rows]).astype(np.int32)
        if part == "train":
            seeds = trainer(inputs[rows], labels)
            continue
        features, logits = zip(*(embed(inputs[rows]) for embed in seeds), strict=True)
        arrays |= {f"{part}/features": features[0], f"{part}/logits": np.stack(logits), f"{part}/labels": labels}
    return arrays


def build(inputs: Inputs) -> Iterator[Path]:
    """A file for each classifier."""
    for (name, size, pretrained), classifiers in (_SMALL_CLASSIFIERS if inputs.small else CLASSIFIERS).items():
        for number, classifier in enumerate(classifiers):
            if not (file := inputs.cache / f"{name}{size}_{number}.npz").exists():
                write_arrays(file, _outputs(*_sets(inputs, name, size, pretrained), number, *classifier))
            yield file
