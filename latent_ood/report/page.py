"""A self-contained HTML report, with each table also as LaTeX and each figure as files."""

import base64
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from latent_ood.files import write_text
from latent_ood.report import plotting
from latent_ood.report.templates import render

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    "°": r"$^\circ$",
    "α": r"$\alpha$",
    "σ": r"$\sigma$",
    "–": "--",
    "±": r"$\pm$",
}

Headline = Mapping[tuple[Any, Any], pd.Series]  # figures by seed, under their row and column in a table


class Table(NamedTuple):
    name: str  # of its file
    title: str
    caption: str
    cells: pd.DataFrame  # text


class Picture(NamedTuple):
    name: str
    title: str
    caption: str
    figure: "Figure"


def cell(value: float | None, form: str) -> str:
    return "–" if value is None or math.isnan(value) else format(value, form)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def frame(rows: Mapping[Any, Mapping[Any, str]]) -> pd.DataFrame:
    """Cells by row and column, in the order given. Tuples as keys make nested headings."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    cells = [[row.get(column, "–") for column in columns] for row in rows.values()]
    return pd.DataFrame(cells, pd.Index(list(rows)), pd.Index(columns))


def mean_table(figures: Headline) -> pd.DataFrame:
    """Fractions as percent: the mean over seeds, and their sample deviation if there are several."""
    rows: dict[Any, dict[Any, str]] = {}
    for (row, column), seeds in figures.items():
        if len(seeds):
            spread = f" ± {100 * seeds.std():.2f}" if len(seeds) > 1 else ""
            rows.setdefault(row, {})[column] = f"{100 * seeds.mean():.2f}{spread}"
    return frame(rows)


def as_text(means: pd.DataFrame, notes: Sequence[str], report: Path) -> str:
    """For a terminal."""
    return "\n".join(["In percent, as the mean ± sd over seeds:", means.to_string(), *notes, f"report: {report}"])


def _latex_text(text: Any) -> str:
    escaped = "".join(_LATEX.get(each, " " if each < " " or each == "\x7f" else each) for each in str(text))
    # At the start of a row, these would be arguments of the line break or the rule before it.
    return "{}" + escaped if re.match(r"\s*[\[*]", escaped) else escaped


def _latex(table: Table) -> str:
    style = table.cells.style.format(_latex_text).format_index(_latex_text, 0).format_index(_latex_text, 1)
    caption = _latex_text(f"{table.title.partition('. ')[2] or table.title}. {table.caption}")
    options = {"hrules": True, "multicol_align": "c", "multirow_align": "naive"}
    return "% Needs \\usepackage{booktabs}\n" + style.to_latex(caption=caption, label=f"tab:{table.name}", **options)


def write_page(folder: Path, parts: Sequence[Table | Picture], **context: Any) -> Path:
    """`context` fills the head of `page.html`. All of it is escaped."""
    sections = []
    for part in parts:
        section = {"name": part.name, "title": part.title, "caption": part.caption}
        if isinstance(part, Table):
            write_text(folder / "tables" / f"{part.name}.tex", _latex(part))
            section["table"] = part.cells.to_html(border=0, index_names=False)
        else:
            section["png"] = base64.b64encode(plotting.save(part.figure, folder / "figures" / part.name)).decode()
        sections.append(section)
    write_text(folder / "report.html", render("page.html", sections=sections, **context))
    return folder / "report.html"
