"""A table's cells: how figures are written in them, which are best, and how they are laid out on a page."""

import math
import re
import textwrap
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import pandas as pd

Headline = Mapping[tuple[Any, Any], pd.Series]  # figures by seed, under their row and column in a table
Place = tuple[Hashable, Hashable]  # a cell's row and column
Better = Callable[[Iterable[float]], float]  # `max` or `min`

MISSING = "–"
COLUMN_WIDTH, _PAGE_WIDTH = 234, 550  # points. The page has 488, to which 8-point type may shrink as far as 7.
_DIGIT_WIDTH, _GAP, _WIDEST_LABEL = 4.25, 8, 160  # points, in 8-point type
_NUMBER = re.compile(r"(<?−?[\d,.]+)(.*)")


class Table(NamedTuple):
    name: str  # of its file
    title: str
    caption: str
    cells: pd.DataFrame  # text. A key that is a pair puts a row or column in a group.
    bold: Sequence[Place] = ()


class Cell(NamedTuple):
    number: str
    rest: str  # such as " ± 0.2"
    padding: str  # unseen text at the end, which brings the column's decimal points into line
    is_bold: bool


class Column(NamedTuple):
    group: str
    heading: list[str]  # its lines
    cells: list[Cell]
    width: float

    @property
    def is_centred(self) -> bool:
        """Whether its heading is. Over plain numbers it stands to the right, as they do."""
        return any(own.rest for own in self.cells)


class Block(NamedTuple):
    """As many of a table's columns as fit across a page."""

    rows: list[tuple[str, str]]  # each one's group and label
    columns: list[Column]

    @property
    def width(self) -> float:
        labels = min(_DIGIT_WIDTH * max((len(label) for _, label in self.rows), default=0), _WIDEST_LABEL)
        return labels + sum(column.width for column in self.columns)

    @property
    def groups(self) -> list[tuple[str, int]]:
        """Each group of columns and its size, or nothing if there is no such heading."""
        sizes = [(name, len(list(own))) for name, own in groupby(column.group for column in self.columns)]
        return sizes if any(name for name, _ in sizes) else []


def cell(value: float | None, form: str) -> str:
    return MISSING if value is None or math.isnan(value) else format(value, f"z{form}").replace("-", "−")


def p_cell(p_value: float) -> str:
    return "<0.01" if p_value < 0.01 else cell(p_value, ".2f")


def mean_cell(seeds: pd.Series, digits: int = 1, scale: int = 100) -> str:
    """Fractions as percent: the mean over seeds, and their sample deviation if there are several."""
    if not len(values := seeds.to_numpy()):
        return MISSING
    spread = f" ± {scale * values.std(ddof=1):.{digits}f}" if len(values) > 1 else ""
    return cell(scale * values.mean(), f".{digits}f") + spread


def frame(rows: Mapping[Any, Mapping[Any, str]]) -> pd.DataFrame:
    """Cells by row and column, in the order given. Tuples as keys make nested headings."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    cells = [[row.get(column, MISSING) for column in columns] for row in rows.values()]
    return pd.DataFrame(cells, pd.Index(list(rows)), pd.Index(columns))


def mean_table(figures: Headline) -> pd.DataFrame:
    rows: dict[Any, dict[Any, str]] = {}
    for (row, column), seeds in figures.items():
        if len(seeds):
            rows.setdefault(row, {})[column] = mean_cell(seeds, 2)
    return frame(rows)


def printed(text: str) -> float:
    """The number that a cell starts with, or NaN."""
    found = _NUMBER.match(text)
    return float(found[1].strip("<").replace(",", "").replace("−", "-")) if found else math.nan


def winners(rivals: Mapping[Place, float], better: Better) -> list[Place]:
    """All that tie for best, and none if no other is worse."""
    numbers = {place: number for place, number in rivals.items() if not math.isnan(number)}
    if len(set(numbers.values())) < 2:
        return []
    top = better(numbers.values())
    return [place for place, number in numbers.items() if number == top]


def best(cells: pd.DataFrame, rows: Iterable[Hashable], columns: Iterable[Hashable], better: Better) -> list[Place]:
    """Among those cells, as they are printed: a reader must not see one of two equal figures in bold."""
    row_at, column_at = ({key: at for at, key in enumerate(keys)} for keys in (cells.index, cells.columns))
    texts, columns = cells.to_numpy(), [column for column in columns if column in column_at]
    rivals = {(row, x): printed(texts[row_at[row], column_at[x]]) for row in rows if row in row_at for x in columns}
    return winners(rivals, better)


def blocks(table: Table) -> list[Block]:
    """A table that is wider than a page is cut, between groups of columns where it can be."""
    rows = [_group_and_label(key) for key in table.cells.index]
    columns = [_column(table, key, texts) for key, texts in zip(table.cells, table.cells.to_numpy().T, strict=True)]
    found = [Block(rows, [])]
    for _, members in groupby(columns, lambda column: column.group or id(column)):
        group = list(members)
        for piece in [group] if Block(rows, group).width <= _PAGE_WIDTH else [[column] for column in group]:
            is_full = Block(rows, found[-1].columns + piece).width > _PAGE_WIDTH
            if found[-1].columns and (is_full or (piece != group and piece[0] is group[0])):
                found.append(Block(rows, []))
            found[-1].columns.extend(piece)
    return found


def _group_and_label(key: Hashable) -> tuple[str, str]:
    *groups, label = map(str, key if isinstance(key, tuple) else [key])
    return ", ".join(groups), label


def _column(table: Table, key: Hashable, texts: Sequence[str]) -> Column:
    parts = [found.groups() if (found := _NUMBER.match(text)) else (text, "") for text in texts]
    longest = max((rest for _, rest in parts), key=len)
    cells = [
        Cell(number, rest, "0" * (len(longest) - len(rest)) if rest else longest, (row, key) in table.bold)
        for row, (number, rest) in zip(table.cells.index, parts, strict=True)
    ]
    # A point or a space is about half as wide as a digit.
    digits = max(sum(0.5 if x in ". ()" else 1 for x in own.number + longest) for own in cells)
    group, heading = _group_and_label(key)
    lines = textwrap.wrap(heading, max(round(digits), 12), break_long_words=False) or [""]
    return Column(group, lines, cells, _GAP + _DIGIT_WIDTH * max(digits, *map(len, lines)))
