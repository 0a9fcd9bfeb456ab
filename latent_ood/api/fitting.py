"""From features to a calibrated `Detector`."""

import warnings
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from latent_ood.api.detector import Detector
from latent_ood.calibration import held_out as held_out_rows
from latent_ood.calibration.scales import Scales
from latent_ood.detectors import find_method
from latent_ood.detectors.common import option
from latent_ood.detectors.parts import Attachments, Fitted, Settings, as_tuple
from latent_ood.detectors.scoring import fit_state, strata_of
from latent_ood.devices import is_traced
from latent_ood.embedding import Embedding
from latent_ood.errors import InputError
from latent_ood.io.records import as_head, as_names, as_record, class_numbers
from latent_ood.kernels.knn import Index
from latent_ood.kernels.moments import class_means
from latent_ood.kernels.rows import sampled_rows, unit_rows
from latent_ood.parallel import plain_blas

_MOST_SOURCE_ROWS = 10_000


def fit_detector(
    method: str,
    features: Any = None,
    *,
    labels: Any = None,
    logits: Any = None,
    groups: Any = None,
    head: Any = None,
    calibration: Any = None,
    alpha: float = 0.01,
    seed: int = 0,
    classes: Any = None,
    per_class: bool = False,
    threshold_rule: str = "conformal",
    **options: Any,
) -> Detector:
    """Fits a detector that flags at most `alpha` of new in-distribution data, in expectation.

    Args:
        features: [n, width], a DataFrame, a dict of these arguments, or the record that `embed` returns. JAX arrays on
            an accelerator are fitted there, in float32.
        groups: a name for each row. Rows of one group are held out together, and count as one.
        head: the last layer's (weights, bias), in Flax's layout or PyTorch's.
        calibration: like `features`, but of images that neither the network nor `features` includes. Without it, a
            fifth of the groups, or as many as `alpha` needs, is left out of the fit and used instead.
        classes: the logits' names, if they are not the labels in sorted order.
        per_class: keeps `alpha` among the rows assigned to each class, and needs as many calibration rows in each.
        threshold_rule: "algorithm1" takes the shift paper's threshold for `knn`, which promises no rate.
        options: the method's own, such as `k`.
    """
    module, _ = find_method(method, options), option("alpha", alpha, 0, 1)
    alpha = float(str(alpha) if isinstance(alpha, np.floating) else alpha)  # as a float32, 0.01 is a little less
    seed = int(option("seed", seed, -1, 2**32, whole=True))
    if threshold_rule not in ("conformal", "algorithm1"):
        raise InputError(f"threshold_rule must be conformal or algorithm1, not {threshold_rule!r}")
    if threshold_rule == "algorithm1" and (method != "knn" or calibration is not None or per_class):
        raise InputError("Algorithm 1 is one threshold for knn, from the reference itself and no calibration")
    reference = whole = as_record(features, labels=labels, logits=logits, groups=groups, head=head, classes=classes)
    if not len(reference) or not reference.matrices():
        raise InputError("there are no rows to fit")
    if any(map(is_traced, reference.matrices().values())):
        raise InputError("fit_detector chooses rows by their values, so it must be called outside jit, vmap and grad")
    reference.head = None if reference.head is None else as_head(reference.head, reference)
    reference.ids = np.arange(len(reference)) if reference.ids is None else reference.ids

    if calibration is None and threshold_rule == "conformal":
        reference.groups = held_out_rows.groups_of_copies(whole) if whole.groups is None else whole.groups
        strata = None if not per_class else whole.labels if whole.labels is not None else _predicted(whole)
        left_out = held_out_rows.rows_to_leave_out(whole, alpha, seed, strata)
        reference, held_out = whole[~left_out], whole[left_out]
    with plain_blas() if reference.features.shape[1] < 1024 else nullcontext():  # small factorizations gain nothing
        state = fit_state(method, reference, **options)
    classes = _class_names(whole)
    threshold_classes, means = _classes_to_calibrate(reference) if per_class else (None, None)
    settings = Settings(
        method,
        alpha,
        threshold_rule,
        tuple((name, matrix.shape[1]) for name, matrix in reference.matrices().items()),
        classes=as_tuple(classes),
        threshold_classes=as_tuple(threshold_classes),
        columns=as_tuple(reference.columns),
        logit_columns=as_tuple(reference.logit_columns if logits is None else None),
        has_model=reference.model is not None,
    )
    fitted = Fitted(state, reference.head, means)
    uncalibrated = Detector(settings, fitted, {})
    if threshold_rule == "algorithm1":
        held_out, scores = replace(reference, groups=None, labels=None), module.leave_one_out(state)
    elif calibration is None:
        scores = uncalibrated.decisions_of(held_out, ("score",)).score
    else:
        try:
            held_out = held_out_rows.unseen_part(uncalibrated.checked(calibration, labelled=True), reference, alpha)
            scores = uncalibrated.decisions_of(held_out, ("score",)).score
        except InputError as error:
            raise InputError(f"calibration: {error}") from error
    calibrated = {
        "scores": np.asarray(scores, float),
        "groups": held_out_rows.group_numbers(held_out),
        "strata": np.asarray(strata_of(fitted, held_out, len(settings.threshold_classes or [None])), int),
    }
    ids = reference.ids if hasattr(module, "search") else None
    detector = Detector(
        settings,
        fitted._replace(scales=Scales.of(settings, **calibrated)),
        calibrated,
        Attachments(options, ids, reference.model, _labelled_source(held_out, classes)),
    )
    if method == "knn" and scores.max() < 1e-3:
        warnings.warn(
            "the calibration rows are all but copies of reference rows, so most new data may be flagged", stacklevel=2
        )
    return detector


def _predicted(record: Embedding) -> np.ndarray:
    if not record.has_logits:
        raise InputError("thresholds per class need labels, logits or head")
    return np.asarray(record.need("logits").argmax(1))


def _classes_to_calibrate(reference: Embedding) -> tuple[np.ndarray, Index | None]:
    """Their names, and their means if there are labels."""
    if reference.labels is not None and "features" in reference.matrices():
        names, _, means = class_means(unit_rows(reference.features), reference.labels)
        return names, Index(means.astype(np.float32))
    _predicted(reference[:0])
    classes = _class_names(reference)
    return np.arange(reference[:0].need("logits").shape[1]) if classes is None else classes, None


def _class_names(record: Embedding) -> np.ndarray | None:
    if not record.has_logits:
        return None
    if record.classes is not None:
        return as_names(record.classes, record[:0].need("logits").shape[1])
    if record.labels is not None:
        with suppress(InputError):  # the labels need not be the classifier's classes
            sample = record[np.r_[: len(record) : 1 + len(record) // 2000, np.unique(record.labels, True)[1]]]
            return class_numbers(sample.labels, np.asarray(sample.need("logits")))[1]
    return None


def _labelled_source(held_out: Embedding, classes: np.ndarray | None) -> dict[str, np.ndarray]:
    """Empty unless the held-out rows are labelled with the classifier's own classes."""
    if classes is None or held_out.labels is None or not held_out.has_logits:
        return {}
    sample = held_out[sampled_rows(len(held_out), _MOST_SOURCE_ROWS)]
    logits = np.asarray(sample.need("logits"))
    try:
        return {
            "features": np.asarray(sample.features),
            "logits": logits,
            "labels": class_numbers(sample.labels, logits, classes)[0],
        }
    except InputError:
        return {}
