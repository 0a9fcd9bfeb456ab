"""The open-set study's report."""

from pathlib import Path

from latent_ood.data import ucmerced as paper
from latent_ood.data.photos import class_key
from latent_ood.report import estimates
from latent_ood.report import open_set_figures as figures
from latent_ood.report.page import Headline, Table, cell, counted, frame, write_page
from latent_ood.report.saved import Saved

_TITLES = {"dpn": "dpn (trains on OOD classes)", "best_ensemble": "best, an ensemble of its seeds"}


def _uses_dpn(saved: Saved) -> bool:
    return any(name.rpartition("@")[2] == "dpn" for name in saved.summary["methods"])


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


def _table(saved: Saved, metric: str, name: str, title: str, caption: str) -> Table:
    def percent(suffix: str, method: str) -> str:
        return cell(100 * saved.values(metric + suffix, "test", method=method).max(), ".2f")

    theirs, rows = paper.FIGURES.get(_paper_setting(saved) or "", {}).get(metric), {}
    for method in [*saved.summary["methods"], "best_ensemble"]:
        if percent("_mean", method) == "–":
            continue
        row = {"mean": percent("_mean", method)}
        for source, heading in (("seeds", "95% over seeds"), ("images", "95% over test images")):
            low, high = (percent(f"_{source}_{end}", method) for end in ("low", "high"))
            row[heading] = low if low == "–" else f"{low} to {high}"
        rows[_TITLES.get(method, method)] = row | ({"the paper's": cell(theirs.get(method), ".2f")} if theirs else {})
    return Table(name, title, caption, frame(rows))


def _other_metrics(saved: Saved) -> Table:
    headings = {
        "aupr_in": "AUPR, known positive",
        "aupr_out": "AUPR, unknown positive",
        "fpr95_id_positive": "unknown accepted at 95% of known",
        "fpr95_ood_positive": "known flagged at 95% of unknown",
    }

    def text(metric: str, method: str) -> str:
        parts = (
            100 * saved.values(f"{metric}_{x}", "test", method=method).max()
            for x in ("mean", "images_low", "images_high")
        )
        return "{:.1f} ({:.1f} to {:.1f})".format(*parts)

    flagged = f"unknown flagged at α = {saved.results.alpha.max():.2g}"
    rows = {
        _TITLES.get(method, method): {heading: text(metric, method) for metric, heading in headings.items()}
        | {flagged: f"{100 * saved.values('outlier_rate', 'unknown', method=method).mean():.1f}"}
        for method in saved.summary["methods"]
    }
    caption = "In percent, with 95% intervals over test images. The last column's threshold is from the known ones."
    return Table("metrics", "AUPR and FPR95", caption, frame(rows))


def headline(saved: Saved) -> Headline:
    columns = {"AUROC": "auroc", "accuracy": "accuracy"}
    return {
        (method, column): saved.values(metric, "test", method=method)
        for method in saved.detectors
        for column, metric in columns.items()
    }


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
        "the seeds' mean."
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
                "On known classes, in percent. Over test images it is Wilson's interval.",
            ),
            _other_metrics(saved),
            figures.roc_curves(saved, arrays),
            figures.histograms(saved, arrays),
            figures.latent_space(saved, arrays),
            figures.worst_images(saved, arrays),
            *estimates.under_shifts(saved),
        ],
        title="Open-set detection" + (f": UC Merced, Setting {setting}" if setting else ""),
        subtitle=(
            f"{saved.training} ({start}), with {counted(model['views'], 'view')} of each image. "
            "After Saha et al., “Compact feature representation for unsupervised OOD detection”."
        ),
        banner="This run uses the development part of the images only." if data["part"] == "development" else "",
        notes=notes + saved.summary["notes"],
        facts=saved.facts(),
    )
