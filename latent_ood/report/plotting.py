"""The one door to matplotlib. It avoids pyplot, so no display is involved, and it leaves the user's settings alone.

A figure is drawn at the size at which a paper prints it, so that its type keeps its size there.
"""

import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from latent_ood.files import replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLUMN, PAGE = 3.25, 6.75  # inches: one column of a two-column paper, and both
DPI = 300
# Okabe and Ito's, for colour-blind readers, less the yellow that is too pale on white.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
# The cues that survive a grey print. Their numbers share no factor with the colours', so pairs repeat late.
_MARKERS = "os^vDPX<"
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.2, 1, 1.2)), (0, (2, 2.5)))
_LETTERS_AN_INCH = 16  # of 7-point type
_SETTINGS = {
    "pdf.fonttype": 42,  # TrueType. Publishers refuse Type 3, the default.
    "savefig.dpi": DPI,
    "text.parse_math": False,  # a dollar sign in a class or file name is just that
    "font.size": 7,
    **dict.fromkeys(("axes.labelsize", "figure.labelsize"), 8),
    "axes.titlesize": 7,
    "axes.titlepad": 4,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    **dict.fromkeys(("axes.linewidth", "grid.linewidth", "xtick.major.width", "ytick.major.width"), 0.6),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size", "xtick.major.pad", "ytick.major.pad"), 2.5),
    "grid.color": "0.9",
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "lines.markeredgewidth": 0.7,
    "legend.frameon": False,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.2,
    "legend.borderpad": 0.1,
}


@contextmanager
def paper_style() -> Iterator[None]:
    """Figures are made and saved inside it. It also serves as a decorator."""
    from matplotlib import style

    with style.context(["default", _SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables have such a name in full
        yield


def grid(rows: int, columns: int, width: float, height: float, **options: Any) -> tuple["Figure", Any]:
    """A figure of that many inches, and its [rows, columns] axes."""
    from matplotlib.figure import Figure

    figure = Figure((width, height))
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def panels(titles: Sequence[str], most_across: int = 4) -> tuple["Figure", list["Axes"]]:
    """A titled axis for each, in rows that are as even as can be."""
    rows = math.ceil(len(titles) / most_across)
    columns = math.ceil(len(titles) / rows)
    width = COLUMN if columns == 1 else PAGE
    figure, axes = grid(rows, columns, width, (1.4 if columns > 2 else 1.7) * rows + 0.7)
    for axis, title in zip(axes.flat, titles, strict=False):
        axis.set_title(fitted(title, width / columns - 0.3, lines=2), y=1)  # a given height spares a search for one
        axis.locator_params(nbins=4, steps=[1, 2, 5, 10])
    for axis in axes.flat[len(titles) :]:
        axis.remove()
    return figure, list(axes.flat[: len(titles)])


def fitted(text: str, inches: float, lines: int = 1) -> str:
    """Wrapped to that width. What is too long loses its middle, since names often differ only at an end."""
    letters, kept = int(inches * _LETTERS_AN_INCH), text
    if lines > 1 and len(text) > letters:  # after a comma, or else into even lines
        halves = [part.strip() for part in text.replace(", ", ",\n", 1).splitlines()]
        for wrapped in (halves, textwrap.wrap(text, len(text) * 2 // 3, break_long_words=False)):
            if len(wrapped) == 2 and max(map(len, wrapped)) <= letters:
                return "\n".join(wrapped)
    for half in range(letters * lines // 2, 0, -1):
        if len(wrapped := textwrap.wrap(kept, letters)) <= lines:
            break
        kept = f"{text[:half]}…{text[-half:]}"
    return "\n".join(wrapped)


def name_rows(axis: "Axes", names: Sequence[str], inches: float) -> None:
    """Row 0 is at the top."""
    axis.set_yticks(range(len(names)), [fitted(name, inches) for name in names])
    axis.set_ylim(len(names) - 0.4, -0.6)


def within_percent(limits: tuple[float, float]) -> tuple[float, float]:
    """An axis's limits, past 0 or 100 by no more than a marker needs. Points that are all at 0 get a whole percent."""
    low, high = min(max(limits[0], 0), 99), max(min(limits[1], 100), 1)
    room = 0.08 * (high - low)
    return max(min(limits[0], low), -room), min(max(limits[1], high), 100 + room)


def color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def line(index: int) -> dict[str, Any]:
    return {"color": color(index), "linestyle": _DASHES[index % len(_DASHES)]}


def points(index: int) -> dict[str, Any]:
    return {"color": color(index), "marker": _MARKERS[index % len(_MARKERS)], "linestyle": "none"}


def legend(figure: "Figure", handles: Mapping[str, Any]) -> None:
    """Above the axes, in as many columns as fit. The figure grows by its further rows."""
    names = [fitted(name, 2.4) for name in handles]
    each = 0.45 + max(map(len, names)) / _LETTERS_AN_INCH
    rows = math.ceil(len(names) / max(int(figure.get_figwidth() / each), 1))
    figure.set_figheight(figure.get_figheight() + 0.15 * (rows - 1))
    # Named afterwards, since matplotlib would drop a name that starts with an underscore.
    box = figure.legend(
        handles.values(), ["x"] * len(names), loc="outside upper center", ncols=math.ceil(len(names) / rows)
    )
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set_text(name)


def save(figure: "Figure", stem: Path) -> bytes:
    """Writes a PDF and a PNG, and returns the PNG."""
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    ConstrainedLayoutEngine().execute(figure)  # once: a figure that keeps an engine is drawn twice for each file
    with replacing(stem.with_suffix(".pdf")) as partial:
        figure.savefig(partial, metadata={"CreationDate": None})
    with replacing(stem.with_suffix(".png")) as partial:
        figure.savefig(partial)
    return stem.with_suffix(".png").read_bytes()
