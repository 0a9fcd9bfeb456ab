"""The files of `detect score`. It writes over only what it wrote itself, of the same kind, and never an input."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from latent_ood.detectors.scoring import Decisions
from latent_ood.errors import InputError
from latent_ood.files import spreadsheet_text
from latent_ood.io.decoding import image_suffixes
from latent_ood.io.feature_files import BINARY_SUFFIXES

Columns = dict[str, list[Any]]  # of scores.csv

# How each kind begins. Scores to which someone has added a column are theirs.
_SCORES = rf"id,score(,({'|'.join(Decisions._fields)}|is_discovery|error)){{2,}}\r?\n"
_PAGE = r"(?s)<!doctype html>.*<title>The most outlying inputs</title>"


def require_free_outputs(scores: Path, page: Path | None, inputs: Sequence[Path]) -> None:
    if page is not None and page.resolve() == scores.resolve():
        raise InputError(f"--out and --html both name {page}")
    for path, start, kind in ((scores, _SCORES, "an earlier table of scores"), (page, _PAGE, "an earlier page")):
        if path is None:
            continue
        if path.is_dir() or (path.exists() and any(each.exists() and path.samefile(each) for each in inputs)):
            raise InputError(f"{path} is a folder or an input; choose another file to write")
        suffix = path.suffix.lower()
        if suffix not in (".csv", ".html") and suffix in (*image_suffixes(), *BINARY_SUFFIXES, ".zip"):
            raise InputError(f"{path} is named like an input; --out is a CSV file, and --html a page")
        if path.is_file():
            with path.open("rb") as file:
                if (text := file.read(1000)) and not re.match(start.encode(), text):
                    raise InputError(f"{path} exists, and is not {kind}; choose another file, or delete it")


def write_scores(path: Path, columns: Columns) -> None:
    safe = [(spreadsheet_text(x) if isinstance(x, str) else x for x in column) for column in columns.values()]
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerow(columns)
        csv.writer(file).writerows(zip(*safe, strict=True))
