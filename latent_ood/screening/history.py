"""`--history`: a folder that keeps each batch's verdict, and decides which of them are alarms."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from latent_ood.errors import InputError
from latent_ood.screening.outputs import HISTORY, HISTORY_PAGE, Kind, json_text
from latent_ood.screening.summary import Summary
from latent_ood.verdict.looks import level_of

FORMAT_VERSION = 1
_FIGURES = ("drifted", "p_value", "mix_p_value", "unfamiliar_share", "accuracy", "true_accuracy", "outliers")
_KEPT = ("input", "method", "rows", *_FIGURES)
_ADDED = ("look", "time", "level", "alarm", "detector_changed", "detector", "batch")

Entry = dict[str, Any]  # of one batch: `_ADDED` and `_KEPT`


def files_of(folder: Path) -> dict[Kind, Path]:
    """What a history writes. Any other file in its folder is left alone."""
    return {HISTORY: folder / "history.json", HISTORY_PAGE: folder / "history.html"}


@contextmanager
def opened(folder: Path) -> Iterator[list[Entry]]:
    """The batches so far. Other processes wait until the block ends, so that no look is lost or numbered twice."""
    from filelock import FileLock  # slow to import

    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".history.lock"):
        yield read(folder)


def read(folder: Path) -> list[Entry]:
    """It refuses a history that is damaged, or from which a batch was deleted: its looks would count again."""
    path = files_of(folder)[HISTORY]
    if not path.exists() or not (text := path.read_bytes()):
        return []
    try:
        stored = json.loads(text)
        if (version := stored["format_version"]) == FORMAT_VERSION:
            entries = [{key: entry[key] for key in (*_ADDED, *_KEPT)} for entry in stored["batches"]]
            if [entry["look"] for entry in entries] != list(range(1, len(entries) + 1)):
                raise ValueError("its batches are not numbered 1, 2, 3 and so on")
            return entries
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error!r}); restore it, or choose another --history") from error
    raise InputError(
        f"{path} has format version {version}, and this release reads {FORMAT_VERSION}: upgrade latent_ood"
    )


def with_batch(entries: list[Entry], summary: Summary, detector: str, batch: str) -> tuple[list[Entry], Entry]:
    """The history after this batch, and the batch's own entry. `detector` and `batch` are digests of the two.

    The same pair again is no new look. It only brings its true accuracy, since labels often come later. A new detector
    goes on with the count, or else fitting one each day would undo the rule.
    """
    for entry in entries:
        is_same = (entry["detector"], entry["batch"]) == (detector, batch)
        if is_same and math.isclose(entry["p_value"], summary["p_value"], rel_tol=1e-3):  # other groups, another test
            again = entry if summary["true_accuracy"] is None else entry | {"true_accuracy": summary["true_accuracy"]}
            return [again if each is entry else each for each in entries], again
    level = level_of(len(entries) + 1, summary["level"])
    entry = {
        "look": len(entries) + 1,
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "level": level,
        "alarm": summary["p_value"] <= level,
        "detector_changed": bool(entries) and entries[-1]["detector"] != detector,
        "detector": detector,
        "batch": batch,
        **{key: summary[key] for key in _KEPT},
    }
    return [*entries, entry], entry


def as_text(entries: list[Entry]) -> str:
    return json_text(HISTORY, {"format_version": FORMAT_VERSION, "batches": entries})
