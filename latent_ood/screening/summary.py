"""All that `detect score` says of a batch, as plain values. The JSON file holds them, and the page shows them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from latent_ood.api.detector import Detector
from latent_ood.io.labels import unlabelled_rows
from latent_ood.kernels.rows import sampled_rows
from latent_ood.screening.stream import Screened
from latent_ood.verdict.kinds import kinds
from latent_ood.verdict.record import Verdict
from latent_ood.verdict.sentences import Headline, count, decimals, findings, headline

Summary = dict[str, Any]  # docs/reference/files.md lists the keys

FORMAT_VERSION = 1
_MOST_GROUPED, _MOST_NAMED = 1000, 10
_ON_DRIFT = ("drifted", "p_value", "level", "looks_shifted", "mix_changed", "mix_p_value")
_NO_VERDICT = Headline("none", "There is no verdict on this batch", "It has no input that could be scored.")


def summary_of(
    detector: Detector, batch: Screened, verdict: Verdict | None, source: str, is_discovery: np.ndarray | None
) -> Summary:
    """What costs next to nothing. With no verdict, its keys are there, and empty."""
    intervals = {name: getattr(verdict, name, None) for name in ("unfamiliar_share", "accuracy")}
    before, now = (getattr(verdict, name, None) or {} for name in ("held_out_shares", "class_shares"))
    return {
        "format_version": FORMAT_VERSION,
        "input": Path(*Path(source).parts[-2:]).as_posix(),  # enough to tell days apart, and no home folder
        "method": detector.method,
        "rows": len(batch.ids),
        "alarm": verdict and verdict.drifted,
        **{name: getattr(verdict, name, None) for name in (*_ON_DRIFT, "why_no_accuracy", "true_accuracy")},
        "labelled_rows": verdict.labelled_rows if verdict else 0,
        **{name: interval and interval._asdict() for name, interval in intervals.items()},
        "classes": [{"name": name, "held_out_share": before[name], "share": now[name]} for name in now],
        "outliers": int(batch.decisions.is_outlier.sum()),
        "alpha": detector.alpha if detector.settings.threshold_rule == "conformal" else None,
        "discoveries": None if is_discovery is None else int(is_discovery.sum()),
        "unreadable": [batch.listing.ids[row] for row in sorted(batch.errors)] if batch.listing else [],
        "history": None,
    }


def details(detector: Detector, batch: Screened, verdict: Verdict | None) -> Summary:
    """What only the page and the JSON file have."""
    p_values = batch.decisions.p_value
    tenths = np.bincount(np.ceil(np.round(10 * p_values, 6)).astype(int), minlength=11)[:0:-1] / max(len(p_values), 1)
    curves = {
        name: [{"share": share, "accuracy": accuracy} for share, accuracy in getattr(verdict, name, None) or ()]
        for name in ("review", "true_review")
    }
    return {"tenths": tenths.tolist(), **curves, **_groups(detector, batch, verdict)}


def headline_of(verdict: Verdict | None, summary: Summary) -> Headline:
    """With a history, it calls drift only what the history calls an alarm."""
    return headline(verdict, summary["alarm"]) if verdict else _NO_VERDICT


def sentences_of(batch: Screened, verdict: Verdict | None, summary: Summary) -> list[str]:
    """The verdict comes first."""
    told = findings(verdict, _on_labels(batch)) if verdict else []
    return [str(headline_of(verdict, summary)), *told, *_on_history(summary), *_on_outliers(summary)]


def _groups(detector: Detector, batch: Screened, verdict: Verdict | None) -> Summary:
    """The unfamiliar rows are the outliers, and in a drifted batch as many of the most outlying as its share says."""
    found = batch.decisions
    share = verdict.unfamiliar_share.value if verdict and verdict.drifted else 0
    is_unfamiliar = found.is_outlier.copy()
    is_unfamiliar[np.lexsort((-found.score, found.p_value))[: round(share * len(batch.ids))]] = True
    chosen = np.flatnonzero(is_unfamiliar[batch.sampled])
    chosen = chosen[sampled_rows(len(chosen), _MOST_GROUPED)]
    groups, rest = list[np.ndarray](), np.empty(0, int)
    if len(chosen):
        name, points = next(iter(batch.sample.matrices().items()))
        centres = detector.attached.baseline.centres if detector.attached.baseline and name == "features" else None
        groups, rest = kinds(points[chosen], points[~is_unfamiliar[batch.sampled]] if centres is None else centres)
    unlabelled = None if batch.labels is None else unlabelled_rows(batch.labels)
    is_labelled = np.ones(len(batch.ids), bool) if unlabelled is None else ~unlabelled

    def described(members: np.ndarray) -> dict[str, Any]:
        rows = batch.sampled[chosen[members]]
        return {
            "size": round(len(rows) * int(is_unfamiliar.sum()) / max(len(chosen), 1)),
            "predicted_class": _commonest(found.predicted_class, rows),
            "label": _commonest(batch.labels, rows[is_labelled[rows]]),
            "ids": _plain(batch.ids[rows]),
        }

    return {"groups": list(map(described, groups)), "ungrouped": described(rest)}


def _commonest(values: np.ndarray | None, rows: np.ndarray) -> dict[str, Any] | None:
    if values is None or not len(rows):
        return None
    [(name, number)] = Counter(_plain(values[rows])).most_common(1)
    return {"name": name, "share": number / len(rows)}


def _plain(values: np.ndarray) -> list[Any]:
    """Whole numbers or text: JSON has no dates, and no NaN."""
    return (values if values.dtype.kind in "iub" else values.astype(str)).tolist()


def _some(names: Sequence[object], most: int) -> str:
    return ", ".join(map(str, names[:most])) + " and others" * (len(names) > most)


def _on_labels(batch: Screened) -> Iterator[str]:
    if batch.labels is not None and batch.is_foreign.any():
        names = _some([name for name, _ in Counter(batch.labels[batch.is_foreign].tolist()).most_common()], 3)
        if batch.observed is None or batch.observed.labels is None:
            yield f"No true accuracy is given, since no folder is named like a class of the model: {names}."
        else:
            rows = count(int(batch.is_foreign.sum()), "input")
            yield f"It counts as wrong the {rows} with a label that the model lacks: {names}."
    if batch.seen is not None and batch.seen.any():
        images = count(int(batch.seen.sum()), "image")
        yield f"The model trained on {images} of this batch, which flatter the estimates. The true accuracy omits them."


def _on_history(summary: Summary) -> Iterator[str]:
    if own := summary["history"]:
        place = f"This is batch {own['look']} of the history"
        if own["repeated"]:
            place = f"The history already has this batch, as number {own['look']}, and does not count it again"
        outcome = "one" if summary["alarm"] else "none"
        yield f"{place}. An alarm there takes p <= {decimals(own['level'])}, so it raises {outcome}."
        if own["detector_changed"] and not own["repeated"]:
            yield "The detector is not the one that scored the batch before. The history marks the change."


def _on_outliers(summary: Summary) -> Iterator[str]:
    rows, flagged, alpha = summary["rows"], summary["outliers"], summary["alpha"]
    promise = "Algorithm 1 promises no false-alarm rate"
    if alpha is not None:
        promise = f"in-distribution data gives at most {100 * alpha:g}% on average"
    yield f"Judged one at a time, {flagged} of {rows} inputs are outliers ({flagged / max(rows, 1):.1%}); {promise}."
    if summary["discoveries"] is not None:
        yield f"{summary['discoveries']} are flagged under false-discovery control."
    if unreadable := summary["unreadable"]:
        names = _some(unreadable, _MOST_NAMED)
        yield f"{len(unreadable)} more could not be read, and are flagged as not to be trusted: {names}"
