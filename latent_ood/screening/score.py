"""From a detector and a batch on disk to the verdict, `scores.csv`, and any page, JSON file and history."""

import hashlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from latent_ood.api.detector import Detector, load_detector
from latent_ood.errors import InputError
from latent_ood.screening import history as histories
from latent_ood.screening.inputs import TableOptions, holds_features, listed
from latent_ood.screening.outputs import (
    HISTORY,
    HISTORY_PAGE,
    PAGE,
    SCORES,
    SUMMARY,
    Columns,
    Kind,
    json_text,
    require_free_outputs,
    write_all,
)
from latent_ood.screening.stream import Screened, as_columns, screened
from latent_ood.screening.summary import Summary, details, headline_of, sentences_of, summary_of

DRIFT_STATUS = 3  # Python ends with 1 on a crash, and a command with 2 on bad input


class Outcome(NamedTuple):
    """What the command prints, and its exit status."""

    lines: list[str]
    status: int


def score(
    *,
    folder: Path,
    method: Any,
    module: str | None,
    source: str,
    table: TableOptions,
    fdr: float | None,
    out: Path,
    html: Path | None,
    images: Path | None,
    reference: str | None,
    json: Path | None,
    history: Path | None,
    fail_on_drift: bool,
) -> Outcome:
    """Writes all its files or none. The arguments are the command's flags."""
    paths = {kind: path for kind, path in ((SCORES, out), (PAGE, html), (SUMMARY, json)) if path}
    if history:
        paths |= histories.files_of(history)
    require_free_outputs(paths, [Path(source), folder])
    detector = load_detector(folder, method)
    # What would be refused after the images have been embedded is refused now.
    if history:
        histories.read(history)
    if fdr is not None:
        detector.discoveries_among(np.empty(0), fdr)
    if images and not (html and images.is_dir() and holds_features(source)):
        raise InputError(f"--images={images} must be a folder, and goes with --html and an --input of features")

    batch = screened(detector, source, table, module, digested=bool(history))
    is_discovery = None if fdr is None else detector.discoveries_among(batch.decisions.p_value, fdr)
    verdict = None if batch.observed is None else detector.verdict_of([batch.observed], batch.sample)
    columns, summary = as_columns(batch, is_discovery), summary_of(detector, batch, verdict, source, is_discovery)
    if verdict is None:
        if fail_on_drift:  # a gate that cannot judge must not open
            raise InputError(f"--fail-on-drift needs a verdict, and {source} has no input that could be scored")
        history = None
    if html or json:
        summary |= details(detector, batch, verdict)
    illustrated, notes = _illustrations(detector, batch, summary, columns, images, reference) if html else ({}, [])

    with ExitStack() as locks:
        entries = locks.enter_context(histories.opened(history)) if history else []
        contents: dict[Kind, str | Columns] = {SCORES: columns}
        if history:
            from latent_ood.report.verdict import history_page

            earlier = len(entries)
            entries, own = histories.with_batch(entries, summary, _digest(detector), batch.digest)
            place = {key: own[key] for key in ("look", "level", "detector_changed")}
            summary |= {"alarm": own["alarm"], "history": place | {"repeated": len(entries) == earlier}}
            contents |= {HISTORY: histories.as_text(entries), HISTORY_PAGE: history_page(entries, summary["level"])}
        summary = {"sentences": sentences_of(batch, verdict, summary), **summary}
        if json:
            contents[SUMMARY] = json_text(SUMMARY, summary)
        if html:
            from latent_ood.report.verdict import batch_page

            contents[PAGE] = batch_page(summary, headline_of(verdict, summary), illustrated, notes, entries)
        write_all({paths[kind]: content for kind, content in contents.items()})
    lines = [*summary["sentences"], *notes, f"wrote {', '.join(str(paths[kind]) for kind in contents)}"]
    return Outcome(list(map(_printable, lines)), DRIFT_STATUS if fail_on_drift and summary["alarm"] else 0)


def _illustrations(
    detector: Detector, batch: Screened, summary: Summary, columns: Columns, images: Path | None, reference: str | None
) -> tuple[dict[str, Any], list[str]]:
    """With notes on the pictures that are missing."""
    from latent_ood.report.pictures import among, below
    from latent_ood.report.verdict import illustrations

    place, notes = reference or detector.attached.notes.get("images"), []
    if place and not reference and not place.startswith("tfds:") and not Path(place).exists():
        place, notes = None, ["The reference images have moved; give their place as --reference."]
    inputs = below(images) if images else among(batch.listing)
    found = illustrations(summary, columns, inputs, among(listed(place, quietly=True) if place else None))
    if images and (missing := [card["id"] for card in found["cards"] if card["image"] is None]):
        notes.append(f"Some ids lead to no readable image below --images, and are shown by name; one is {missing[0]}.")
    return found, notes


def _digest(detector: Detector) -> str:
    """Its held-out rows' scores change with its method, its network, its reference and those rows."""
    return hashlib.sha256(np.asarray(detector.calibration["scores"], float).tobytes()).hexdigest()


def _printable(line: str) -> str:
    """A name with a line break or an escape code must not forge a line, or steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)
