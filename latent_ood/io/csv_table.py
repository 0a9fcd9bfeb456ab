"""Reading features from CSV, as programs and spreadsheets write it. What is ambiguous is refused, with the remedy."""

import csv
import io
import json
import re
import warnings
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from latent_ood.embedding import Embedding
from latent_ood.errors import InputError
from latent_ood.io.columns import assign_roles, from_frame, require_plain_features, usual_role, with_hints
from latent_ood.io.names import counts_up

_NUMBER = re.compile(r"[-+−]?((\d+[.,]?\d*|[.,]\d+)(e[-+−]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
# With thousands separators, or an accountant's minus. They are refused, and must not pass for ids or headings instead.
_FORMATTED = re.compile(r"[-+−(]?\d{1,3}([.,\s'])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?[-)]?|\(\d+([.,]\d+)?\)|\d+([.,]\d+)?-")
_SAMPLE_ROWS = 60


class _Layout(NamedTuple):
    delimiter: str
    skipped: int  # lines above the data
    names: list[str] | None
    rows: list[list[str]]  # the first few of the data

    @property
    def blank(self) -> str:
        """The characters of a row of empty cells."""
        return f'{self.delimiter} \t\n"'


def read_csv(
    path: Path, choices: Mapping[str, str], hints: Mapping[str, str], header: bool | None, encoding: str
) -> Embedding:
    raw = path.read_bytes()
    try:
        text = raw.decode(encoding or json.detect_encoding(raw)).removeprefix("\ufeff").rstrip("\x1a")
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{error}; save it as CSV UTF-8, or give --encoding, such as cp1252") from error
    lines = io.StringIO(text, newline=None).readlines()
    try:
        layout = _layout(lines, header, hints.get("header"))
    except csv.Error as error:
        raise InputError(f"it is not a table: {error}") from error
    width = max(map(len, [layout.names or [], *layout.rows]))
    names = [*(layout.names or []), *(str(place + 1) for place in range(len(layout.names or []), width))]
    if layout.names and not choices.get("ids") and layout.rows and {*map(len, layout.rows)} == {len(layout.names) + 1}:
        names = ["", *layout.names]  # R writes no heading above its row names
    choices = with_hints(names, choices, hints)
    roles = assign_roles(names, choices if layout.names else _with_text_columns(layout.rows, choices))
    if "features" not in choices and layout.rows:
        roles["features"] = [place for place in roles["features"] if not _is_remark(layout.rows, place, names[place])]
    roles["ids"] = [place for place in roles["ids"] if names[place] or any(_cells(layout.rows, place))]
    frame = _parse(lines, layout, names, roles["features"] + roles["logits"])
    if roles["ids"] and len(frame) and str(last := frame.iloc[-1, roles["ids"][0]]).casefold() in ("total", "sum"):
        raise InputError(f"its last row is called {last}; delete it if it is a sum, or rename it")
    if "features" not in choices:
        require_plain_features(frame, roles["features"], bool(layout.names))
    if not roles["ids"]:
        _warn_of_empty_rows(lines, layout)
    record = from_frame(frame, roles)
    if not layout.names:
        record.columns = record.logit_columns = None
    if (
        roles["labels"]
        and frame.iloc[:, roles["labels"][0]].str.fullmatch(r"(0|-?[1-9]\d{0,14})(\.0*)?", na=False).all()
    ):
        record.labels = record.labels.astype(float)
    return record


def _warn_of_empty_rows(lines: list[str], layout: _Layout) -> None:
    """A spreadsheet writes a gap, and pandas a row of NaN, as delimiters alone. Without ids, the difference matters."""
    filled = [number for number, line in enumerate(lines) if number >= layout.skipped and line.strip(layout.blank)]
    for number in range(layout.skipped, max(filled, default=0)):
        if lines[number].strip() and not lines[number].strip(layout.blank):
            message = f"line {number + 1} has only empty cells, and is left out; the rows are numbered without it"
            return warnings.warn(message, stacklevel=2)


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _is_numeric(cell: str) -> bool:
    return _is_number(cell) or _FORMATTED.fullmatch(cell) is not None


def _cells(rows: list[list[str]], place: int) -> list[str]:
    return [row[place] for row in rows if place < len(row) and row[place]]


def _is_remark(rows: list[list[str]], place: int, name: str) -> bool:
    """A column of words, or a blank one with no heading. Numbers that are merely spelt oddly must not pass for one."""
    cells = _cells(rows, place)
    if not cells:
        return name.isdigit()
    words = all(cell[0].isalpha() and not re.fullmatch("(?i)nan|n/?a|inf|true|false|null|none", cell) for cell in cells)
    if words:
        warnings.warn(
            f"the column {name} holds text, and is left out; --ids, --labels or --groups can name it", stacklevel=2
        )
    return words


def _first_rows(lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """The first rows that are not blank, without blank cells at their ends, each with the lines before it."""
    reader, rows, before = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [], 0
    for row in islice(reader, 10 * _SAMPLE_ROWS):
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append((before, cells))
        if len(rows) == _SAMPLE_ROWS:
            break
        before = reader.line_num
    return rows


def _layout(lines: list[str], header: bool | None, in_doubt: str | None) -> _Layout:
    def fit(delimiter: str) -> tuple[int, bool]:
        try:
            rows = [row for _, row in _first_rows(lines, delimiter)]
        except csv.Error:  # a whole wide line as one cell
            return -1, False
        digits = sum(sum(map(str.isdigit, cell)) for row in rows[-3:] for cell in row if _is_number(cell))
        return digits, any(len(row) > 1 for row in rows)

    delimiter = max("\t;|, ", key=fit)
    rows = _first_rows(lines, delimiter)
    if not rows:
        raise InputError("it is empty")
    # A title, a comment or Excel's `sep=` line fills fewer cells than the table below it.
    filled = float(np.median([sum(map(bool, row)) for _, row in rows[len(rows) // 2 :]]))

    def is_title(row: list[str]) -> bool:
        is_short = sum(map(bool, row)) <= max(1.0, filled / 2) < filled
        is_cut_off = len(row) > 2 and all(_is_number(cell) and not cell.isdigit() for cell in row[1:])
        return is_short and not _is_number(next(filter(None, row))) and not is_cut_off

    while len(rows) > 1 and is_title(rows[0][1]):
        del rows[0]
    first, data = rows[0][1], [row for _, row in rows[1:]]
    if not (_has_header(first, data, in_doubt) if header is None else header):
        return _Layout(delimiter, rows[0][0], None, [first, *data])
    names = first[1:] if first[0] == "#" and delimiter == " " else [first[0].removeprefix("#").strip(), *first[1:]]
    return _Layout(delimiter, rows[1][0] if data else len(lines), names, data)


def _has_header(first: list[str], data: list[list[str]], in_doubt: str | None) -> bool:
    numbers = [cell for cell in first if _is_number(cell)]
    if not numbers or any(cell and usual_role(cell) for cell in first[:1]):
        return True
    below = [cell for row in data for cell, above in zip(row, first, strict=False) if _is_number(above)]
    named = first[0] == "" or any(cell and usual_role(cell) for cell in first)
    if (
        counts_up(numbers)
        and len(numbers) > 1
        and (named or not data or not all(cell.lstrip("-").isdigit() for cell in below))
    ):
        return True  # as pandas numbers its columns
    odd = [
        cell for cell, next_cell in zip(first, data[0] if data else [], strict=False) if cell and _is_number(next_cell)
    ]
    if (counts_up(numbers) and len(numbers) > 2) or not all(map(_is_numeric, odd)) or _is_axis(numbers, data):
        if in_doubt:
            return in_doubt == "yes"
        raise InputError(f"its first row ({', '.join(first[:4])}...) may be headings or data; give --header=yes or no")
    return False


def _is_axis(first: list[str], data: list[list[str]]) -> bool:
    """Whether numbers rise or fall throughout, as wavelengths do, above rows that are unlike them."""

    def values(row: list[str]) -> np.ndarray:
        return np.array([cell.replace(",", ".").replace("−", "-") for cell in row if _is_number(cell)], float)

    def is_ordered(row: np.ndarray) -> bool:
        return bool((row[1:] > row[:-1]).all() or (row[1:] < row[:-1]).all())

    if not data or len(first) < 3 or not is_ordered(own := values(first)):
        return False
    below = [values(row) for row in data]
    cells = np.concatenate(below)
    whole_unlike_them = (own == own.round()).all() and 2 * (cells != cells.round()).sum() > len(cells)
    return bool(whole_unlike_them or (len(own) >= 10 and not any(map(is_ordered, below))))


def _with_text_columns(rows: list[list[str]], choices: Mapping[str, str]) -> dict[str, str]:
    """With no header, a column of text holds ids if its values differ, and otherwise labels."""
    found = dict(choices)
    for place in range(max(map(len, rows))):
        cells = _cells(rows, place)
        if str(place + 1) not in found.values() and 2 * sum(map(_is_numeric, cells)) < len(cells):
            found.setdefault(
                "ids" if "ids" not in found and len(set(cells)) == len(cells) else "labels", str(place + 1)
            )
    return found


def _decimal_mark(rows: list[list[str]], places: list[int]) -> str:
    cells = [cell for place in places for cell in _cells(rows, place)]
    commas, points = ([cell for cell in cells if mark in cell and _is_number(cell)] for mark in ",.")
    if commas and not points and all(re.fullmatch(r"[-−]?[1-9]\d{0,2},\d{3}", cell) for cell in commas):
        raise InputError(f"{commas[0]} may have a decimal comma or a thousands separator; save plain numbers")
    return "," if len(commas) > len(points) else "."


def _parse(lines: list[str], layout: _Layout, names: list[str], numeric: list[int]) -> pd.DataFrame:
    decimal, blank = _decimal_mark(layout.rows, numeric), layout.blank
    # Spreadsheets pad rows with empty cells, and tables with empty rows.
    body = [line.rstrip(blank[:-1]) + "\n" if line.strip(blank) else "\n" for line in lines[layout.skipped :]]
    try:
        frame = pd.read_csv(
            io.StringIO("".join(["\n" * layout.skipped, *body])),
            sep=layout.delimiter,
            names=range(len(names)),
            dtype=dict.fromkeys(set(range(len(names))) - set(numeric), str),
            decimal=decimal,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )
    except ValueError as error:
        raise InputError(str(error).rpartition("error: ")[2].strip()) from error
    if len(frame) and not isinstance(frame.index, pd.RangeIndex):
        raise InputError(f"its first row of data has more cells than the {len(names)} columns")

    def line_of(row: int) -> int:
        return layout.skipped + 1 + [number for number, line in enumerate(body) if line != "\n"][row]

    for place, dtype in enumerate(frame.dtypes):
        if place not in numeric:
            frame[place] = frame[place].str.strip()
        elif dtype.kind not in "iufb":
            cells = frame[place].astype("string").str.strip().str.replace("\u2212", "-")
            values = pd.to_numeric(cells.str.translate(str.maketrans(",.", ".,") if decimal == "," else {}), "coerce")
            if (bad := values.isna() & cells.notna()).any():
                row = int(bad.argmax())
                remedy = "; if it is no feature, give --ids, --labels or --features" if values.isna().all() else ""
                remedy = "; save plain numbers" if _FORMATTED.fullmatch(cells.iloc[row]) else remedy
                where = f"row {row} (line {line_of(row)}), column {names[place]}"
                raise InputError(f"{where} holds {cells.iloc[row]!r}, which is not a number{remedy}")
            frame[place] = values.astype(float)
    empty = frame.isna().to_numpy()
    for place in [place for place in numeric if empty[:, place].any()]:
        row = int(empty[:, place].argmax())
        raise InputError(f"row {row} (line {line_of(row)}) has no value in column {names[place]}")
    return frame.set_axis(names, axis=1)
