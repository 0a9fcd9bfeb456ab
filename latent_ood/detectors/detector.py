"""A method, fitted and calibrated: scores, p-values and decisions."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from latent_ood.detectors import METHODS
from latent_ood.detectors.thresholds import calibration_size, conformal_p_values, conformal_threshold
from latent_ood.embedding import Embedding
from latent_ood.errors import InputError
from latent_ood.kernels.rows import as_rows

_HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class Detector:
    method: str
    alpha: float
    threshold: float
    state: dict[str, np.ndarray] = field(repr=False)
    widths: dict[str, int] = field(repr=False)  # of the arrays that it was fitted on
    calibration_scores: np.ndarray = field(repr=False)
    calibration_groups: np.ndarray = field(repr=False)

    def score(self, features: Any, *, logits: Any = None) -> np.ndarray:
        """One score a row; larger is more outlying."""
        return _score(self.method, self.state, self.widths, _checked(features, logits=logits))

    def p_value(self, features: Any, *, logits: Any = None) -> np.ndarray:
        """The conformal p-value: for data like the calibration's, at most p with probability at most p."""
        return conformal_p_values(self.score(features, logits=logits), self.calibration_scores, self.calibration_groups)

    def is_outlier(self, features: Any, *, logits: Any = None) -> np.ndarray:
        return self.score(features, logits=logits) > self.threshold


def fit_detector(
    method: str,
    features: Any,
    *,
    labels: Any = None,
    logits: Any = None,
    groups: Any = None,
    calibration: Any = None,
    alpha: float = 0.01,
    seed: int = 0,
    **options: Any,
) -> Detector:
    """Fits a detector that flags at most `alpha` of new in-distribution data, in expectation.

    Args:
        features: [n, width], or the record that `embed` returns.
        groups: a name for each row. Rows of one group are held out together, and count as one.
        calibration: features of images that neither the network nor `features` includes. Without it, a fifth of the
            groups, or as many as `alpha` needs, is left out of the fit and used instead.
        options: the method's own, such as `k`.
    """
    if method not in METHODS:
        raise InputError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
    _require_known_options(method, METHODS[method].fit, options)
    reference = _checked(features, labels=labels, logits=logits, groups=groups)
    if calibration is None:
        left_out = _rows_to_leave_out(_group_numbers(reference), alpha, seed)
        reference, held_out = reference[~left_out], reference[left_out]
    else:
        held_out = _checked(calibration)
        _require_unseen(held_out.features, reference.features)
    if not len(reference):
        raise InputError("there are no rows to fit")
    state = METHODS[method].fit(reference, **options)
    widths = {name: array.shape[1] for name, array in reference.matrices().items()}
    scores, numbers = _score(method, state, widths, held_out), _group_numbers(held_out)
    return Detector(method, alpha, conformal_threshold(scores, alpha, numbers), state, widths, scores, numbers)


def _require_unseen(calibration: np.ndarray, reference: np.ndarray) -> None:
    """A few repeats are in the nature of real data. Many mean that the fit is to judge itself."""
    seen = {hash(row.tobytes()) for row in reference.astype(np.float32)}
    repeats = sum(hash(row.tobytes()) in seen for row in calibration.astype(np.float32))
    # Data that is mostly repeats anyway will repeat in the calibration too.
    if repeats > len(calibration) / 2 and len(seen) > len(reference) / 2:
        raise InputError(
            f"{repeats} of {len(calibration)} calibration rows are also in features; they must be held out"
        )


def _require_known_options(method: str, fit: Callable[..., Any], options: dict[str, Any]) -> None:
    known = list(inspect.signature(fit).parameters)[1:]
    if unknown := sorted(options.keys() - known):
        raise InputError(f"{method} has no option {unknown[0]!r}; it takes {', '.join(known) or 'none'}")


def _checked(features: Any, **given: Any) -> Embedding:
    record = features if isinstance(features, Embedding) else Embedding(features)
    record = replace(record, **{name: value for name, value in given.items() if value is not None})
    checked = Embedding(
        as_rows(record.features, "features"),
        None if record.logits is None else as_rows(record.logits, "logits"),
        {name: as_rows(layer, name) for name, layer in record.layers.items()},
        *(None if column is None else np.asarray(column) for column in (record.labels, record.groups)),
    )
    for name, matrix in checked.matrices().items():
        if len(matrix) != len(checked):
            raise InputError(f"{name} has {len(matrix)} rows, and features {len(checked)}")
    for name, column in (("labels", checked.labels), ("groups", checked.groups)):
        if column is not None and column.shape != (len(checked),):
            raise InputError(f"{name} must have one value for each of {len(checked)} rows, not {list(column.shape)}")
        if column is not None and (missing := [i for i, x in enumerate(column.tolist()) if x is None or x != x]):
            raise InputError(f"{name} has no value in row {missing[0]}")
    return checked


def _score(method: str, state: dict[str, np.ndarray], widths: dict[str, int], inputs: Embedding) -> np.ndarray:
    for name, matrix in inputs.matrices().items():
        if matrix.shape[1] != widths.get(name, matrix.shape[1]):
            raise InputError(f"{name} is {matrix.shape[1]} wide, but the detector was fitted on {widths[name]}")
    return np.asarray(METHODS[method].score(state, inputs), np.float64)


def _group_numbers(record: Embedding) -> np.ndarray:
    return np.arange(len(record)) if record.groups is None else np.unique(record.groups, return_inverse=True)[1]


def _rows_to_leave_out(groups: np.ndarray, alpha: float, seed: int) -> np.ndarray:
    count, needed = len(np.unique(groups)), calibration_size(alpha)
    if count <= needed:
        raise InputError(f"alpha={alpha} needs {needed} independent rows to calibrate on and more to fit, not {count}")
    chosen = np.random.RandomState(seed).permutation(count)[: max(needed, math.floor(_HELD_OUT_SHARE * count))]
    return np.isin(groups, chosen)
