"""Calibration scores as a few arrays that turn new scores into p-values and flags, on the host or inside `jit`."""

from typing import NamedTuple

import numpy as np

from latent_ood.calibration.thresholds import ConformalScale, algorithm1_threshold
from latent_ood.detectors.parts import Settings
from latent_ood.kernels.arrays import Array, namespace


class Scales(NamedTuple):
    """One conformal scale a stratum, end to end. Their shapes depend only on the numbers of rows and of strata."""

    bounds: Array  # each stratum's ascending scores, and then infinity
    levels: Array  # the p-value of a score just at or below each
    starts: Array  # [strata + 1]
    limits: Array  # [strata]: a score above its stratum's is an outlier

    @classmethod
    def of(
        cls,
        settings: Settings,
        scores: np.ndarray,
        groups: np.ndarray,
        strata: np.ndarray,
        row_scores: np.ndarray | None = None,
        row_strata: np.ndarray | None = None,
    ) -> "Scales":
        """It raises if a stratum has too few items. `row_scores` are a second calibration, by rows."""
        whose = [f" of class {name}" for name in settings.threshold_classes or ()] or [""]
        scales = [ConformalScale.of(scores[strata == index], groups[strata == index]) for index in range(len(whose))]
        if row_scores is not None and row_strata is not None:
            for index in np.unique(row_strata):
                scales[index] = scales[index].stricter_of(ConformalScale.of(row_scores[row_strata == index]))
        if settings.threshold_rule == "algorithm1":
            limits = [algorithm1_threshold(scores, settings.alpha)]
        else:
            limits = [scale.threshold(settings.alpha, which) for scale, which in zip(scales, whose, strict=True)]
        return cls(
            np.concatenate([np.append(scale.scores, np.float64(np.inf)) for scale in scales]),
            np.concatenate([scale.levels for scale in scales]),
            np.cumsum([0, *(len(scale.levels) for scale in scales)]),
            np.array(limits),
        )

    def p_values(self, scores: Array, strata: Array) -> Array:
        """By bisection within each score's own stratum."""
        xp, low, high = namespace(scores), self.starts[strata], self.starts[strata + 1] - 1
        for _ in range((len(self.bounds) - 1).bit_length()):
            middle = (low + high) >> 1
            is_above = scores > self.bounds[middle]
            low, high = xp.where(is_above, middle + 1, low), xp.where(is_above, high, middle)
        return self.levels[low]

    @property
    def most_items(self) -> int:
        """In one stratum."""
        return round(1 / float(self.levels.min())) - 1
