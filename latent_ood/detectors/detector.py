"""A method, fitted and calibrated: scores, p-values and decisions."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from latent_ood.data.records import as_record, in_order, permuted
from latent_ood.detectors import find_method, storage
from latent_ood.detectors.common import State
from latent_ood.detectors.thresholds import ConformalScale, algorithm1_threshold, discoveries
from latent_ood.embedding import Embedding, Head, PackedModel
from latent_ood.errors import InputError
from latent_ood.kernels.rows import unit_rows


class Decisions(NamedTuple):
    """One value an input."""

    score: np.ndarray
    p_value: np.ndarray
    is_outlier: np.ndarray
    predicted_class: np.ndarray | None  # if there are logits
    nearest_reference: np.ndarray | None  # its id or row number, from methods that find neighbours


@dataclass(frozen=True, eq=False, repr=False)
class Detector:
    """Made by `fit_detector` or `load_detector`. Its methods take features or a record, and `logits=` if needed."""

    method: str
    alpha: float
    threshold_rule: str
    options: dict[str, Any]
    widths: dict[str, int]  # of the arrays that it was fitted on
    state: State
    calibration: State  # scores and groups; for thresholds per class, the rows' classes, their names and means
    reference_ids: np.ndarray | None = None
    columns: Any = None  # the features' names
    classes: np.ndarray | None = None  # the logits' names
    head: Head | None = None
    model: PackedModel | None = None
    source: State = field(default_factory=dict)  # labelled held-out rows, to estimate accuracy from
    notes: dict[str, Any] = field(default_factory=dict)  # the command line's, on how it read the reference
    gallery: State = field(default_factory=dict)  # the command line's: neighbours for a method that finds none
    logit_columns: Any = None  # their names in a table

    def __repr__(self) -> str:
        return f"Detector({self.method!r}, alpha={self.alpha}, threshold={self.threshold}, options={self.options})"

    @cached_property
    def threshold(self) -> Any:
        """A score above it is an outlier. With thresholds per class, a dict by class."""
        names = self.calibration.get("names")
        return (
            float(self._limits[0]) if names is None else dict(zip(names.tolist(), self._limits.tolist(), strict=True))
        )

    def score(self, features: Any = None, *, logits: Any = None) -> np.ndarray:
        """One score a row; larger is more outlying."""
        return self.scores_of(self.checked(features, logits))

    def p_value(self, features: Any = None, *, logits: Any = None) -> np.ndarray:
        """The conformal p-value: for data like the calibration's, at most p with probability at most p."""
        inputs = self.checked(features, logits)
        return self._p_values(self.scores_of(inputs), self.strata(inputs))

    def is_outlier(self, features: Any = None, *, logits: Any = None) -> np.ndarray:
        inputs = self.checked(features, logits)
        return self.scores_of(inputs) > self._limits[self.strata(inputs)]

    def decide(self, features: Any = None, *, logits: Any = None) -> Decisions:
        """All that the detector can say of each row, from one pass."""
        return self.decisions_of(self.checked(features, logits))

    def decisions_of(self, inputs: Embedding) -> Decisions:
        nearest = None
        if self.reference_ids is not None:  # kept only for a method that can `search`
            scores, rows = find_method(self.method).search(self.state, inputs)
            scores, nearest = scores.astype(np.float64), self.reference_ids[rows]
        else:
            scores = self.scores_of(inputs)
        predicted = inputs.need("logits").argmax(1) if inputs.has_logits else None
        predicted = predicted if predicted is None or self.classes is None else self.classes[predicted]
        strata = self.strata(inputs)
        return Decisions(scores, self._p_values(scores, strata), scores > self._limits[strata], predicted, nearest)

    def discoveries(self, features: Any = None, *, logits: Any = None, fdr: float = 0.1) -> np.ndarray:
        """Flags rows of a batch so that, in expectation, at most the share `fdr` of the flags are false alarms."""
        return self.discoveries_among(self.p_value(features, logits=logits), fdr)

    def discoveries_among(self, p_values: np.ndarray, fdr: float) -> np.ndarray:
        if self.threshold_rule != "conformal":
            raise InputError("false-discovery control needs conformal p-values, and Algorithm 1 gives none")
        return discoveries(p_values, fdr, max(scale.groups for scale in self._scales))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder that appears, or replaces an earlier detector, only once it is whole."""
        storage.write(Path(path), {name: getattr(self, name) for name in self.__dataclass_fields__})

    def checked(self, features: Any, logits: Any = None, labelled: bool = False) -> Embedding:
        """The inputs as the method takes them."""
        inputs = as_record(features, labelled, logits=logits)
        if "features" in inputs.matrices():
            inputs.features = in_order(inputs.features, inputs.columns, self.columns)
        if inputs.logits is not None and logits is None:
            inputs.logits = permuted(inputs.logits, inputs.logit_columns, self.logit_columns)
        inputs.columns = inputs.logit_columns = None
        if not len(inputs):
            empty = {name: np.empty((0, width), np.float32) for name, width in self.widths.items()}
            inputs = Embedding(empty.pop("features", inputs.features), empty.pop("logits", None), empty)
        for name, matrix in inputs.matrices().items():
            if matrix.shape[1] != (width := self.widths.get(name, matrix.shape[1])):
                raise InputError(f"{name} is {matrix.shape[1]} wide, but the detector was fitted on {width}")
        return replace(inputs, head=self.head)

    def scores_of(self, inputs: Embedding) -> np.ndarray:
        scores = np.asarray(find_method(self.method).score(self.state, inputs), np.float64)
        if not (finite := np.isfinite(scores)).all():
            raise InputError(f"row {finite.argmin()} is too large for {self.method} to score")
        return scores

    def strata(self, inputs: Embedding) -> np.ndarray:
        """Which threshold each row meets: that of its nearest class mean, or else of its largest logit."""
        if "means" in self.calibration:
            return self.calibration["means"].search(unit_rows(inputs.need("features")), [1])[1][:, 0]
        return inputs.need("logits").argmax(1) if "names" in self.calibration else np.zeros(len(inputs), int)

    @cached_property
    def _scales(self) -> list[ConformalScale]:
        scores, groups, strata = (self.calibration[name] for name in ("scores", "groups", "strata"))
        count = len(self.calibration.get("names", [0]))
        return [ConformalScale.of(scores[strata == index], groups[strata == index]) for index in range(count)]

    @cached_property
    def _limits(self) -> np.ndarray:
        if self.threshold_rule == "algorithm1":
            return np.array([algorithm1_threshold(self.calibration["scores"], self.alpha)])
        names = [f" of class {name}" for name in self.calibration.get("names", [])] or [""]
        return np.array([scale.threshold(self.alpha, name) for scale, name in zip(self._scales, names, strict=True)])

    def _p_values(self, scores: np.ndarray, strata: np.ndarray) -> np.ndarray:
        p_values = np.empty(len(scores))
        for index in np.unique(strata):
            p_values[strata == index] = self._scales[index].p_values(scores[strata == index])
        return p_values


def load_detector(path: str | os.PathLike[str]) -> Detector:
    """Opens what `Detector.save` or `detect fit` wrote. It runs no code from the folder."""
    fields = storage.read(Path(path))
    try:
        detector = Detector(**fields)
        find_method(detector.method), detector.threshold
    except (TypeError, KeyError) as error:
        raise InputError(f"the detector {path} is damaged: {error!r}") from error
    return detector
