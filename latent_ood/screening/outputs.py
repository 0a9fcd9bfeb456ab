"""The files of `detect score`. It writes over only what it wrote itself, of the same kind, and never an input."""

import csv
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from latent_ood.detectors.scoring import Decisions
from latent_ood.errors import InputError
from latent_ood.files import replacing, spreadsheet_text
from latent_ood.io.feature_files import BINARY_SUFFIXES

Columns = dict[str, list[Any]]  # of scores.csv


class Kind(NamedTuple):
    """One of the files that the command writes."""

    flag: str
    name: str
    start: str  # the pattern of its first bytes


_TITLED = r"(?s)<!doctype html>.*<title>({})</title>".format
_MARKED = r'\{{\s*"kind":\s*"latent_ood {}"'.format

# Scores to which someone has added a column are theirs.
SCORES = Kind("--out", "table of scores", rf"id,score(,({'|'.join(Decisions._fields)}|is_discovery|error)){{2,}}\r?\n")
PAGE = Kind("--html", "page", _TITLED("The verdict on a batch|The most outlying inputs"))
SUMMARY = Kind("--json", "verdict", _MARKED("verdict"))
HISTORY = Kind("--history", "history", _MARKED("history"))
HISTORY_PAGE = Kind("--history", "page of a history", _TITLED("The verdicts over time"))


def require_free_outputs(outputs: Mapping[Kind, Path], inputs: Sequence[Path]) -> None:
    """Refuses a path whose writing would lose anything but an earlier output of its kind."""
    taken: dict[Path, Kind] = {}
    for kind, path in outputs.items():
        for other, its in taken.items():
            if path.resolve().is_relative_to(other) or other.is_relative_to(path.resolve()):
                raise InputError(f"{its.flag} and {kind.flag} both name {min(other, path.resolve())}")
        taken[path.resolve()] = kind
        if path.is_dir() or (path.exists() and any(each.exists() and path.samefile(each) for each in inputs)):
            raise InputError(f"{path} is a folder or an input; choose another file to write")
        if (file := next(filter(Path.exists, path.resolve().parents))).is_file():
            raise InputError(f"{kind.flag} needs {file} to be a folder, and it is a file")
        if (suffix := path.suffix.lower()) not in (".csv", ".html", ".json") and suffix in _suffixes_of_inputs():
            raise InputError(f"{path} is named like an input, and {kind.flag} writes a {kind.name}")
        if path.is_file():
            with path.open("rb") as opened:
                if (text := opened.read(1000)) and not re.match(kind.start.encode(), text):
                    raise InputError(
                        f"{path} exists, and is not an earlier {kind.name}; choose another {kind.flag}, or delete it"
                    )


def _suffixes_of_inputs() -> tuple[str, ...]:
    from latent_ood.io.decoding import image_suffixes  # the usual outputs do not wait for Pillow

    return *image_suffixes(), *BINARY_SUFFIXES, ".zip"


def json_text(kind: Kind, fields: Mapping[str, Any]) -> str:
    """With the mark by which a later run knows the file for its own."""
    return json.dumps({"kind": f"latent_ood {kind.name}", **fields}, indent=2, allow_nan=False, default=str) + "\n"


def write_all(contents: Mapping[Path, str | Columns]) -> None:
    """No file takes its place until all are written."""
    with ExitStack() as pending:
        for path, content in contents.items():
            partial = pending.enter_context(replacing(path))
            with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                if isinstance(content, str):
                    file.write(content)
                else:
                    safe = [(spreadsheet_text(x) if isinstance(x, str) else x for x in own) for own in content.values()]
                    csv.writer(file).writerow(content)
                    csv.writer(file).writerows(zip(*safe, strict=True))
                file.flush()
                if partial.is_file():  # some file systems report a full disk only now
                    os.fsync(file.fileno())
