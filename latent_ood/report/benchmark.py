"""The benchmark's report: every detector against each OOD set, as papers print it."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

from latent_ood.report import estimates, plotting
from latent_ood.report.page import Headline, Picture, Table, mean_table, write_page
from latent_ood.report.saved import Saved

_MAIN = {"AUROC": "auroc", "FPR95": "fpr95_ood_positive"}
_OTHERS = {"FPR95, ID positive": "fpr95_id_positive", "AUPR in": "aupr_in", "AUPR out": "aupr_out"}
_SPREAD = "In percent, as the mean ± sd over seeds."


def _columns(saved: Saved) -> Iterator[tuple[str, str]]:
    """Each set and each group's mean, with its heading. A mean that lacks sets says so."""
    for group, members in saved.summary["groups"].items():
        present = [name for name in members if members[name]]
        yield from zip(present, present, strict=True)
        if present:
            yield group, f"{group} mean" if all(members.values()) else f"{group}, {len(present)} of {len(members)} sets"


def _figures(saved: Saved, metrics: dict[str, str]) -> Headline:
    return {
        (method, (heading, title)): saved.values(metric, name, method=method)
        for method in saved.detectors
        for name, heading in _columns(saved)
        for title, metric in metrics.items()
    }


def headline(saved: Saved) -> Headline:
    means = [(name, heading) for name, heading in _columns(saved) if name in saved.summary["groups"]]
    figures = {}
    for method in saved.detectors:
        for (name, heading), (title, metric) in product(means, _MAIN.items()):
            figures[method, f"{title}, {heading}"] = saved.values(metric, name, method=method)
        figures[method, "accuracy"] = saved.values("accuracy", "test")
    return figures


def _main_table(saved: Saved) -> Table:
    accuracy = {(method, ("test", "accuracy")): saved.values("accuracy", "test") for method in saved.detectors}
    caption = (
        f"{_SPREAD} Each OOD set is told from the test set. FPR95 is OpenOOD's: the share of test images that are "
        "flagged where 95% of the OOD ones are. A group's mean weighs its sets equally."
    )
    return Table("benchmark", "Detection", caption, mean_table({**_figures(saved, _MAIN), **accuracy}))


def _flagged(saved: Saved) -> Table:
    names = ["test", *(name for name, _ in _columns(saved))]
    rates = {(x, name): saved.values("outlier_rate", name, method=x) for x in saved.detectors for name in names}
    caption = f"{_SPREAD} The conformal threshold is from the validation set. The first column is the false alarms."
    return Table("flagged", f"Flagged at α = {saved.config['analysis']['alpha']:g}", caption, mean_table(rates))


def _aurocs(saved: Saved) -> Picture:
    figure, [[axis]] = plotting.grid(1, 1, 8, 1.2 + 0.3 * len(saved.detectors))
    for number, name in enumerate(name for name, _ in _columns(saved) if name not in saved.summary["groups"]):
        means = [100 * saved.values("auroc", name, method=method).mean() for method in saved.detectors]
        marker = plotting.MARKERS[number % len(plotting.MARKERS)]
        axis.scatter(means, saved.detectors, color=plotting.color(number), marker=marker, label=name, zorder=2)
    axis.set(xlabel="AUROC (%)")
    axis.invert_yaxis()
    axis.grid(axis="y", color="0.9")
    figure.legend(loc="outside right center", frameon=False)
    return Picture("auroc", "AUROC by set", "Means over seeds.", figure)


def write_report(folder: Path) -> Path:
    saved = Saved(folder)
    caption = f"{_SPREAD} This FPR95 is the share of OOD images that are accepted where 95% of the test images are."
    others = Table("metrics", "Other metrics", caption, mean_table(_figures(saved, _OTHERS)))
    sizes = ", ".join(map(saved.title_and_size, saved.summary["sets"]))
    return write_page(
        folder,
        [_main_table(saved), _aurocs(saved), _flagged(saved), others, *estimates.under_shifts(saved)],
        title="Detectors against near and far OOD sets",
        subtitle=f"{saved.training}. Detectors are fitted on the training set, and see no OOD data.",
        banner=saved.summary["caveat"],
        notes=[f"Sets, with their numbers of images: {sizes}.", *saved.summary["notes"]],
        facts=saved.facts(),
    )
