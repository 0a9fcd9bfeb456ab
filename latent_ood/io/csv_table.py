"""Reading a CSV, as programs and spreadsheets write it. What is ambiguous is refused, with the remedy."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from latent_ood.errors import InputError
from latent_ood.io.cells import is_measurement, is_vector
from latent_ood.io.columns import Table
from latent_ood.io.names import ONE_COLUMN_ROLES, Choices, chosen_places, counts_up, usual_role, with_hints

_is_number = re.compile(r"[-+−]?((\d+[.,]?\d*|[.,]\d+)(e[-+−]?\d+)?|nan|inf|infinity)", re.IGNORECASE).fullmatch
_is_class_or_gap = re.compile(r"(?i)(0|-?[1-9]\d{0,14})([.,]0*)?|-?\d([.,]\d+)?e\+\d\d|nan|n/?a|#\D.*").fullmatch
_is_figure = re.compile(r"[-+−(]?\d[\d.,\s']*[-)]?").fullmatch  # 1,234.5 is refused, and must not pass for a name


def read_csv(
    path: Path, choices: Choices, hints: Choices, header: bool | None, encoding: str, known: Sequence[str]
) -> Table:
    lines = _lines(path, encoding)
    delimiter, skipped, headings, rows = _layout(lines, header, hints.get("header"))
    filled = [any(column) for column in zip_longest(*rows)]
    names = headings + [str(place + 1) if filled[place] else "" for place in range(len(headings), len(filled))]
    if headings and not choices.get("ids") and {*map(len, rows)} == {len(headings) + 1}:
        names = ["", *headings]  # R writes no heading above its row names
    choices = with_hints(names, choices, hints)
    choices = choices if headings else _with_text_columns(rows, choices)
    given = {place: role for role, choice in choices.items() for place in chosen_places(names, choice)}
    roles = [given.get(place, usual_role(name)) for place, name in enumerate(names)]
    as_text = {place for place, role in enumerate(roles) if role in ONE_COLUMN_ROLES}  # so that an id of 007 stays so
    chosen_text = as_text & given.keys()
    decimal = _decimal_mark([cell for row in rows for place, cell in enumerate(row) if place not in chosen_text])
    frame = _parse(lines, delimiter, skipped, decimal, len(names), as_text)
    for place in np.flatnonzero([dtype.kind not in "iufb" for dtype in frame.dtypes]):
        cells = frame[place].dropna()
        values = frame[place].astype(object).map(lambda cell: _as_number(cell, decimal))
        is_numeric = 2 * sum(isinstance(cell, str) for cell in values) <= len(cells)
        is_feature = place not in chosen_text and is_numeric and (names[place] in known or is_measurement(values))
        if roles[place] == "labels" and is_numeric and all(map(_is_class_or_gap, cells)):
            frame[place] = pd.to_numeric(values, errors="coerce")
        elif place not in as_text or is_feature:
            frame[place] = values

    def row_name(row: int) -> str:
        line, _ = next(islice(_numbered_rows(lines[skipped:], delimiter), row, None))
        return f"row {row} (line {skipped + line})"

    return Table(frame.set_axis(names, axis=1), choices, bool(headings), row_name)


def _lines(path: Path, encoding: str) -> list[str]:
    raw = path.read_bytes()
    try:
        text = raw.decode(encoding or json.detect_encoding(raw)).removeprefix("\ufeff").rstrip("\x1a")
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{error}; save it as CSV UTF-8, or give --encoding, such as cp1252") from error
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))  # a vector is one long cell
    return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def _unpadded(lines: list[str], delimiter: str) -> Iterator[str]:
    """Spreadsheets pad rows with empty cells. A row of nothing else stays a row, unlike a blank line."""
    return (line.rstrip(f"{delimiter} \t") or ('""' if delimiter in line.strip(" ") else "") for line in lines)


def _numbered_rows(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that pandas counts, after the number of its last line."""
    reader = csv.reader(_unpadded(lines, delimiter), delimiter=delimiter, skipinitialspace=True)
    return ((reader.line_num, list(map(str.strip, row))) for row in reader if row)


def _is_data(cell: str) -> bool:
    return bool(_is_number(cell)) or is_vector(cell)


def _as_number(cell: Any, decimal: str) -> Any:
    is_plain = isinstance(cell, str) and _is_number(cell.strip()) and {".": ",", ",": "."}[decimal] not in cell
    return float(cell.replace(",", ".").replace("−", "-")) if is_plain else cell


def _layout(lines: list[str], header: bool | None, in_doubt: str | None) -> tuple[str, int, list[str], list[list[str]]]:
    """The delimiter, the number of lines of title and header, the headings, and the first rows of data."""
    samples = {mark: list(islice((row for row in _numbered_rows(lines, mark) if any(row[1])), 60)) for mark in "\t;|, "}

    def delimiter_fit(delimiter: str) -> tuple[int, bool]:
        """The digits that it makes into data, and then whether it splits the headings."""
        rows = [row for _, row in samples[delimiter]]
        digits = sum(sum(map(str.isdigit, cell)) for row in rows[-3:] for cell in row if _is_data(cell))
        return digits, any(len(row) > 1 for row in [row for row in rows if not any(map(_is_data, row))] or rows)

    delimiter = max(samples, key=delimiter_fit)
    if not samples[delimiter]:
        raise InputError("it is empty")
    ends, rows = [0, *(end for end, _ in samples[delimiter])], [row for _, row in samples[delimiter]]
    filled = np.median([sum(map(bool, row)) for row in rows[len(rows) // 2 :]])

    def is_title(row: list[str]) -> bool:
        """A title, a comment or Excel's `sep=` line fills fewer cells than the table below it."""
        is_cut_off = len(row) > 2 and all(_is_number(cell) and not cell.isdigit() for cell in row[1:])
        is_short = sum(map(bool, row)) <= max(1, filled / 2) < filled
        return bool(is_short) and not _is_data(next(filter(None, row))) and not is_cut_off

    start = next((place for place, row in enumerate(rows) if not is_title(row)), 0)
    first, *data = rows[start:]
    if not (_has_header(first, data[:10], in_doubt) if header is None else header):
        return delimiter, ends[start], [], [first, *data]
    names = first[1:] if first[0] == "#" and delimiter == " " else [first[0].removeprefix("#").strip(), *first[1:]]
    return delimiter, ends[start + 1], names, data


def _has_header(first: list[str], data: list[list[str]], in_doubt: str | None) -> bool:
    if not any(map(_is_data, first)) or (first[0] and usual_role(first[0])):
        return True
    numbers = list(filter(_is_number, first))
    own, *below = ([_as_number(x.replace(",", "."), ".") for x in filter(_is_number, row)] for row in [first, *data])
    fractions = any(value % 1 for row in below for value in row)
    if counts_up(numbers) and len(numbers) > 1 and (not data or fractions or any(map(usual_role, first))):
        return True  # as pandas numbers its columns
    # Numbers that rise or fall throughout, as wavelengths do, above rows that are unlike them.
    ordered = [len(row) > 2 and abs(np.sign(np.diff(row)).sum()) == len(row) - 1 for row in [own, *below]]
    unlike = (data and len(own) >= 10 and not any(ordered[1:])) or (fractions and not any(value % 1 for value in own))
    above_numbers = [cell for row in data[:1] for cell, x in zip(first, row, strict=False) if cell and _is_number(x)]
    has_text = not all(_is_number(cell) or _is_figure(cell) for cell in above_numbers)
    is_unclear = has_text or (ordered[0] and (unlike or counts_up(numbers)))
    if is_unclear and not in_doubt:
        raise InputError(f"its first row ({', '.join(first[:4])}...) may be headings or data; give --header=yes or no")
    return bool(is_unclear) and in_doubt == "yes"


def _with_text_columns(rows: list[list[str]], choices: Choices) -> dict[str, str]:
    """With no header, a column of text holds ids if its values differ, and otherwise labels."""
    found = dict(choices)
    for number, column in enumerate(zip_longest(*rows), 1):
        cells = list(filter(None, column))
        numeric = [cell for cell in cells if _is_data(cell) or _is_figure(cell)]
        if str(number) not in found.values() and 2 * len(numeric) < len(cells):
            found.setdefault("ids" if "ids" not in found and len(set(cells)) == len(cells) else "labels", str(number))
    return found


def _decimal_mark(cells: list[str]) -> str:
    commas = [cell for cell in cells if "," in cell and _is_number(cell)]
    points = [cell for cell in cells if "." in cell and _is_number(cell)] if commas else []
    if commas and not points and all(re.fullmatch(r"[-−]?[1-9]\d{0,2},\d{3}", cell) for cell in commas):
        raise InputError(f"{commas[0]} may have a decimal comma or a thousands separator; save plain numbers")
    return "," if len(commas) > len(points) else "."


def _parse(lines: list[str], delimiter: str, skipped: int, decimal: str, width: int, as_text: set[int]) -> pd.DataFrame:
    try:
        frame = pd.read_csv(
            io.BytesIO(b"\n".join([*[b""] * skipped, *map(str.encode, _unpadded(lines[skipped:], delimiter))])),
            sep=delimiter,
            names=range(width),
            converters=dict.fromkeys(as_text, lambda cell: cell.strip() or None),
            decimal=decimal,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )
    except ValueError as error:
        raise InputError(str(error).rpartition("error: ")[2].strip()) from error
    if len(frame) and not isinstance(frame.index, pd.RangeIndex):
        raise InputError(f"its first row of data has more cells than the {width} columns")
    return frame
