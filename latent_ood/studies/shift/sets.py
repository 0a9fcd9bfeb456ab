"""The image sets of a shift study, and the part that each plays."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from latent_ood.studies.results import training_record
from latent_ood.trained.model import Preprocessing


@dataclass(frozen=True)
class ImageSet:
    name: str  # `dataset` in results.csv
    title: str
    images: np.ndarray
    labels: np.ndarray | None  # None where no class is shared with training
    ids: np.ndarray
    noisy: bool = False


@dataclass(frozen=True)
class ShiftData:
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    train: ImageSet
    reference: ImageSet
    validation: ImageSet
    calibration: dict[str, ImageSet]  # by threshold rule
    tests: list[ImageSet]
    source: ImageSet  # clean, labelled and held out: the in-distribution side of AUROCs and accuracy estimates
    to_shift: ImageSet  # what the suite of shifts is applied to
    twins: np.ndarray | None  # each training chip as the other domain shows it
    notes: list[str]

    @property
    def analysed(self) -> list[ImageSet]:
        everything = [self.reference, *self.tests, self.validation, *self.calibration.values(), self.source]
        return list({each.name: each for each in everything}.values())

    @property
    def training_images(self) -> np.ndarray:
        return self.train.images

    @cached_property
    def record(self) -> dict[str, Any]:
        return training_record(self.classes, self.preprocessing, self.train.images, np.asarray(self.train.labels))
