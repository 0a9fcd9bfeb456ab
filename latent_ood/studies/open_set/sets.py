"""The images of an open-set study, and what the frozen stages make of them."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from latent_ood.data import photos
from latent_ood.data.downloads import download_command
from latent_ood.data.labelled import LabelledImages
from latent_ood.errors import InputError
from latent_ood.io.images import PhotoPreprocessing, turned
from latent_ood.models.pretrained import Pretrained
from latent_ood.studies.cache import cached, digest
from latent_ood.studies.results import training_record
from latent_ood.trained.model import View, frozen_view


@dataclass(frozen=True)
class OpenSetData:
    classes: tuple[str, ...]
    images: LabelledImages  # every image of the setting's classes
    rows: dict[str, np.ndarray]  # of `images`, for the parts "train", "test", "unknown" and "outliers"
    lossy: bool  # whether any file is a JPEG
    pretrained: Pretrained | None = None

    def labels(self, part: str) -> np.ndarray:
        return np.array([self.classes.index(name) for name in self.images.names[self.rows[part]]], np.int32)

    def pixels(self, part: str) -> np.ndarray:
        return self.images.images[self.rows[part]]

    def record(self) -> dict[str, Any]:
        trained_on = self.pixels("train"), self.labels("train"), self.pixels("outliers")
        weights = [] if self.pretrained is None else jax.tree.leaves(self.pretrained.variables)
        return training_record(self.classes, PhotoPreprocessing(self.images.images.shape[1]), *trained_on, *weights)


def load_data(config: ConfigDict, by_parent: bool = False) -> OpenSetData:
    data = config.data
    if not data.root.startswith("tfds:") and not (data.root and os.path.lexists(data.root)):
        lack = f"{data.root} does not exist" if data.root else "data.root is not set"
        command = download_command("ucmerced", data.root or "DATA/ucmerced")
        raise InputError(f"{lack}. Get UC Merced with `{command}`, and give that folder as --config.data.root")
    names = (*data.known, *data.unknown, *data.outliers)
    [(name, count)] = Counter(map(photos.class_key, names)).most_common(1)
    if count > 1:
        raise InputError(f"the class {name} is named twice among data.known, data.unknown and data.outliers")
    files = photos.files_by_class(data.root, by_parent)
    if not files.keys() >= (wanted := set(map(photos.class_key, names))):  # they may lie in groups, or beside others
        files = max(files, photos.files_by_class(data.root, by_parent=True), key=lambda each: len(wanted & each.keys()))
    for key in ("known", "unknown", "outliers"):
        if missing := [name for name in data[key] if photos.class_key(name) not in files]:
            present = ", ".join(sorted(files)) or "no images"
            raise InputError(f"data.{key}: the data has no class {missing[0]!r}; it has {present}")
    images = photos.load_classes(files, names, data.size)

    used = np.ones(len(images), bool)
    test = photos.held_out(images, data.test_share, [data.seed])
    if data.part == "development":  # the same design, within the side of every class that is never a known-class test
        used, test = ~test, np.zeros_like(test)
        test[used] = photos.held_out(images[used], data.test_share, [data.seed, 1])
    known, unknown, outliers = (
        used & np.isin(images.names, part) for part in (data.known, data.unknown, data.outliers)
    )
    for name in data.known:
        if len(set(test[known & (images.names == name)])) < 2:
            raise InputError(f"the class {name} has too few distinct images to both train and test")
    parts = {"train": known & ~test, "test": known & test, "unknown": unknown, "outliers": outliers}
    lossy = any(
        file.name.lower().endswith((".jpg", ".jpeg")) for name in names for _, file in files[photos.class_key(name)]
    )
    return OpenSetData(data.known, images, {name: np.flatnonzero(rows) for name, rows in parts.items()}, lossy)


class FrozenViews:
    """Every view of a part's images, with the frozen stages computed once for all seeds and methods.

    Entries are whole classes, named by their content, so settings that share a cache folder share the work too.
    """

    def __init__(self, config: ConfigDict, data: OpenSetData, folder: Path) -> None:
        self._data, self._cut, self._views = data, config.model.frozen_blocks, config.model.views
        self._folder = Path(config.run.cache or folder)
        self._stored: dict[str, dict[str, np.ndarray]] = {}

    def inputs(self, part: str) -> np.ndarray:
        """What the trainer takes: [n, views, ...] activations at the cut, or the images if nothing is frozen."""
        return self._arrays(part)["inputs"] if self._cut else self._data.pixels(part)

    def views(self, part: str) -> Iterator[View]:
        arrays = self._arrays(part)
        for view in range(self._views):
            layers = {name: array[:, view] for name, array in arrays.items() if name != "inputs"}
            yield View(arrays["inputs"][:, view] if self._cut else turned(self.inputs(part), view), layers)

    def _arrays(self, part: str) -> dict[str, np.ndarray]:
        if self._data.pretrained is None:
            return {}
        if part not in self._stored:
            images, rows = self._data.images, self._data.rows[part]
            weights = digest(*jax.tree.leaves(self._data.pretrained.variables))
            pieces = []
            for name in tqdm(dict.fromkeys(images.names[rows]), f"frozen stages ({part})", unit="class", delay=2):
                members = np.flatnonzero(images.names == name)
                arrays = self._of_class(images.images[members], weights)
                pieces.append({key: array[np.isin(members, rows)] for key, array in arrays.items()})
            self._stored[part] = jax.tree.map(lambda *arrays: np.concatenate(arrays), *pieces)
        return self._stored[part]

    def _of_class(self, images: np.ndarray, weights: str) -> dict[str, np.ndarray]:
        def compute(view: int) -> dict[str, np.ndarray]:
            inputs, layers = frozen_view(self._data.pretrained, self._cut, images, view)
            return layers | ({"inputs": inputs} if self._cut else {})

        key = f"{digest(images)[:24]}-{weights[:24]}-{self._cut}"
        views = [cached(self._folder / f"{key}-{view}.npz", key, partial(compute, view)) for view in range(self._views)]
        return jax.tree.map(lambda *arrays: np.stack(arrays, 1), *views)
