"""The shift study's tables. On SAMPLE, the paper's figures stand in columns of their own."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from latent_ood.report import shift_paper as paper
from latent_ood.report.page import Table, cell, frame
from latent_ood.report.saved import Saved

_PAPER = "The paper's"


def _rules(saved: Saved) -> dict[str, str]:
    if "conformal_clean" not in saved.summary["calibration"]:
        return {"algorithm1": "Algorithm 1", "conformal": "Conformal"}
    return {"algorithm1": "Algorithm 1", "conformal": "Conformal, noisy", "conformal_clean": "Conformal, clean"}


def _on_sample(saved: Saved) -> bool:
    return saved.config["data"]["name"] == "sample"


def _paper_cells(
    saved: Saved, headings: Sequence[str], figures: Sequence[float], forms: Sequence[str]
) -> dict[Any, str]:
    if not _on_sample(saved):
        return {}
    return {(_PAPER, heading): format(x, form) for heading, x, form in zip(headings, figures, forms, strict=False)}


def _paper_note(saved: Saved, detail: str = "") -> str:
    return f" The last columns are the paper's figures{detail}." if _on_sample(saved) else ""


def instances(saved: Saved) -> Table:
    accuracy = saved.values("mean_class_accuracy", "validation")
    rows = {
        letter: {("Ours", "seed"): str(seed), ("Ours", "validation accuracy"): f"{accuracy[seed]:.3f}"}
        | _paper_cells(saved, ["validation accuracy"], [paper.INSTANCES[letter]], [".2f"])
        for letter, seed in saved.summary["instances"].items()
    }
    caption = f"The lowest, middle and highest seeds by mean class accuracy on {saved.title('validation')}."
    return Table("instances", "Instances", caption, frame(rows))


def outlier_rates(saved: Saved) -> Table:
    rows = {}
    for name in saved.summary["tests"]:
        rates = {
            (heading, f"k={k}"): saved.values("outlier_rate", name, k=k, threshold_rule=rule)
            for rule, heading in _rules(saved).items()
            for k in saved.config["analysis"]["k"]
        }
        for letter, seed in saved.summary["instances"].items():
            theirs = paper.OUTLIERS.get(name, {}).get(letter, ())
            rows[saved.title_and_size(name), letter] = {
                column: f"{100 * values[seed]:.1f}" for column, values in rates.items()
            } | _paper_cells(saved, [f"k={k}" for k in paper.KS], theirs, [".1f"] * 3)
        rows[saved.title_and_size(name), "all"] = {column: f"{100 * x.mean():.1f}" for column, x in rates.items()}
    held_out = "; ".join(map(saved.title, saved.summary["calibration"].values()))
    caption = (
        f"Percent of each set flagged at α = {saved.config['analysis']['alpha']:g}, for each instance and as the "
        "mean of all seeds. Algorithm 1 takes its threshold from the reference, and promises nothing for new images. "
        f"The conformal thresholds come from held-out images ({held_out}), and flag at most α of images "
        f"like those, on average.{_paper_note(saved, ', under Algorithm 1 at α = 0.01')}"
    )
    return Table("table1", "Table 1. Deep kNN outliers", caption, frame(rows))


def inliers_and_outliers(saved: Saved) -> Table:
    k, rows = min(saved.config["analysis"]["k"]), {}
    columns = {
        "inlier_count": ("inliers", ",.0f"),
        "inlier_accuracy": ("inliers correct", ".1%"),
        "outlier_count": ("outliers", ",.0f"),
        "outlier_accuracy": ("outliers correct", ".1%"),
    }
    headings = ["correct", *(heading for heading, _ in columns.values())]
    for name in saved.labelled_tests:
        for letter, seed in saved.summary["instances"].items():
            cells = {("Ours", "correct"): f"{saved.values('accuracy', name)[seed]:.1%}"}
            for metric, (heading, form) in columns.items():
                cells["Ours", heading] = cell(
                    saved.values(metric, name, k=k, threshold_rule="algorithm1").get(seed), form
                )
            theirs = [x / 100 if isinstance(x, float) else x for x in paper.CORRECT.get(name, {}).get(letter, ())]
            forms = [".1%", *(form for _, form in columns.values())]
            rows[saved.title_and_size(name), letter] = cells | _paper_cells(saved, headings, theirs, forms)
    caption = (
        f"Images classified correctly, under Algorithm 1 at k = {k}.{_paper_note(saved, ', at k = 1 and α = 0.01')}"
    )
    return Table("table2", "Table 2. Accuracy of inliers and outliers", caption, frame(rows))


def _spread(values: pd.Series) -> dict[Any, str]:
    return {("Ours", name): f"{values.agg(name):.3f}" for name in ("min", "mean", "max")}


def accuracies(saved: Saved) -> Table:
    rows = {
        saved.title_and_size(name): _spread(saved.values("mean_class_accuracy", name))
        | _paper_cells(saved, ["min", "mean", "max"], paper.ACCURACY.get(name, ()), [".3f"] * 3)
        for name in ["reference", *saved.labelled_tests]
    }
    caption = f"Over all seeds. Each seed's figure is its mean over the classes present.{_paper_note(saved)}"
    return Table("table3", "Table 3. Mean class accuracy", caption, frame(rows))


def correlations(saved: Saved) -> Table:
    rows = {}
    for name in saved.labelled_tests:
        cells = {
            (f"k={k}", part): cell(saved.values(f"pearson_{part}", name, k=k, threshold_rule="algorithm1").max(), ".2f")
            for k in saved.config["analysis"]["k"]
            for part in "rp"
        }
        theirs = [x for pair in paper.CORRELATION.get(name, ()) for x in pair]
        headings = [f"{part}, k={k}" for k in paper.KS for part in "rp"]
        rows[saved.title(name)] = cells | _paper_cells(saved, headings, theirs, [".2f"] * 6)
    caption = (
        f"Pearson's r over {len(saved.values('accuracy', 'reference'))} seeds between mean class accuracy and the "
        "share of inliers under Algorithm 1, with its two-sided p-value. A dash means fewer than three seeds, or a "
        f"figure that is the same for all.{_paper_note(saved, ', over 50 seeds')}"
    )
    return Table("table4", "Table 4. Do inliers predict accuracy?", caption, frame(rows))


def detectors(saved: Saved) -> Table:
    rule, rows = list(saved.summary["calibration"])[-1], {}
    for name in saved.summary["tests"]:
        for metric, heading in (("auroc", "AUROC"), ("outlier_rate", "outliers")):
            cells = {}
            for method in saved.detectors:
                where = {"k": min(saved.config["analysis"]["k"])} if method == "knn" else {}
                where |= {"threshold_rule": rule} if metric == "outlier_rate" else {}
                cells[method] = f"{100 * saved.values(metric, name, method=method, **where).mean():.1f}"
            rows[saved.title(name), heading] = cells
    caption = (
        f"Percent, as the mean over seeds. The AUROC is against {saved.title(saved.summary['source'])}; outliers are "
        f"under the conformal threshold from {saved.title(saved.summary['calibration'][rule])}. kNN has its smallest k."
    )
    return Table("detectors", "Detectors compared", caption, frame(rows))


def divergences(saved: Saved) -> Table:
    rows = {saved.title(name): _spread(saved.values("divergence", name)) for name in saved.summary["tests"]}
    caption = (
        "Between each set's unit-length latents and the reference's, over all seeds: 0 for one distribution, 1 for "
        "separable ones. Both sides have the same number of originals, up to "
        f"{saved.config['analysis']['divergence_size']:,}, with one copy of each."
    )
    return Table("divergence", "Henze-Penrose divergence", caption, frame(rows))
