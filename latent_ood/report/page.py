"""A self-contained HTML report, with each table also as LaTeX and each figure as files."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from latent_ood.files import write_text
from latent_ood.report import latex, plotting
from latent_ood.report.cells import Headline as Headline
from latent_ood.report.cells import Table, blocks
from latent_ood.report.cells import mean_table as mean_table
from latent_ood.report.templates import render

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SPREAD = "In percent, as the mean ± sd over seeds."


class Picture(NamedTuple):
    name: str
    title: str
    caption: str
    figure: "Figure"


def as_text(means: pd.DataFrame, notes: Sequence[str], report: Path) -> str:
    """For a terminal."""
    return "\n".join(["In percent, as the mean ± sd over seeds:", means.to_string(), *notes, f"report: {report}"])


def write_page(folder: Path, parts: Sequence[Table | Picture], **context: Any) -> Path:
    """`context` fills the head of `page.html`. All of it is escaped."""
    sections = []
    for part in parts:
        section: dict[str, Any] = {"name": part.name, "title": part.title, "caption": part.caption}
        if isinstance(part, Table):
            write_text(folder / "tables" / f"{part.name}.tex", latex.source(part))
            section["blocks"] = blocks(part)
        else:
            section["png"] = base64.b64encode(plotting.save(part.figure, folder / "figures" / part.name)).decode()
            section["inches"] = part.figure.get_figwidth()
        sections.append(section)
    write_text(folder / "report.html", render("page.html", sections=sections, **context))
    return folder / "report.html"
