"""The points that the benchmarks search: real latents, made once from the datasets, or synthetic stand-ins."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from support.inputs import Arrays, Inputs

import latent_ood as lo
from latent_ood.kernels.rows import unit_rows

_REFERENCES = {256: 10_000, 512: 200_000, 2048: 10_000}  # by width


def _sizes(width: int, small: bool) -> tuple[int, int]:
    """Of the reference and the queries."""
    return (1200, 400) if small else (_REFERENCES[width], 10_000)


def load(width: int, inputs: Inputs, stand_in: Callable[[int, int, int], Arrays]) -> Arrays:
    """The reference, its labels, queries, and the last layer's weights and bias.

    `stand_in` draws them if there is no data. A rehearsal's are narrower than `width`.
    """
    if inputs.data is None:
        return stand_in(*_sizes(width, inputs.small), 32 + width // 128 if inputs.small else width)
    return inputs.once(f"latents_{width}", _aerial if width == 2048 else _radar, inputs, width)


def synthetic(references: int, queries: int, width: int, spread: float = 0.3) -> Arrays:
    """Unit rows in ten clusters of radius about `spread`, with a falling spectrum as in trained latents."""
    rng, count = np.random.default_rng(0), references + queries
    centers, labels = unit_rows(np.abs(rng.normal(size=(10, width))).astype(np.float32)), rng.integers(10, size=count)
    mixing = (rng.normal(size=(width, width)) / np.arange(1, width + 1)[:, None]).astype(np.float32)
    noise = rng.standard_normal((count, width), np.float32) @ (spread * mixing / np.linalg.norm(mixing))
    rows = unit_rows(centers[labels] + noise)
    head = {"weights": 10 * centers.T, "bias": np.zeros(10, np.float32)}
    return {"reference": rows[queries:], "queries": rows[:queries], "labels": labels[queries:], **head}


def rectified(references: int, queries: int, width: int, noise: float = 0.5, rank: int = 16) -> Arrays:
    """Ten classes in a subspace, with noise in every direction, after a ReLU with one dead unit.

    Their covariance can be inverted in float32, as pytorch-ood does. That of `synthetic` cannot when it is wide.
    """
    rng, count = np.random.default_rng(0), references + queries
    draw = partial(rng.standard_normal, dtype=np.float32)
    labels, mixing, codes = np.arange(count) % 10, draw((rank, width)) / (2 * rank) ** 0.5, draw((10, rank))
    rows = np.maximum(2.5 + (codes[labels] + draw((count, rank))) @ mixing + noise * draw((count, width)), 0)
    rows[:, 0] = 0
    head = {"weights": 5 / width * (codes @ mixing).T, "bias": 0.1 * draw(10)}
    return {"reference": rows[queries:], "queries": rows[:queries], "labels": labels[queries:], **head}


def radar_study(inputs: Inputs, width: int) -> tuple[Any, float, Any, Any]:
    """A model of MSTAR, the noise and the chips that it was trained on, and the chips at 15°, which it never saw."""
    from latent_ood.studies.shift.study import load_data
    from latent_ood.workdir import Workdir

    # The paper's network is 256 wide. The 512-wide one is shallower, so that 200,000 chips take minutes.
    wider = {"model.width": 32, "model.blocks": 1, "data.size": 32, "analysis.copies_per_class": 200}
    keys = {"data.root": inputs.data / "mstar10", "num_seeds": 1} | (wider if width == 512 else {})
    workdir = inputs.trained("mstar", "mstar" if inputs.small else f"mstar_{width}", keys)  # a rehearsal has one
    sets = load_data(config := Workdir(workdir).read()[0])
    [test] = (each for each in sets.tests if each.name == "test_clean")
    return lo.load_model(workdir), config.train.noise_sigma, sets.train, test


def _radar(inputs: Inputs, width: int) -> Arrays:
    """Noisy copies of MSTAR's training chips, and of its 15° chips as queries."""
    from latent_ood.studies.shift.radar import add_noise

    model, sigma, train, test = radar_study(inputs, width)

    def copies(images: np.ndarray, count: int) -> np.ndarray:
        parts = np.split(np.arange(count) % len(images), max(1, count // 10_000))
        noisy = (add_noise(images[rows], sigma, seed) for seed, rows in enumerate(parts))
        return np.concatenate([model.embed(part, value_range=(-1, 1)).features for part in noisy])

    reference, queries = map(copies, (train.images, test.images), _sizes(width, inputs.small))
    labels = np.resize(train.labels, len(reference))
    return {"reference": reference, "queries": queries, "labels": labels, **model.head._asdict()}


def _aerial(inputs: Inputs, width: int) -> Arrays:
    """ImageNet's ResNet-50 on random quarters of UC Merced's scenes, at 64 pixels. No scene is on both sides."""
    from latent_ood.data import photos

    files, rng = photos.files_by_class(str(inputs.data / "ucmerced")), np.random.default_rng(0)
    model, scenes = lo.load_model(inputs.resnet50()), photos.load_classes(files, list(files), 128)

    def crops(rows: np.ndarray) -> np.ndarray:
        corners = rng.integers(65, size=(len(rows), 2))
        images = [scenes.images[row, y : y + 64, x : x + 64] for row, (y, x) in zip(rows, corners, strict=True)]
        return model.run(np.stack(images).astype(np.float32)).features

    first, second = map(np.resize, np.array_split(rng.permutation(len(scenes)), 2), _sizes(width, inputs.small))
    labels = np.unique(scenes.names[first], return_inverse=True)[1]
    return {"reference": crops(first), "queries": crops(second), "labels": labels, **model.head._asdict()}
