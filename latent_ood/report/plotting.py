"""The one door to matplotlib. It avoids pyplot, so no display or global state is involved."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from latent_ood.files import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Okabe and Ito's, for colour-blind readers
MARKERS = "os^vDP"


def grid(rows: int, columns: int, width: float, height: float) -> tuple["Figure", Any]:
    """A figure of that many inches, and its [rows, columns] axes."""
    from matplotlib.figure import Figure

    figure = Figure((width, height), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False)
    for axis in axes.flat:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def panels(titles: Sequence[str]) -> tuple["Figure", list[Any]]:
    """A titled axis for each, in rows."""
    columns = min(len(titles), 2 if len(titles) <= 4 else 3)
    rows = math.ceil(len(titles) / columns)
    figure, axes = grid(rows, columns, max(5.5, 3.5 * columns), 2.6 * rows + 0.6)
    for axis, title in zip(axes.flat, titles, strict=False):
        axis.set_title(title, fontsize=10)
    for axis in axes.flat[len(titles) :]:
        axis.remove()
    return figure, list(axes.flat[: len(titles)])


def color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def line(index: int) -> dict[str, str]:
    return {"color": color(index), "linestyle": ("-", "--", ":")[index // len(COLORS) % 3]}


def save(figure: "Figure", stem: Path) -> bytes:
    """Writes a PNG and a PDF, and returns the PNG."""
    from matplotlib.text import Text

    for text in figure.findobj(Text):
        text.set_parse_math(False)  # a dollar sign in a class or file name is just that
    for suffix in (".pdf", ".png"):
        with replacing(stem.with_suffix(suffix)) as partial, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables have such a name in full
            figure.savefig(partial, dpi=120, bbox_inches="tight")
        figure.set_layout_engine("none")  # the first drawing settled the layout
    return stem.with_suffix(".png").read_bytes()
