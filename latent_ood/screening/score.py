"""From a detector and inputs on disk to `scores.csv`, and a page of the most outlying."""

import csv
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from latent_ood.api.detector import Detector
from latent_ood.detectors import knn
from latent_ood.detectors.common import State
from latent_ood.embedding import Embedding, combine
from latent_ood.errors import InputError
from latent_ood.files import spreadsheet_text
from latent_ood.io.listing import Listing
from latent_ood.screening.images import embedded
from latent_ood.screening.inputs import TableOptions, holds_features, listed

_MOST_SAMPLED = 5000
_MOST_NAMED = 10  # unreadable images, in the summary


@dataclass(frozen=True)
class Screened:
    columns: dict[str, list[Any]]  # of scores.csv
    listing: Listing | None  # if the inputs are images
    sample: Embedding | None  # random inputs, if the detector can estimate their accuracy


def score(detector: Detector, source: str, table: TableOptions, fdr: float | None) -> Screened:
    """Images pass through as a stream, and only their rows of the table are kept."""
    if fdr is not None:
        detector.discoveries_among(np.empty(0), fdr)  # refuses now what it would refuse afterwards
    listing, columns, sample = None, dict[str, list[Any]](), []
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

        model, listing = TrainedModel.unpacked(detector.attached.model), listed(source)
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
    return Screened(columns, listing, combine(sample, np.concatenate) if sample else None)


def _with_unreadable(columns: dict[str, list[Any]], ids: list[str], errors: dict[int, str]) -> dict[str, list[Any]]:
    """Gives each unreadable image its row: flagged, so that no filter takes it for sound, and otherwise empty."""

    def whole(name: str) -> list[Any]:
        scored, missing = iter(columns[name]), True if name in ("is_outlier", "is_discovery") else None
        return [missing if row in errors else next(scored) for row in range(len(ids))]

    return {name: whole(name) for name in columns} | {"id": ids, "error": list(map(errors.get, range(len(ids))))}


def write_scores(path: Path, columns: dict[str, list[Any]]) -> None:
    safe = [(spreadsheet_text(x) if isinstance(x, str) else x for x in column) for column in columns.values()]
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerow(columns)
        csv.writer(file).writerows(zip(*safe, strict=True))


def summary(detector: Detector, screened: Screened) -> list[str]:
    columns = screened.columns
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
    if screened.sample is not None:
        lines.append(_accuracy(detector.attached.source, screened.sample))
    return lines


def _accuracy(source: dict[str, np.ndarray], sample: Embedding) -> str:
    from latent_ood.api.accuracy import estimate_accuracy
    from latent_ood.io.accuracy_input import FEWEST_ROWS

    for what, count in (("inputs", len(sample)), ("labelled calibration rows", len(source["labels"]))):
        if count < FEWEST_ROWS:
            return f"no estimate of accuracy: it needs {FEWEST_ROWS} {what}, not {count}"
    features = (
        (sample.features, source["features"]) if min(x.shape[1] for x in (sample.features, source["features"])) else ()
    )
    try:
        value, low, high = estimate_accuracy(sample.need("logits"), source["logits"], source["labels"], *features)
    except InputError as error:
        return f"no estimate of accuracy: {error}"
    return f"estimated accuracy {value:.0%} (90% interval {low:.0%} to {high:.0%}), if every input is of a known class"
