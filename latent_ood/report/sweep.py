"""A sweep's findings, table and plot."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from latent_ood.report import plotting
from latent_ood.report.cells import Better, Headline, Table, best, mean_table
from latent_ood.report.findings import listed, percent, quoted, seeds_separate
from latent_ood.report.page import SPREAD, Picture, as_text, write_page
from latent_ood.report.saved import Saved

Points = Sequence[tuple[Mapping[str, str], Headline]]  # the swept keys' values, and the study's results there
Figures = dict[str, dict[str, dict[str, pd.Series]]]  # by column, row and point

_ON_A_GAP = {
    True: " The seeds confirm that gap.",
    False: " The seeds do not confirm that gap.",
    None: "",
}


def _title(values: Mapping[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())


def _figures(points: Points) -> Figures:
    figures: Figures = {}
    for values, headline in points:
        for (row, column), seeds in headline.items():
            if len(seeds):
                figures.setdefault(column, {}).setdefault(row, {})[_title(values)] = seeds
    return figures


def _better(column: str) -> Better | None:
    """Of the studies' headlines. More outliers are good on one set, and bad on another."""
    return min if column.startswith("FPR95") else None if column.endswith("outliers") else max


def found(points: Points) -> Iterator[str]:
    """For each column, the row that the sweep moves most."""
    figures = _figures(points)
    if all(len(own) == 1 for rows in figures.values() for own in rows.values()):
        yield "Nothing is measured at more than one point, so there is no change to report."
    for column, rows in figures.items():
        means = {row: pd.Series({x: seeds.mean() for x, seeds in own.items()}) for row, own in rows.items()}
        if not (compared := [row for row in rows if len(rows[row]) > 1]):
            lowest, highest = (percent(pick(x.item() for x in means.values()), 2) for pick in (min, max))
            values = lowest if lowest == highest else f"between {lowest} and {highest}"
            yield f"{quoted(column)} is {values}."
            continue
        row = max(compared, key=lambda row: np.ptp(means[row].to_numpy()))
        own, low, high = rows[row], means[row].idxmin(), means[row].idxmax()
        lowest, highest = percent(means[row][low], 2), percent(means[row][high], 2)
        if lowest == highest:
            yield f"{quoted(column)} does not change from point to point."
            continue
        is_shared = all(means[other].equals(means[row]) for other in rows)  # as a network's accuracy is by detectors
        text = f"{quoted(column)} changes{f' most for {quoted(row)},' * (not is_shared)} from {lowest} at {low}"
        # The widest gap is picked from all pairs of points, and the test allows for that.
        pairs = sum(math.comb(len(rows[each]), 2) for each in ([row] if is_shared else compared))
        is_apart = seeds_separate(own[high], own[low], pairs)
        yield f"{text} to {highest} at {high}.{_ON_A_GAP[is_apart]}"


def odd(points: Points) -> Iterator[str]:
    seeds = {_title(values): max(map(len, headline.values())) for values, headline in points}
    if max(seeds.values()) == 1:
        yield "Each point has one seed, so a change cannot be told from the luck of a seed."
    elif fewer := [f"{point} ({number})" for point, number in seeds.items() if number < max(seeds.values())]:
        yield f"Some points have results of fewer than {max(seeds.values())} seeds: {listed(fewer)}."
    below = {
        f"{quoted(row)} at {point} ({column}: {percent(own.mean(), 2)})": own.mean()
        for column, rows in _figures(points).items()
        for row, by_point in rows.items()
        for point, own in by_point.items()
        if column.startswith("AUROC") and round(own.mean(), 4) < 0.5
    }
    if below:
        yield f"The AUROC is below the 50% of a guess for {listed(sorted(below, key=below.__getitem__))}."


@plotting.paper_style()
def write_sweep(folder: Path, points: Points, notes: list[str], last: Saved) -> str:
    """Returns what the command prints. `notes` name the points that have no results."""
    keys = list(points[0][0])
    report = write_page(
        folder,
        [_plot(points), _table(points)],
        title=f"A sweep over {' and '.join(keys)}",
        subtitle="Each point's folder has its own report. A value that is chosen on test sets flatters them.",
        banner=last.summary.get("caveat", ""),
        found=list(found(points)),
        odd=[*notes, *odd(points)],
        facts={key: value for key, value in last.facts().items() if key not in keys},
    )
    cells = mean_table(
        {
            ((*(f"{key}={value}" for key, value in values.items()), row), column): seeds
            for values, headline in points
            for (row, column), seeds in headline.items()
        }
    )
    return as_text(cells, [*notes, last.summary.get("caveat", "")], report)


def _table(points: Points) -> Table:
    """The points of a row stand together, since they are what a sweep compares."""
    figures, rows = _figures(points), dict.fromkeys(row for _, headline in points for row, _ in headline)
    titles = [_title(values) for values, _ in points]
    cells = mean_table(
        {
            ((row, point), column): figures[column][row][point]
            for row in rows
            for point in titles
            for column in figures
            if point in figures[column].get(row, ())
        }
    )
    bold = [
        place
        for column in figures
        if (better := _better(column))
        for row in rows
        for place in best(cells, [(row, point) for point in titles], [column], better)
    ]
    lowest = ", or its lowest FPR95" * any(_better(column) is min for column in figures)
    neither = " A share of outliers has no best." * any(_better(column) is None for column in figures)
    return Table("sweep", "Results", f"{SPREAD} Bold marks each group's highest figure{lowest}.{neither}", cells, bold)


def _plot(points: Points) -> Picture:
    figures, titles = _figures(points), [_title(values) for values, _ in points]
    rows = list(dict.fromkeys(row for own in figures.values() for row in own))
    ticks = [plotting.fitted(", ".join(values.values()) or "none", 1.3) for values, _ in points]
    figure, axes = plotting.panels(list(figures), most_across=3)
    letters, lines, slant = max(map(len, ticks)), {}, dict[str, Any]()
    if len(ticks) * (letters + 1) > 26:  # more than fit under a panel
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        figure.set_figheight(figure.get_figheight() + math.ceil(len(axes) / 3) * 0.04 * letters)
    for axis, by_row in zip(axes, figures.values(), strict=True):
        for row, own in by_row.items():
            seeds, number = [100 * own.get(point, pd.Series(dtype=float)) for point in titles], rows.index(row)
            places = np.arange(len(points)) + 0.2 * ((number + 0.5) / len(rows) - 0.5)  # so that none hides another
            style = {**plotting.points(number), **plotting.line(number), "markersize": 3, "elinewidth": 0.6}
            lines[row] = axis.errorbar(places, [x.mean() for x in seeds], [x.std() for x in seeds], **style).lines[0]
        axis.set_xticks(range(len(points)), ticks, **slant)
        axis.set(xlim=(-0.4, len(points) - 0.6), ylim=plotting.within_percent(axis.get_ylim()))
    figure.supxlabel(plotting.fitted(", ".join(points[0][0]), figure.get_figwidth() - 0.8, lines=2))
    figure.supylabel("Percent")
    plotting.legend(figure, {row: lines[row] for row in rows})
    return Picture("sweep", "The results at each point", "The mean ± sd over seeds.", figure)


@plotting.paper_style()
def plot_sigma_search(folder: Path, accuracies: pd.Series, title: str) -> None:
    """`accuracies` has each seed's, indexed by σ."""
    means = 100 * accuracies.groupby("sigma").mean()
    figure, [[axis]] = plotting.grid(1, 1, plotting.COLUMN, 2.4)
    handles = {
        "mean": axis.plot(means.index, means, **plotting.line(0))[0],
        "one seed": axis.plot(accuracies.index, 100 * accuracies, **plotting.points(1), fillstyle="none")[0],
        f"best: σ = {means.idxmax():g}": axis.axvline(means.idxmax(), color="0.4", linestyle=":"),
    }
    axis.set_ylim(plotting.within_percent(axis.get_ylim()))
    axis.set(xlabel="Training noise σ", ylabel="Mean class accuracy (%)", title=plotting.fitted(title, 2.6))
    plotting.legend(figure, handles)
    plotting.save(figure, folder / "sigma_search")
