"""A sweep's table and plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from latent_ood.report import plotting
from latent_ood.report.page import Headline, Picture, Table, as_text, mean_table, write_page
from latent_ood.report.saved import Saved

Points = Sequence[tuple[Mapping[str, str], Headline]]  # the swept keys' values, and the study's results there


def write_sweep(folder: Path, points: Points, notes: list[str], last: Saved) -> str:
    """Returns what the command prints."""
    keys = list(points[0][0])
    cells = mean_table(
        {
            ((*(f"{key}={value}" for key, value in values.items()), row), column): seeds
            for values, headline in points
            for (row, column), seeds in headline.items()
        }
    )
    report = write_page(
        folder,
        [Table("sweep", "Results", "In percent, as the mean ± sd over seeds.", cells), _plot(points)],
        title=f"A sweep over {' and '.join(keys)}",
        subtitle="Each point's folder has its own report. A value that is chosen on test sets flatters them.",
        banner=last.summary.get("caveat", ""),
        notes=notes,
        facts={key: value for key, value in last.facts().items() if key not in keys},
    )
    return as_text(cells, [*notes, last.summary.get("caveat", "")], report)


def _plot(points: Points) -> Picture:
    rows, columns = (list(dict.fromkeys(cell[side] for _, each in points for cell in each)) for side in (0, 1))
    ticks = ["\n".join(values.values()) for values, _ in points]
    figure, axes = plotting.panels(columns)
    lines = {}
    for axis, column in zip(axes, columns, strict=True):
        for number, row in enumerate(rows):
            seeds = 100 * pd.DataFrame([each.get((row, column), pd.Series(dtype=float)) for _, each in points])
            style = plotting.line(number) | {"marker": "o", "markersize": 3, "linewidth": 1, "capsize": 2}
            lines[row] = axis.errorbar(range(len(points)), seeds.mean(axis=1), seeds.std(axis=1), **style)
        axis.set_xticks(range(len(points)), ticks, fontsize=8)
    figure.supxlabel(", ".join(points[0][0]), fontsize=11)
    figure.supylabel("Percent", fontsize=11)
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=3, frameon=False, fontsize=8)
    return Picture("sweep", "The same, as a plot", "Means over seeds, with one standard deviation.", figure)


def plot_sigma_search(folder: Path, accuracies: pd.Series, title: str) -> None:
    """`accuracies` has each seed's, indexed by σ."""
    means = accuracies.groupby("sigma").mean()
    figure, [[axis]] = plotting.grid(1, 1, 6.5, 4)
    axis.plot(means.index, means, color=plotting.COLORS[0], label="mean")
    axis.scatter(accuracies.index, accuracies, s=16, color=plotting.COLORS[1], label="one seed", zorder=3)
    axis.axvline(means.idxmax(), color="grey", linestyle=":", label=f"best: σ = {means.idxmax():g}")
    axis.set(xlabel="Training noise σ", ylabel="Mean class accuracy", title=title)
    axis.legend(frameon=False)
    plotting.save(figure, folder / "sigma_search")
