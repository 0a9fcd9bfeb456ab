"""The points that the benchmarks search: real latents, made once from the datasets, or synthetic stand-ins."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np

from latent_ood.files import write_arrays
from latent_ood.kernels.rows import unit_rows

Arrays = dict[str, np.ndarray]  # reference, queries, labels (of the reference), and the last layer's weights and bias

QUERIES = 10_000
REFERENCES = {256: 10_000, 512: 200_000, 2048: 10_000}  # by width


def load(width: int, data: Path | None, cache: Path) -> Arrays:
    if data is None:
        return synthetic(REFERENCES[width], QUERIES, width)
    file = cache / f"latents_{width}.npz"
    if not file.exists():
        print(f"making {file}, once", file=sys.stderr)
        write_arrays(file, _aerial(data / "ucmerced") if width == 2048 else _radar(data / "mstar10", cache, width))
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


def _radar(root: Path, cache: Path, width: int) -> Arrays:
    """Noisy copies of MSTAR's training chips, and of its 15° chips as queries, in a network trained on the former."""
    from latent_ood import load_model
    from latent_ood.studies.shift.radar import add_noise
    from latent_ood.studies.shift.study import load_data
    from latent_ood.workdir import Workdir

    # The paper's network is 256 wide. The 512-wide one is shallower, so that 200,000 chips take minutes.
    wider = {"model.width": 32, "model.blocks": 1, "data.size": 32, "analysis.copies_per_class": 200}
    keys = {"data.root": root, "num_seeds": 1} | (wider if width == 512 else {})
    workdir = Workdir(cache / f"mstar_{width}")
    if not (workdir.path / "report.html").exists():
        train = [sys.executable, "-m", "latent_ood.train", "--config=mstar", f"--workdir={workdir.path}"]
        subprocess.run([*train, *(f"--config.{key}={value}" for key, value in keys.items())], check=True)
    config, model = workdir.read()[0], load_model(workdir.path)
    sets = load_data(config)
    [test] = (each.images for each in sets.tests if each.name == "test_clean")

    def copies(images: np.ndarray, count: int) -> np.ndarray:
        parts = np.split(np.arange(count) % len(images), count // 10_000)
        noisy = (add_noise(images[rows], config.train.noise_sigma, seed) for seed, rows in enumerate(parts))
        return np.concatenate([model.embed(part).features for part in noisy])

    head = model.variables["params"]["head"]
    return {
        "reference": copies(sets.train.images, REFERENCES[width]),
        "queries": copies(test, QUERIES),
        "labels": np.resize(sets.train.labels, REFERENCES[width]),
        "weights": head["kernel"],
        "bias": head["bias"],
    }


def _aerial(root: Path) -> Arrays:
    """ImageNet's ResNet-50 on random quarters of UC Merced's scenes, at 64 pixels. No scene is on both sides."""
    from latent_ood import load_model
    from latent_ood.data import photos
    from latent_ood.models.inference import run_batches

    files, model, rng = photos.files_by_class(str(root)), load_model("microsoft/resnet-50"), np.random.default_rng(0)
    scenes, embed = photos.load_classes(files, list(files), 128), partial(run_batches, model.network, model.variables)

    def crops(rows: np.ndarray) -> np.ndarray:
        corners = rng.integers(65, size=(len(rows), 2))
        images = [scenes.images[row, y : y + 64, x : x + 64] for row, (y, x) in zip(rows, corners, strict=True)]
        return embed(np.stack(images).astype(np.float32)).features

    first, second = (np.resize(rows, QUERIES) for rows in np.split(rng.permutation(len(scenes)), 2))
    head, labels = model.variables["params"]["head"], np.unique(scenes.names[first], return_inverse=True)[1]
    return {"reference": crops(first), "queries": crops(second), "labels": labels} | {
        "weights": head["kernel"],
        "bias": head["bias"],
    }
