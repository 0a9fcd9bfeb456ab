"""From features to a calibrated `Detector`."""

import warnings
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from latent_ood.api.detector import Detector
from latent_ood.api.verdicts import for_verdicts
from latent_ood.calibration.held_out import Split, given_part, group_numbers, held_out_part
from latent_ood.calibration.scales import Scales
from latent_ood.calibration.thresholds import ties_raised
from latent_ood.detectors import OWN, find_method, linear_classifier, own, parse_method
from latent_ood.detectors.common import State, option, switch
from latent_ood.detectors.parts import Attachments, Fitted, Settings, as_tuple
from latent_ood.detectors.scoring import fit_state, strata_of
from latent_ood.embedding import Embedding
from latent_ood.errors import InputError, named_as
from latent_ood.io.detector_input import as_inputs, as_reference, has_own_classes, on_one_device
from latent_ood.io.labels import name_text, unlabelled_rows
from latent_ood.io.logits import LOGITS
from latent_ood.kernels.knn import Index
from latent_ood.kernels.moments import class_means
from latent_ood.kernels.rows import sampled_rows, unit_rows
from latent_ood.parallel import plain_blas
from latent_ood.plugins import name_of

_PROBE_ROWS = 32  # by whose scores a saved detector knows the user's code again


def fit_detector(
    method: Any,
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
    own_classes: bool = True,
    **options: Any,
) -> Detector:
    """Fits a detector that flags at most `alpha` of new in-distribution data, in expectation.

    Args:
        method: a name such as "auto", or a name with options as in "mahalanobis:normalize". Or your own: any object or
            class with `fit(features)` and `score(features)`, or with `fit(reference)` and `score(state, inputs)`.
        features: [n, width], a DataFrame, a dict of these arguments, or the record that `embed` returns. JAX arrays on
            an accelerator are fitted there, in float32.
        labels: [n], a class for each row. -1 or -100 beside other classes means that the row has none.
        logits: [n, classes]. Probabilities or their logarithms serve too, except for methods that need raw logits.
        groups: [n], a name for each row. Rows of one group are held out together, and count as one. Without it, rows
            that are near copies of each other are a group.
        head: the last layer's (weights, bias), with weights as [width, classes] or as [classes, width].
        calibration: like `features`, but of images that neither the network nor `features` includes. Without it, a
            fifth of the groups, or as many as `alpha` needs, is left out of the fit and used instead.
        alpha: the false-alarm rate, between 0 and 1. It needs 1 / alpha - 1 calibration rows.
        seed: chooses the rows that are held out.
        classes: the logits' names, if they are not the labels in sorted order.
        per_class: keeps `alpha` among the rows assigned to each class, and needs as many calibration rows in each.
        threshold_rule: "conformal", or "algorithm1" for the shift paper's threshold for `knn`, which promises no rate.
        own_classes: if the labels are not those of the logits or the head, or there are neither, fits a linear
            classifier to them, which takes their place. It never sees the calibration rows.
        **options: the method's own, such as `k`.

    Returns:
        A `Detector`, which keeps its own copies of what it needs.

    Raises:
        InputError: if the method or an option is unknown, the method lacks an input that it needs, shapes disagree, a
            value is not finite, or there are too few rows for `alpha`.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> train, validation = rng.normal(size=(500, 8)), rng.normal(size=(200, 8))
        >>> detector = lo.fit_detector("auto", train, calibration=validation, alpha=0.05)
        >>> detector.is_outlier(rng.normal(size=(3, 8)) + 10).tolist()
        [True, True, True]
    """
    name, options = checked_method(method, options)
    module, alpha = find_method(name), checked_alpha(alpha)
    seed, remembered = option("seed", seed, -1, 2**32, whole=True), getattr(module, "REMEMBERS", None)
    if threshold_rule not in ("conformal", "algorithm1"):
        raise InputError(f"threshold_rule must be conformal or algorithm1, not {threshold_rule!r}")
    if threshold_rule == "algorithm1" and (name != "knn" or calibration is not None or per_class):
        raise InputError("Algorithm 1 is one threshold for knn, from the reference itself and no calibration")
    given = {"labels": labels, "logits": logits, "groups": groups, "head": head, "classes": classes}
    settings = Settings(name, alpha, threshold_rule)
    whole, settings = as_reference(settings, features, switch("own_classes", own_classes), calibration, **given)
    if per_class and not whole.has_logits and (whole.labels is None or "features" not in whole.matrices()):
        raise InputError("thresholds per class need labels, logits or head")

    if threshold_rule == "algorithm1":
        split = Split(whole, replace(whole, groups=None, labels=None))
    elif calibration is None:
        split = held_out_part(whole, alpha, seed, per_class, remembered)
    else:
        with named_as("calibration"):
            others = on_one_device(as_inputs(settings, whole.head, calibration, None, True))
            split = given_part(whole, others, alpha, seed, remembered)
    with plain_blas() if whole.features.shape[1] < 1024 else nullcontext():  # small factorizations gain nothing
        split, settings, notes = with_classifier(split, settings)
        if module is own:
            rows = own.host_copy(split.items[sampled_rows(len(split.items), _PROBE_ROWS)])
            probe = {"features": rows.features, "logits": rows.logits, "layers": rows.layers}
            state = State(own.fit(split.reference, method, options), probe=probe)
        else:
            state = fit_state(name, split.reference, **options)
    fitted = Fitted(state, split.reference.head)
    if per_class:
        names, means = _classes_to_calibrate(split.reference, settings)
        settings, fitted = settings._replace(threshold_classes=as_tuple(names)), fitted._replace(class_means=means)

    if module is not own and split.items.has_logits:  # the head's, once for scores and verdicts; own code would notice
        split = split._replace(items=replace(split.items, logits=split.items.need("logits")))
    with named_as("calibration") if calibration is not None else nullcontext():
        held_out = _calibration(Detector(settings, fitted, {}), split)
    baseline, source, errors = for_verdicts(settings, split, held_out["scores"], calibration is not None)
    fitted = fitted._replace(scales=Scales.of(settings, **held_out), errors=errors)
    if name == "knn" and held_out["scores"].max() < 1e-3:
        warnings.warn(
            "the calibration rows are all but copies of reference rows, so most new data may be flagged", stacklevel=2
        )
    ids = split.reference.ids if hasattr(module, "search") else None
    attached = Attachments(options, ids, whole.model, source, notes, baseline=baseline)
    return Detector(settings, fitted, held_out, attached)


def checked_alpha(alpha: float) -> float:
    """As it was written: as a float32, 0.01 is a little less."""
    option("alpha", alpha, 0, 1)
    return float(str(alpha) if isinstance(alpha, np.floating) else alpha)


def checked_method(method: Any, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Its name in `Settings`, and the options with any that are written after the name."""
    if not isinstance(method, str):
        own.check(method, options)
        return OWN + name_of(method), options
    name, written = parse_method(method)
    find_method(name, options)
    return name, written | options


def with_classifier(split: Split, settings: Settings) -> tuple[Split, Settings, dict[str, Any]]:
    """If the settings call for one: a head for the reference's labels, and a note of its held-out accuracy."""
    if not has_own_classes(settings):
        return split, settings, {}
    try:
        head, names = linear_classifier.fit(split.reference)
    except InputError as error:  # the method itself may well cope with these rows
        warnings.warn(f"no classifier could be fitted to the labels: {error}", stacklevel=3)
        names = np.empty(0)
    if len(names) < 2:
        return split, settings._replace(logits_form=LOGITS), {}
    rows = split.rows and replace(split.rows, head=head)
    reference, items = (replace(x, head=head, classes=names) for x in split[:2])
    notes = {}
    if items.labels is not None:
        columns = {name_text(name): column for column, name in enumerate(names.tolist())}
        truths = np.array([columns.get(name_text(label), -1) for label in items.labels.tolist()], int)
        is_right = np.asarray(items.need("logits")).argmax(1) == truths
        unlabelled = unlabelled_rows(items.labels, names)
        if (truths >= 0).any():  # or they are another kind of label
            counted = is_right if unlabelled is None else is_right[~unlabelled]
            notes["classifier"] = {"accuracy": float(counted.mean()), "rows": len(counted)}
        items = replace(items, unlabelled=truths < 0)  # a rare class may lie wholly among the held-out rows
    return Split(reference, items, rows), settings._replace(classes=as_tuple(names)), notes


def _calibration(detector: Detector, split: Split) -> dict[str, np.ndarray]:
    def scored(rows: Embedding) -> tuple[np.ndarray, np.ndarray]:
        count = len(detector.settings.threshold_classes or [None])
        strata = np.zeros(len(rows), int) if count == 1 else np.asarray(strata_of(detector.fitted, rows, count), int)
        if detector.settings.threshold_rule == "algorithm1":
            return np.asarray(find_method(detector.method).leave_one_out(detector.fitted.state), float), strata
        return detector.decisions_of(rows, ("score",)).score, strata

    items, rows, groups = split.items, split.rows, group_numbers(split.items)
    scores, strata = scored(items)
    by_row = {}
    if rows:
        row_scores, row_strata = (scores, strata) if rows.features is items.features else scored(rows)
        by_row = {"row_scores": ties_raised(row_scores), "row_strata": row_strata}
    is_conformal = detector.settings.threshold_rule == "conformal"
    return {
        "scores": ties_raised(scores, groups) if is_conformal else scores,
        "groups": groups,
        "strata": strata,
    } | by_row


def _classes_to_calibrate(reference: Embedding, settings: Settings) -> tuple[Any, Index | None]:
    """Their names, and their means if there are labels."""
    if reference.labels is not None and "features" in reference.matrices():
        labelled = reference.labelled()
        names, _, means = class_means(unit_rows(labelled.features), labelled.labels)
        return names, Index(means.astype(np.float32))
    return settings.classes or range(reference.logit_count), None
