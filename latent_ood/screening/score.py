"""From a detector and inputs on disk to `scores.csv`, and a page of the most outlying."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from latent_ood.api.detector import Detector, load_detector
from latent_ood.detectors import knn
from latent_ood.detectors.common import State
from latent_ood.embedding import Embedding, combine
from latent_ood.errors import InputError
from latent_ood.files import replacing
from latent_ood.io.listing import Listing, list_images
from latent_ood.screening.images import embedded
from latent_ood.screening.inputs import TableOptions, holds_features, listed
from latent_ood.screening.outputs import Columns, require_free_outputs, write_scores

_MOST_SAMPLED = 5000
_MOST_NAMED = 10  # unreadable images, in the summary


def score(
    folder: Path, method: Any, out: Path, html: Path | None, reference: str | None, source: str, **flags: Any
) -> list[str]:
    """Writes both files or neither, and returns the lines to print. The other `flags` are `_screened`'s."""
    require_free_outputs(out, html, [Path(source), folder])
    detector = load_detector(folder, method)
    columns, listing, sample = _screened(detector, source, **flags)
    lines = _summary(detector, columns) + ([] if sample is None else [_accuracy(detector.attached.source, sample)])
    with replacing(out) as partial:
        write_scores(partial, columns)
        if html is not None:
            from latent_ood.report.outliers import write_outliers

            place, notes = reference or detector.attached.notes.get("images"), [f"Method: {detector.method}", *lines]
            if place and not reference and not place.startswith("tfds:") and not Path(place).exists():
                place, notes = None, [*notes, "The reference images have moved; give their place as --reference"]
            write_outliers(html, columns, listing, list_images(place) if place else None, notes)
    return [*lines, f"wrote {out}" if html is None else f"wrote {out} and {html}"]


def _screened(
    detector: Detector, source: str, table: TableOptions, fdr: float | None, module: str | None
) -> tuple[Columns, Listing | None, Embedding | None]:
    """With the listing, if the inputs are images, and some random inputs, if the detector can estimate their accuracy.

    Images pass through as a stream, and only their rows of the table are kept.
    """
    if fdr is not None:
        detector.discoveries_among(np.empty(0), fdr)  # refuses now what it would refuse afterwards
    listing, columns, sample = None, Columns(), []
    rng, errors = np.random.default_rng(0), dict[int, str]()
    if holds_features(source):
        earlier = TableOptions(**detector.attached.notes.get("table", {}))
        record = table.read(source, earlier, labelled=False, known_features=detector.settings.columns or ())
        parts: Iterable[tuple[Embedding, dict[int, str]]] = [(record, {})]
    elif detector.attached.model is None:
        raise InputError(
            f"this detector was fitted on features with no model, so it cannot score the images in {source}"
        )
    else:
        from latent_ood.trained.model import TrainedModel

        model, listing = TrainedModel.unpacked(detector.attached.model, module), listed(source)
        parts = ((part, piece.errors) for part, piece in embedded(model, listing, source, skip_unreadable=True))
    for part, unreadable in parts:
        errors |= unreadable
        inputs = detector.checked(part)
        found = {"id": part.ids, **detector.decisions_of(inputs)._asdict()}
        if gallery := State(detector.attached.gallery):
            found["nearest_reference"] = gallery["ids"][knn.search(gallery, inputs)[1]]
        if detector.attached.source and inputs.has_logits:
            sample.append(inputs[rng.random(len(part)) * len(listing.ids if listing else part) < _MOST_SAMPLED])
        for name, values in found.items():
            if values is not None:
                columns.setdefault(name, []).extend(values.tolist())
    if fdr is not None:
        columns["is_discovery"] = detector.discoveries_among(np.array(columns["p_value"]), fdr).tolist()
    columns = columns if listing is None else _with_unreadable(columns, listing.ids, errors)
    return columns, listing, combine(sample, np.concatenate) if sample else None


def _with_unreadable(columns: Columns, ids: list[str], errors: dict[int, str]) -> Columns:
    """Gives each unreadable image its row: flagged, so that no filter takes it for sound, and otherwise empty."""

    def whole(name: str) -> list[Any]:
        scored, missing = iter(columns[name]), True if name in ("is_outlier", "is_discovery") else None
        return [missing if row in errors else next(scored) for row in range(len(ids))]

    return {name: whole(name) for name in columns} | {"id": ids, "error": list(map(errors.get, range(len(ids))))}


def _summary(detector: Detector, columns: Columns) -> list[str]:
    unreadable = [name for name, error in zip(columns["id"], columns.get("error", ()), strict=False) if error]
    count, flagged = len(columns["id"]) - len(unreadable), sum(columns["is_outlier"]) - len(unreadable)
    promise = f"in-distribution data gives at most {100 * detector.alpha:g}% on average"
    if detector.settings.threshold_rule != "conformal":
        promise = "Algorithm 1 promises no false-alarm rate"
    lines = [f"{flagged} of {count} inputs are outliers ({flagged / max(count, 1):.1%}); {promise}"]
    if "is_discovery" in columns:
        lines.append(f"{sum(columns['is_discovery']) - len(unreadable)} are flagged under false-discovery control")
    if unreadable:
        names = ", ".join(unreadable[:_MOST_NAMED]) + " and others" * (len(unreadable) > _MOST_NAMED)
        lines.append(f"{len(unreadable)} more could not be read, and are flagged as not to be trusted: {names}")
    return lines


def _accuracy(source: dict[str, np.ndarray], sample: Embedding) -> str:
    from latent_ood.api.accuracy import estimate_accuracy
    from latent_ood.io.accuracy_input import FEWEST_ROWS

    for what, count in (("inputs", len(sample)), ("labelled calibration rows", len(source["labels"]))):
        if count < FEWEST_ROWS:
            return f"no estimate of accuracy: it needs {FEWEST_ROWS} {what}, not {count}"
    features = (sample.features, source["features"]) if sample.features.size and source["features"].size else ()
    try:
        value, low, high = estimate_accuracy(sample.need("logits"), source["logits"], source["labels"], *features)
    except InputError as error:
        return f"no estimate of accuracy: {error}"
    return f"estimated accuracy {value:.0%} (90% interval {low:.0%} to {high:.0%}), if every input is of a known class"
