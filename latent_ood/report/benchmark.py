"""The benchmark's report: every detector against each OOD set, as papers print it."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from latent_ood.report import estimates, findings, plotting
from latent_ood.report.cells import Better, Headline, Table, best, mean_cell, mean_table
from latent_ood.report.findings import level, listed, percent, quoted
from latent_ood.report.page import SPREAD, Picture, write_page
from latent_ood.report.saved import Saved
from latent_ood.verdict.sentences import count

Metrics = dict[str, tuple[str, Better]]  # by heading, the name in results.csv and which way is better

_MAIN: Metrics = {"AUROC": ("auroc", max), "FPR95": ("fpr95_ood_positive", min)}
_OTHERS: Metrics = {
    "FPR95, ID positive": ("fpr95_id_positive", min),
    "AUPR in": ("aupr_in", max),
    "AUPR out": ("aupr_out", max),
}


def _groups(saved: Saved) -> dict[str, list[str]]:
    """Those that have a set, with the sets that are present."""
    present = {group: list(filter(members.get, members)) for group, members in saved.summary["groups"].items()}
    return {group: names for group, names in present.items() if names}


def _sets(saved: Saved) -> list[str]:
    return [name for names in _groups(saved).values() for name in names]


def _columns(saved: Saved) -> Iterator[tuple[str, str]]:
    """Each set and each group's mean, with its heading. A mean that lacks sets says so."""
    for group, present in _groups(saved).items():
        yield from zip(present, present, strict=True)
        total = len(saved.summary["groups"][group])
        yield group, f"{group} mean" if len(present) == total else f"{group}, {len(present)} of {total} sets"


def _by_method(saved: Saved, metric: str, name: str) -> dict[str, pd.Series]:
    return {method: saved.values(metric, name, method=method) for method in saved.detectors}


def headline(saved: Saved) -> Headline:
    means = [(name, heading) for name, heading in _columns(saved) if name in saved.summary["groups"]]
    figures = {}
    for method in saved.detectors:
        for (name, heading), (title, (metric, _)) in product(means, _MAIN.items()):
            figures[method, f"{title}, {heading}"] = saved.values(metric, name, method=method)
        figures[method, "accuracy"] = saved.values("accuracy", "test")
    return figures


def found(saved: Saved) -> Iterator[str]:
    yield f"Accuracy on the test set is {percent(saved.values('accuracy', 'test').mean())}."
    for group, names in _groups(saved).items():
        opening = f"On the {group} set{'s' * (len(names) > 1)} {listed(map(quoted, names))}"
        yield from findings.ranking(opening, _by_method(saved, "auroc", group), "AUROC")
    if len(names := _sets(saved)) > 1:
        tops = {name: max(x.mean() for x in _by_method(saved, "auroc", name).values()) for name in names}
        yield f"The highest AUROC that any detector reaches on a set is {findings.span(tops)}."
    rates = {method: seeds.mean() for method, seeds in _by_method(saved, "outlier_rate", "test").items()}
    yield f"At {level(saved.config['analysis']['alpha'])}, the share of test images flagged is {findings.span(rates)}."
    yield from estimates.found_under_shifts(saved)


def odd(saved: Saved) -> Iterator[str]:
    flagged, groups = _by_method(saved, "outlier_rate", "test"), _groups(saved)
    yield from findings.on_seeds(saved, flagged)
    yield from findings.on_training(saved.values("accuracy", "test"), "the test set")
    aurocs = {(x, name): seeds for name in _sets(saved) for x, seeds in _by_method(saved, "auroc", name).items()}
    yield from findings.below_chance(saved, aurocs, "test")
    yield from findings.false_alarms(saved, {x: seeds.mean() for x, seeds in flagged.items()}, "test", "validation")
    for group in groups:
        by_auroc, by_fpr = (findings.leaders(_by_method(saved, x, group), better) for x, better in _MAIN.values())
        if not set(by_auroc) & set(by_fpr):
            yield (
                f"On the {group} {'sets' if len(groups[group]) > 1 else 'set'}, the lowest FPR95 is that of "
                f"{listed(map(quoted, by_fpr))}, not of {listed(map(quoted, by_auroc))}. "
                "AUROC weighs every threshold, and FPR95 only one."
            )
    if {"near", "far"} <= set(groups):
        near, far = (_by_method(saved, "auroc", group) for group in ("near", "far"))
        if backwards := [x for x in near if round(far[x].mean(), 4) < round(near[x].mean(), 4)]:
            yield (
                f"Far sets should be the easier ones, but their AUROC is below the near sets' for "
                f"{len(backwards)} of {count(len(near), 'detector')}: {listed(map(quoted, backwards))}."
            )


def _table(saved: Saved, name: str, title: str, caption: str, metrics: Metrics) -> Table:
    cells = mean_table(
        {
            (method, (group, heading)): saved.values(metric, dataset, method=method)
            for method in saved.detectors
            for group, (metric, _) in metrics.items()
            for dataset, heading in _columns(saved)
        }
    )
    bold = [place for column in cells for place in best(cells, cells.index, [column], metrics[column[0]][1])]
    return Table(name, title, f"{SPREAD} {caption}", cells, bold)


def _detection(saved: Saved) -> Table:
    accuracy = mean_cell(saved.values("accuracy", "test"), 2)
    caption = (
        "Bold marks the highest AUROC and the lowest FPR95. Each OOD set is told from the test set, on which accuracy "
        f"is {accuracy}. FPR95 is OpenOOD's: the share of test images that are flagged where 95% of the OOD ones are. "
        "A group's mean weighs its sets equally."
    )
    return _table(saved, "benchmark", "Detection", caption, _MAIN)


def _other_metrics(saved: Saved) -> Table:
    caption = (
        "Bold marks the lowest FPR95 and the highest AUPR. This FPR95 is the share of OOD images that are accepted "
        "where 95% of the test images are."
    )
    return _table(saved, "metrics", "Other metrics", caption, _OTHERS)


def _flagged(saved: Saved) -> Table:
    columns = {("False alarms", "test"): "test"} | {("OOD images", name): name for name in _sets(saved)}
    cells = mean_table(
        {
            (x, key): saved.values("outlier_rate", name, method=x)
            for x in saved.detectors
            for key, name in columns.items()
        }
    )
    bold = [place for column in list(cells)[1:] for place in best(cells, cells.index, [column], max)]
    caption = f"{SPREAD} The conformal threshold is from the validation set. Bold marks the most OOD images flagged."
    return Table("flagged", f"Flagged at {level(saved.config['analysis']['alpha'])}", caption, cells, bold)


def _aurocs(saved: Saved) -> Picture:
    groups, sets, handles = _groups(saved), _sets(saved), {}
    overall = {x: np.mean([saved.values("auroc", g, method=x).mean() for g in groups]) for x in saved.detectors}
    methods = sorted(overall, key=overall.__getitem__, reverse=True)
    width = plotting.PAGE if len(groups) > 1 else plotting.COLUMN
    figure, [axes] = plotting.grid(1, len(groups), width, 0.9 + 0.165 * len(methods), sharex=True, sharey=True)
    for axis, (group, names) in zip(axes, groups.items(), strict=True):
        for number, name in enumerate(names):
            seeds = [100 * saved.values("auroc", name, method=method) for method in methods]
            rows = np.arange(len(methods)) + 0.5 * ((number + 0.5) / len(names) - 0.5)  # so that none hides another
            means, spreads = [x.mean() for x in seeds], [x.std() for x in seeds]
            bars = axis.errorbar(means, rows, xerr=spreads, elinewidth=0.7, **plotting.points(sets.index(name)))
            handles[name] = bars.lines[0]
        axis.set_xlabel(f"AUROC on {group} OOD sets (%)")
        axis.grid()
        axis.tick_params(left=False)
    left, right = axes[0].set_xlim(plotting.within_percent(axes[0].get_xlim()))
    for axis in axes if left < 50 < right else ():
        axis.axvline(50, color="0.4", linewidth=0.6, linestyle=":")
    plotting.name_rows(axes[0], methods, 1.5)
    plotting.legend(figure, handles)
    caption = "The mean ± sd over seeds, with the best detector on average at the top. A guess scores 50%."
    return Picture("auroc", "AUROC by set", caption, figure)


@plotting.paper_style()
def write_report(folder: Path) -> Path:
    saved = Saved(folder)
    sizes = ", ".join(map(saved.title_and_size, saved.summary["sets"]))
    return write_page(
        folder,
        [_aurocs(saved), _detection(saved), _flagged(saved), _other_metrics(saved), *estimates.under_shifts(saved)],
        title="Detectors against near and far OOD sets",
        subtitle=f"{saved.training}. Detectors are fitted on the training set, and see no OOD data.",
        banner=saved.summary["caveat"],
        found=list(found(saved)),
        odd=list(odd(saved)),
        notes=[f"Sets, with their numbers of images: {sizes}.", *saved.summary["notes"]],
        facts=saved.facts(),
    )
