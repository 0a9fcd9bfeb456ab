"""The shift study's tables. On SAMPLE, the paper's figures stand in columns of their own."""

from collections.abc import Iterable, Sequence

import pandas as pd

from latent_ood.report import shift_paper as paper
from latent_ood.report.cells import Table, best, cell, frame, mean_cell, p_cell
from latent_ood.report.findings import level, listed, quoted
from latent_ood.report.page import SPREAD
from latent_ood.report.saved import Saved
from latent_ood.report.shift_findings import familiar_sets
from latent_ood.verdict.sentences import count

Cells = dict[tuple[str, str], str]  # of a row, by group and heading

_PAPER = "The paper's"


def _rules(saved: Saved) -> dict[str, str]:
    if "conformal_clean" not in saved.summary["calibration"]:
        return {"algorithm1": "Algorithm 1", "conformal": "Conformal"}
    return {"algorithm1": "Algorithm 1", "conformal": "Conformal, noisy", "conformal_clean": "Conformal, clean"}


def _on_sample(saved: Saved) -> bool:
    return saved.config["data"]["name"] == "sample"


def _ours(saved: Saved, cells: dict[str, str]) -> Cells:
    return {("Ours" * _on_sample(saved), heading): text for heading, text in cells.items()}


def _theirs(saved: Saved, headings: Sequence[str], texts: Iterable[str]) -> Cells:
    return {(_PAPER, x): text for x, text in zip(headings, texts, strict=False)} if _on_sample(saved) else {}


def _paper_note(saved: Saved, detail: str = "") -> str:
    return f" The paper's figures stand beside ours{detail}." if _on_sample(saved) else ""


def instances(saved: Saved) -> Table:
    accuracy, heading = saved.values("mean_class_accuracy", "validation"), "validation accuracy"
    rows = {
        letter: _ours(saved, {"seed": str(seed), heading: f"{100 * accuracy[seed]:.1f}"})
        | _theirs(saved, [heading], [f"{100 * paper.INSTANCES[letter]:.0f}"])
        for letter, seed in saved.summary["instances"].items()
    }
    caption = f"The lowest, middle and highest seeds by mean class accuracy on {saved.title('validation')}, in percent."
    return Table("instances", "Instances", caption, frame(rows))


def outlier_rates(saved: Saved) -> Table:
    rows, headings = {}, [f"k={k}" for k in paper.KS]
    for name in saved.summary["tests"]:
        rates = {
            (heading, f"k={k}"): saved.values("outlier_rate", name, k=k, threshold_rule=rule)
            for rule, heading in _rules(saved).items()
            for k in saved.config["analysis"]["k"]
        }
        for letter, seed in saved.summary["instances"].items():
            theirs = (f"{x:.1f}" for x in paper.OUTLIERS.get(name, {}).get(letter, ()))
            ours = {column: f"{100 * values[seed]:.1f}" for column, values in rates.items()}
            rows[saved.title_and_size(name), letter] = _theirs(saved, headings, theirs) | ours
        rows[saved.title_and_size(name), "all"] = {column: mean_cell(seeds) for column, seeds in rates.items()}
    held_out = "; ".join(map(saved.title, saved.summary["calibration"].values()))
    caption = (
        f"Percent of each set flagged at {level(saved.config['analysis']['alpha'])}, for each instance and as the "
        "mean ± sd of all seeds. Algorithm 1 takes its threshold from the reference, and promises nothing for new "
        f"images. The conformal thresholds come from held-out images ({held_out}), and flag at most α of images "
        f"like those, on average.{_paper_note(saved, ', under Algorithm 1 at α = 1%')}"
    )
    return Table("table1", "Table 1. Deep kNN outliers", caption, frame(rows))


def inliers_and_outliers(saved: Saved) -> Table:
    k, rows = min(saved.config["analysis"]["k"]), {}
    columns = {
        "inlier_count": ("inliers", 1, ",.0f"),
        "inlier_accuracy": ("inliers correct (%)", 100, ".1f"),
        "outlier_count": ("outliers", 1, ",.0f"),
        "outlier_accuracy": ("outliers correct (%)", 100, ".1f"),
    }
    for name in saved.labelled_tests:
        figures = {"correct (%)": (100 * saved.values("accuracy", name), ".1f")} | {
            heading: (scale * saved.values(metric, name, k=k, threshold_rule="algorithm1"), form)
            for metric, (heading, scale, form) in columns.items()
        }
        for letter, seed in saved.summary["instances"].items():
            ours = {heading: cell(seeds.get(seed), form) for heading, (seeds, form) in figures.items()}
            theirs = map(cell, paper.CORRECT.get(name, {}).get(letter, ()), (form for _, form in figures.values()))
            rows[saved.title_and_size(name), letter] = _ours(saved, ours) | _theirs(saved, list(figures), theirs)
    caption = f"Images classified correctly, under Algorithm 1 at k = {k}.{_paper_note(saved, ', at k = 1 and α = 1%')}"
    return Table("table2", "Table 2. Accuracy of inliers and outliers", caption, frame(rows))


def _spread(seeds: pd.Series, digits: int, scale: int) -> dict[str, str]:
    low, high = (cell(scale * x, f".{digits}f") for x in (seeds.min(), seeds.max()))
    return {"min": low, "mean ± sd" if len(seeds) > 1 else "mean": mean_cell(seeds, digits, scale), "max": high}


def accuracies(saved: Saved) -> Table:
    rows = {
        saved.title_and_size(name): _ours(saved, _spread(saved.values("mean_class_accuracy", name), 1, 100))
        | _theirs(saved, ["min", "mean", "max"], (f"{100 * x:.1f}" for x in paper.ACCURACY.get(name, ())))
        for name in ["reference", *saved.labelled_tests]
    }
    caption = f"In percent, over all seeds. A seed's figure is its mean over the classes present.{_paper_note(saved)}"
    return Table("table3", "Table 3. Mean class accuracy", caption, frame(rows))


def correlations(saved: Saved) -> Table:
    rows = {}
    for name in saved.labelled_tests:
        cells: Cells = {}
        for k in saved.config["analysis"]["k"]:
            r, p = (saved.values(f"pearson_{part}", name, k=k, threshold_rule="algorithm1").max() for part in "rp")
            cells |= {(f"k={k}", "r"): cell(r, ".2f"), (f"k={k}", "p"): p_cell(p)}
        theirs = (cell(x, ".2f") for pair in paper.CORRELATION.get(name, ()) for x in pair)
        rows[saved.title(name)] = cells | _theirs(saved, [f"{part}, k={k}" for k in paper.KS for part in "rp"], theirs)
    caption = (
        f"Pearson's r over {count(len(saved.values('accuracy', 'reference')), 'seed')} between mean class accuracy and "
        "the share of inliers under Algorithm 1, with its two-sided p-value. A dash means fewer than three seeds, or a "
        f"figure that is the same for all.{_paper_note(saved, ', over 50 seeds')}"
    )
    return Table("table4", "Table 4. Do inliers predict accuracy?", caption, frame(rows))


def detectors(saved: Saved) -> Table:
    rule, familiar = saved.threshold_rule, familiar_sets(saved)
    metrics = {"AUROC": ("auroc", {}), "Outliers": ("outlier_rate", {"threshold_rule": rule})}
    rows = {
        (group, saved.title(name)): {x: mean_cell(saved.of_detector(metric, name, x, **where)) for x in saved.detectors}
        for group, (metric, where) in metrics.items()
        for name in saved.summary["tests"]
    }
    cells, spared = frame(rows), [saved.title(name) for name in familiar]
    bold = [place for row in rows if row[1] not in spared for place in best(cells, [row], cells, max)]
    caption = (
        f"{SPREAD} The AUROC is against {saved.title(saved.summary['source'])}; outliers are under the conformal "
        f"threshold from {saved.title(saved.summary['calibration'][rule])}. kNN has its smallest k. Bold marks the "
        f"highest in a row, except for {listed(map(quoted, spared))}, which should not be flagged."
    )
    return Table("detectors", "Detectors compared", caption, cells, bold)


def divergences(saved: Saved) -> Table:
    rows = {saved.title(name): _spread(saved.values("divergence", name), 3, 1) for name in saved.summary["tests"]}
    caption = (
        "Between each set's unit-length latents and the reference's, over all seeds: 0 for one distribution, 1 for "
        "separable ones. Both sides have the same number of originals, up to "
        f"{saved.config['analysis']['divergence_size']:,}, with one copy of each."
    )
    return Table("divergence", "Henze-Penrose divergence", caption, frame(rows))
