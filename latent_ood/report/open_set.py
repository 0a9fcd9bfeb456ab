"""The open-set study's report."""

import math
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from latent_ood.data import ucmerced as paper
from latent_ood.data.photos import class_key
from latent_ood.report import estimates, findings, plotting
from latent_ood.report import open_set_figures as figures
from latent_ood.report.cells import MISSING, Better, Headline, Table, best, cell, frame, mean_cell
from latent_ood.report.findings import level, listed, percent, quoted
from latent_ood.report.page import SPREAD, write_page
from latent_ood.report.saved import Saved
from latent_ood.verdict.sentences import count

_TITLES = {"dpn": "dpn (trains on OOD classes)", "best_ensemble": "best, an ensemble of its seeds"}
_OTHERS: dict[str, tuple[str, Better]] = {
    "AUPR, known positive": ("aupr_in", max),
    "AUPR, unknown positive": ("aupr_out", max),
    "Unknown accepted at 95% of known": ("fpr95_id_positive", min),
    "Known flagged at 95% of unknown": ("fpr95_ood_positive", min),
}


def _title(method: str) -> str:
    return _TITLES.get(method, method)


def _is_dpn(method: str) -> bool:
    return method.rpartition("@")[2] == "dpn"


def _uses_dpn(saved: Saved) -> bool:
    return any(map(_is_dpn, saved.detectors))


def _paper_setting(saved: Saved) -> str | None:
    """The paper's figures apply only to its own classes, with all their images."""
    data = saved.config["data"]
    for name, classes in paper.SETTINGS.items():
        parts = classes if _uses_dpn(saved) else ("known", "unknown")
        if data["part"] == "all" and all(
            set(map(class_key, data[part])) == set(classes[part].split()) for part in parts
        ):
            return name
    return None


def _paper_figures(saved: Saved, metric: str) -> dict[str, float]:
    """In percent, by method."""
    return paper.FIGURES.get(_paper_setting(saved) or "", {}).get(metric, {})


def _by_method(saved: Saved, metric: str, dataset: str = "test") -> dict[str, pd.Series]:
    return {method: saved.values(metric, dataset, method=method) for method in saved.detectors}


def _interval(saved: Saved, metric: str, method: str, over: str = "images") -> tuple[float, float]:
    low, high = (saved.values(f"{metric}_{over}_{end}", "test", method=method).max() for end in ("low", "high"))
    return low, high


def _in_percent(interval: tuple[float, float], digits: int) -> str:
    return MISSING if math.isnan(interval[0]) else " to ".join(f"{100 * end:.{digits}f}" for end in interval)


def found(saved: Saved) -> Iterator[str]:
    aurocs = _by_method(saved, "auroc")
    yield from findings.ranking("In telling unknown images from known ones", aurocs, "AUROC")
    leader = findings.leaders(aurocs)[0]
    low, high = _interval(saved, "auroc", leader)
    text = f"Over test images, the 95% interval of {quoted(leader)} is {percent(low)} to {percent(high)}."
    if close := [x for x in aurocs if x != leader and _interval(saved, "auroc", x)[1] >= low]:
        text += f" That overlaps the interval{'s' * (len(close) > 1)} of {listed(map(quoted, close))}."
    yield text
    flagged = {method: seeds.mean() for method, seeds in _by_method(saved, "outlier_rate", "unknown").items()}
    yield f"At {level(saved.results.alpha.max())}, the share of unknown images flagged is {findings.span(flagged)}."
    accuracies = {method: seeds.mean() for method, seeds in _by_method(saved, "accuracy").items()}
    yield f"Accuracy on the known classes is {findings.span(accuracies)}."
    yield from estimates.found_under_shifts(saved)


def odd(saved: Saved) -> Iterator[str]:
    aurocs, accuracies = _by_method(saved, "auroc"), _by_method(saved, "accuracy")
    yield from findings.on_seeds(saved, aurocs)
    for method in {tuple(seeds): method for method, seeds in reversed(accuracies.items())}.values():  # one a network
        yield from findings.on_training(accuracies[method], "the known classes", f" of the network of {quoted(method)}")
    yield from findings.below_chance(saved, {(method, "unknown"): seeds for method, seeds in aurocs.items()}, "test")
    if (alpha := saved.results.alpha.max()) > saved.config["analysis"]["alpha"] + 1e-9:
        yield (
            f"The thresholds are at {level(alpha)}, not the {level(saved.config['analysis']['alpha'])} that was asked "
            f"for. The {saved.summary['sizes']['test']} known test images that set them are too few for that."
        )
    if exposed := [method for method in findings.leaders(aurocs) if _is_dpn(method) and len(aurocs) > 1]:
        yield f"The network of {listed(map(quoted, exposed))} trains on images of other OOD classes, an advantage."
    theirs = {x: figure / 100 for x, figure in _paper_figures(saved, "auroc").items() if x in aurocs}
    intervals = {method: _interval(saved, "auroc", method) for method in theirs}
    if apart := [x for x, (low, high) in intervals.items() if not low <= theirs[x] <= high]:
        cases = listed(f"{quoted(x)} ({percent(theirs[x], 2)}, against {percent(aurocs[x].mean(), 2)})" for x in apart)
        yield (
            f"The paper's AUROC is outside this run's interval over test images for {cases}. "
            "The paper gives no training recipe, so this run is no exact repeat of it."
        )


def _table(saved: Saved, metric: str, name: str, title: str, caption: str) -> Table:
    theirs, rows = _paper_figures(saved, metric), {}
    for method in [*saved.detectors, "best_ensemble"]:
        if len(seeds := saved.values(metric, "test", method=method)):
            row = {"mean ± sd": mean_cell(seeds, 2)} | {
                heading: _in_percent(_interval(saved, metric, method, over), 2)
                for over, heading in (("seeds", "95% over seeds"), ("images", "95% over test images"))
            }
            rows[_title(method)] = row | ({"the paper's": cell(theirs.get(method), ".2f")} if theirs else {})
    cells = frame(rows)
    return Table(name, title, caption, cells, best(cells, map(_title, saved.detectors), ["mean ± sd"], max))


def _other_metrics(saved: Saved) -> Table:
    columns = {x: (_by_method(saved, metric), better) for x, (metric, better) in _OTHERS.items()}
    columns["Unknown flagged at α"] = _by_method(saved, "outlier_rate", "unknown"), max
    cells = frame({_title(x): {y: mean_cell(own[x]) for y, (own, _) in columns.items()} for x in saved.detectors})
    bold = [place for heading, (_, better) in columns.items() for place in best(cells, cells.index, [heading], better)]
    caption = (
        f"{SPREAD} Bold marks the highest AUPR, the lowest FPR95, and the most flagged at "
        f"{level(saved.results.alpha.max())}. That threshold is from the known test images."
    )
    return Table("metrics", "AUPR and FPR95", caption, cells, bold)


def _other_intervals(saved: Saved) -> Table:
    rows = {
        _title(method): {x: _in_percent(_interval(saved, metric, method), 1) for x, (metric, _) in _OTHERS.items()}
        for method in saved.detectors
    }
    caption = "In percent. Each is a 95% bootstrap interval of the seeds' mean."
    return Table("metrics_intervals", "AUPR and FPR95 over test images", caption, frame(rows))


def headline(saved: Saved) -> Headline:
    columns = {"AUROC": "auroc", "accuracy": "accuracy"}
    return {
        (method, column): saved.values(metric, "test", method=method)
        for method in saved.detectors
        for column, metric in columns.items()
    }


@plotting.paper_style()
def write_report(folder: Path) -> Path:
    saved = Saved(folder)
    config, sizes, setting, arrays = saved.config, saved.summary["sizes"], _paper_setting(saved), saved.arrays("scores")
    data, model = config["data"], config["model"]
    notes = [
        f"Known classes ({sizes['train']} training and {sizes['test']} test images): {', '.join(data['known'])}.",
        f"Unknown classes ({sizes['unknown']} test images): {', '.join(data['unknown'])}.",
    ]
    if _uses_dpn(saved):
        notes.append(
            f"OOD classes that dpn alone trains on ({sizes['outliers']} images): {', '.join(data['outliers'])}."
        )
    if "best" in saved.summary["methods"]:
        notes.append(
            f"best is the layered_knn detector on {', '.join(config['analysis']['layers'])}. It sees no OOD data."
        )
    if saved.summary["lossy"] and setting:
        notes.append("These images are JPEGs. UC Merced's originals, which the paper used, are TIFFs.")
    intervals = (
        "The interval over seeds is Student's, on these test images. The interval over test images is a bootstrap of "
        "the seeds' mean. Bold marks the highest of the single models."
    )
    start = "from scratch" if model["weights"] == "none" else f"pretrained, with {model['frozen_blocks']} blocks frozen"
    return write_page(
        folder,
        [
            _table(
                saved, "auroc", "table2", "Table 2. AUROC", f"Unknown against known images, in percent. {intervals}"
            ),
            _table(
                saved,
                "accuracy",
                "accuracy",
                "Accuracy",
                "On known classes, in percent. Over test images it is Wilson's interval. Bold marks the highest.",
            ),
            _other_metrics(saved),
            _other_intervals(saved),
            figures.roc_curves(saved, arrays),
            figures.histograms(saved, arrays),
            figures.latent_space(saved, arrays),
            figures.worst_images(saved, arrays),
            *estimates.under_shifts(saved),
        ],
        title="Open-set detection" + (f": UC Merced, Setting {setting}" if setting else ""),
        subtitle=(
            f"{saved.training} ({start}), with {count(model['views'], 'view')} of each image. "
            "After Saha et al., “Compact feature representation for unsupervised OOD detection”."
        ),
        banner="This run uses the development part of the images only." if data["part"] == "development" else "",
        found=list(found(saved)),
        odd=list(odd(saved)),
        notes=notes + saved.summary["notes"],
        facts=saved.facts(),
    )
