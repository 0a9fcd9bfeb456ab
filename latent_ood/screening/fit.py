"""From a reference on disk to a detector."""

import warnings
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from latent_ood.api.detector import Detector
from latent_ood.api.fitting import checked_alpha, checked_method, fit_detector
from latent_ood.calibration.held_out import held_out_part
from latent_ood.calibration.thresholds import ConformalScale, algorithm1_threshold, calibration_size
from latent_ood.detectors import find_method, knn, needs_perturbed
from latent_ood.embedding import Embedding
from latent_ood.errors import InputError
from latent_ood.io.detector_folder import require_free
from latent_ood.io.detector_input import has_own_classes
from latent_ood.io.feature_files import read_head
from latent_ood.io.labels import unlabelled_rows
from latent_ood.screening.inputs import TableOptions
from latent_ood.screening.reference import read_all


def fit(
    method: Any,
    k: int | None,
    reference: str,
    calibration: str | None,
    table: TableOptions,
    head: str | None,
    out: Path,
    **flags: Any,
) -> list[str]:
    """Saves a detector, and returns the lines to print. The other `flags` are `fit_detector`'s and `read_all`'s."""
    if method is None:
        method = "auto" if k is None and flags["threshold_rule"] == "conformal" else "knn"
    options: dict[str, Any] = {} if k is None else {"k": k}
    name, _ = checked_method(method, options)  # now, and not after the images have been embedded
    require_free(out)
    options |= {key: flags.pop(key) for key in ("alpha", "classes", "per_class", "threshold_rule", "own_classes")}
    options["head"] = None if head is None else read_head(head)
    flags["perturbed"] = needs_perturbed(method)
    alpha = checked_alpha(options["alpha"])

    def require_enough(stand_ins: dict[str, Embedding]) -> None:
        if (rows := stand_ins.get(calibration or reference)) is None:
            return
        if options["threshold_rule"] == "algorithm1":
            algorithm1_threshold(np.zeros(len(rows)), alpha)
        elif calibration is not None:
            ConformalScale.of(np.zeros(len(rows))).threshold(alpha)
        else:
            with warnings.catch_warnings(action="ignore"):  # the fit itself gives them
                held_out_part(rows, alpha, 0, False, None)
        if options["per_class"] and reference in stand_ins:
            _require_enough_for_each(stand_ins[reference].labels, len(rows), alpha)

    record, held_out, _, is_of_images = read_all(reference, calibration, [], table, require_enough, **flags)
    detector = fit_detector(method, record, calibration=held_out, **options)
    notes: dict[str, Any] = detector.attached.notes | {"table": asdict(table), "columns": record.described}
    if is_of_images:
        notes["images"] = reference if reference.startswith("tfds:") else str(Path(reference).resolve())
    gallery = knn.fit(record) | {"ids": record.ids} if is_of_images and not hasattr(find_method(name), "search") else {}
    replace(detector, attached=replace(detector.attached, notes=notes, gallery=gallery)).save(out)
    return [*filter(None, [record.described]), *_summary(detector, calibration is not None, out)]


def _require_enough_for_each(labels: np.ndarray | None, count: int, alpha: float) -> None:
    """Rows count for the class that they are assigned, so only their total is known in advance."""
    names = np.unique([] if labels is None else labels)
    classes = len(names if (marks := unlabelled_rows(names)) is None else names[~marks])
    if count < classes * (needed := calibration_size(alpha)):
        raise InputError(
            f"alpha={alpha} needs at least {needed} independent calibration items of each of {classes} classes, "
            f"and there are {count} images in all"
        )


def _summary(detector: Detector, has_calibration: bool, out: Path) -> Iterator[str]:
    settings, count = detector.settings, len(detector.calibration["scores"])
    is_conformal = settings.threshold_rule == "conformal"
    limit = "a threshold for each class" if settings.threshold_classes else f"threshold {detector.threshold:.6g}"
    rows = "rows of --calibration" if has_calibration else "rows left out of the fit" if is_conformal else "rows"
    yield f"{detector.method}: {limit} at alpha={detector.alpha:g}, from {count} {rows}; saved to {out}"
    if detector.relies_on:
        yield detector.relies_on
    if has_own_classes(settings):
        yield _classifier_line(detector)
    if "row_scores" in detector.calibration:
        items = len(set(detector.calibration["groups"].tolist()))
        yield f"note: rows that are near copies or share an id count once, which makes {items} items of those {count}"
    if not has_calibration and not settings.has_model and is_conformal:
        yield "note: if the network trained on these rows, give features of others as --calibration"


def _classifier_line(detector: Detector) -> str:
    line = f"fitted a linear classifier to the reference's {len(detector.settings.classes or ())} classes"
    if not (measured := detector.attached.notes.get("classifier")):
        return f"{line}; no held-out row has one of their labels, so its accuracy is unknown"
    line += f": held-out accuracy {measured['accuracy']:.1%} on {measured['rows']} rows"
    is_unseen = detector.attached.baseline is not None and detector.attached.baseline.is_unseen
    return line if is_unseen else f"{line}, which is too high if the network trained on them"
