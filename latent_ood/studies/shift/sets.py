"""The image sets that a shift study adds to those of any study."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latent_ood.experiment.study import ImageSet, StudyData


@dataclass(frozen=True, kw_only=True)
class ShiftData(StudyData):
    """Its `source` is clean, and is also the in-distribution side of the AUROCs."""

    validation: ImageSet
    clean_calibration: ImageSet | None = None  # the calibration chips without their noise
    twins: np.ndarray | None = None  # each training chip as the other domain shows it

    @property
    def calibrations(self) -> dict[str, ImageSet]:
        """By threshold rule."""
        clean = {} if self.clean_calibration is None else {"conformal_clean": self.clean_calibration}
        return {"conformal": self.calibration, **clean}

    @property
    def sets(self) -> dict[str, ImageSet]:
        return super().sets | {each.name: each for each in (self.validation, *self.calibrations.values())}

    @property
    def estimated(self) -> Sequence[ImageSet]:
        return self.tests

    @cached_property
    def chip_numbers(self) -> dict[str, np.ndarray]:
        """Each set's ids as numbers in the same order, which are far quicker to compare than text."""
        names = np.unique(np.concatenate([each.ids for each in self.sets.values()]))
        return {name: np.searchsorted(names, each.ids) for name, each in self.sets.items()}
