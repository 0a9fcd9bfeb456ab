"""From a reference on disk to a detector."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from latent_ood.api.detector import Detector
from latent_ood.api.fitting import fit_detector
from latent_ood.detectors import find_method, knn
from latent_ood.embedding import Embedding, combine
from latent_ood.errors import InputError
from latent_ood.io.images import PhotoPreprocessing, find_levels
from latent_ood.io.listing import Listing
from latent_ood.screening.images import embedded
from latent_ood.screening.inputs import TableOptions, holds_features, listed

if TYPE_CHECKING:
    from latent_ood.trained.model import TrainedModel


class ModelOptions(NamedTuple):
    source: str | None
    seed: int = 0
    network: str | None = None
    views: int | None = None
    levels: Sequence[float] | None = None

    def load(self, reference: Listing | None) -> "TrainedModel":
        from latent_ood.trained.loading import load_model

        if self.source is None:
            raise InputError("images need --model: a workdir, or a hub name such as microsoft/resnet-50")
        model = load_model(self.source, self.seed, self.network, self.levels)
        prepare = model.preprocessing
        if reference is not None and isinstance(prepare, PhotoPreprocessing) and prepare.levels is None:
            prepare = prepare._replace(levels=find_levels(reference.files))
        return replace(model.with_views(self.views), preprocessing=prepare, legacy_reading=False)


def fit(
    method: str, reference: str, calibration: str | None, table: TableOptions, choice: ModelOptions, **arguments: Any
) -> Detector:
    """`arguments` are `fit_detector`'s."""
    sources = [reference] if calibration is None else [reference, calibration]
    listings = [None if holds_features(source) else listed(source) for source in sources]
    model = choice.load(listings[0]) if choice.source or any(listings) else None
    if model and not model.published and model.trained_on is None and calibration is None:
        raise InputError(
            f"{choice.source} does not list its training images; run `evaluate` on it, or give --calibration"
        )
    if model and not model.published and not listings[0] and calibration is None:
        raise InputError("features do not show which images the network trained on; give --calibration")

    def read(source: str, listing: Listing | None, first: Embedding | None = None) -> Embedding:
        if model and listing:
            return combine([part for part, _ in embedded(model, listing, source)], np.concatenate)
        if first is None:
            record = table.read(source)
        else:
            record = replace(table, names={}, header=None).read(source, table, known_features=first.columns or ())
        if model and record.features.shape[1] != (width := model.embed([]).features.shape[1]):
            raise InputError(f"{source} is {record.features.shape[1]} wide, and the model's features {width}")
        return replace(record, head=model.head, classes=model.classes, model=model.packed) if model else record

    record = read(reference, listings[0])
    held_out = None if calibration is None else read(calibration, listings[1], record)
    detector = fit_detector(method, record, calibration=held_out, **arguments)
    notes: dict[str, Any] = {"table": asdict(table), "columns": record.described}
    if not listings[0]:
        return replace(detector, attached=replace(detector.attached, notes=notes))
    gallery = {} if hasattr(find_method(method), "search") else knn.fit(record) | {"ids": record.ids}
    place = reference if reference.startswith("tfds:") else str(Path(reference).resolve())
    return replace(detector, attached=replace(detector.attached, notes=notes | {"images": place}, gallery=gallery))
