"""The points that the benchmarks search: real latents, made once from the datasets, or synthetic stand-ins."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from benchmarks.harness import Inputs
from support import rehearsal

from latent_ood.files import write_arrays
from latent_ood.kernels.rows import unit_rows

Arrays = dict[str, np.ndarray]  # reference, queries, labels (of the reference), and the last layer's weights and bias

_REFERENCES = {256: 10_000, 512: 200_000, 2048: 10_000}  # by width


def _sizes(width: int, small: bool) -> tuple[int, int]:
    """Of the reference and the queries."""
    return (1200, 400) if small else (_REFERENCES[width], 10_000)


def load(width: int, inputs: Inputs, stand_in: Callable[[int, int, int], Arrays]) -> Arrays:
    """`stand_in` draws them if there is no data. A rehearsal's are narrower than `width`."""
    if inputs.data is None:
        return stand_in(*_sizes(width, inputs.small), 32 + width // 128 if inputs.small else width)
    file = inputs.cache / f"latents_{width}.npz"
    if not file.exists():
        print(f"making {file}, once", file=sys.stderr)
        write_arrays(file, _aerial(inputs) if width == 2048 else _radar(inputs, width))
    with np.load(file) as stored:
        return dict(stored)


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


def radar_workdir(inputs: Inputs, width: int) -> Path:
    """Trains it, unless that is done."""
    # The paper's network is 256 wide. The 512-wide one is shallower, so that 200,000 chips take minutes.
    wider = {"model.width": 32, "model.blocks": 1, "data.size": 32, "analysis.copies_per_class": 200}
    keys = {"data.root": inputs.data / "mstar10", "num_seeds": 1} | (wider if width == 512 else {})
    workdir = inputs.cache / ("mstar" if inputs.small else f"mstar_{width}")  # a rehearsal has one tiny network
    if not (workdir / "report.html").exists():
        rehearsal.train("mstar", workdir, inputs.small, keys)
    return workdir


def _radar(inputs: Inputs, width: int) -> Arrays:
    """Noisy copies of MSTAR's training chips, and of its 15° chips as queries, in a network trained on the former."""
    from latent_ood import load_model
    from latent_ood.studies.shift.radar import add_noise
    from latent_ood.studies.shift.study import load_data
    from latent_ood.workdir import Workdir

    workdir, (references, queries) = Workdir(radar_workdir(inputs, width)), _sizes(width, inputs.small)
    config, model = workdir.read()[0], load_model(workdir.path)
    sets = load_data(config)
    [test] = (each.images for each in sets.tests if each.name == "test_clean")

    def copies(images: np.ndarray, count: int) -> np.ndarray:
        parts = np.split(np.arange(count) % len(images), max(1, count // 10_000))
        noisy = (add_noise(images[rows], config.train.noise_sigma, seed) for seed, rows in enumerate(parts))
        return np.concatenate([model.embed(part, value_range=(-1, 1)).features for part in noisy])

    head = model.variables["params"]["head"]
    return {
        "reference": copies(sets.train.images, references),
        "queries": copies(test, queries),
        "labels": np.resize(sets.train.labels, references),
        "weights": head["kernel"],
        "bias": head["bias"],
    }


def _aerial(inputs: Inputs) -> Arrays:
    """ImageNet's ResNet-50 on random quarters of UC Merced's scenes, at 64 pixels. No scene is on both sides."""
    from latent_ood import load_model
    from latent_ood.data import photos
    from latent_ood.models.inference import run_batches

    files, rng = photos.files_by_class(str(inputs.data / "ucmerced")), np.random.default_rng(0)
    model = load_model(rehearsal.resnet50("microsoft/resnet-50", inputs.cache, inputs.small))
    scenes, embed = photos.load_classes(files, list(files), 128), partial(run_batches, model.network, model.variables)

    def crops(rows: np.ndarray) -> np.ndarray:
        corners = rng.integers(65, size=(len(rows), 2))
        images = [scenes.images[row, y : y + 64, x : x + 64] for row, (y, x) in zip(rows, corners, strict=True)]
        return embed(np.stack(images).astype(np.float32)).features

    first, second = map(np.resize, np.array_split(rng.permutation(len(scenes)), 2), _sizes(2048, inputs.small))
    head, labels = model.variables["params"]["head"], np.unique(scenes.names[first], return_inverse=True)[1]
    return {"reference": crops(first), "queries": crops(second), "labels": labels} | {
        "weights": head["kernel"],
        "bias": head["bias"],
    }
