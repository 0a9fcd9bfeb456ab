"""Accuracy estimates against the truth: on a study's own sets, and under the suite of shifts."""

import textwrap

import numpy as np
import pandas as pd

from latent_ood.report import plotting
from latent_ood.report.page import Picture, Table, cell, frame
from latent_ood.report.saved import Saved

_DEFAULT = "geometry"
_METHODS = (_DEFAULT, "cot", "atc", "confidence", "agreement")
_MIXES = {"balanced": "All classes", "fifth": "Class subsets", "half": "Class subsets", "imbalanced": "Imbalanced"}


def outlier_rates(saved: Saved, name: str) -> pd.Series:
    rule = list(saved.summary["calibration"])[-1]
    return saved.values("outlier_rate", name, method="knn", k=min(saved.config["analysis"]["k"]), threshold_rule=rule)


def beside_outliers(saved: Saved) -> Table:
    rows = {}
    for name in saved.summary["tests"]:
        low, high = (saved.values(f"accuracy_estimate_{end}", name).mean() for end in ("low", "high"))
        rows[saved.title_and_size(name)] = {
            "outliers": cell(100 * outlier_rates(saved, name).mean(), ".1f"),
            "true accuracy": cell(100 * saved.values("accuracy", name).mean(), ".1f"),
            "estimate": cell(100 * saved.values("accuracy_estimate", name, method=_DEFAULT).mean(), ".1f"),
            "90% interval": "–" if np.isnan(low) else f"{100 * low:.0f} to {100 * high:.0f}",
        } | {x: cell(100 * saved.values("accuracy_estimate", name, method=x).mean(), ".1f") for x in _METHODS[1:]}
    caption = (
        "Percent, as the mean over seeds. Outliers are by kNN under the conformal threshold. Estimates use no label "
        f"of the set, only those of {saved.title(saved.summary['source'])}; the last columns are published estimators. "
        "They take every image to be of some known class, and need 30 images."
    )
    return Table("estimates", "Accuracy without labels", caption, frame(rows))


def unfamiliarity_chart(saved: Saved) -> Picture:
    figure, [[axis]] = plotting.grid(1, 1, 10, 4.6)
    for index, name in enumerate(saved.summary["tests"]):
        place, color = (
            saved.values("auroc", name, method="knn", k=min(saved.config["analysis"]["k"])).mean(),
            plotting.color(index),
        )
        value, low, high = (
            saved.values(f"accuracy_estimate{end}", name, method=_DEFAULT).mean() for end in ("", "_low", "_high")
        )
        if not np.isnan(value):
            axis.plot([place] * 2, [low, high], color=color, linewidth=1)
            axis.scatter(
                place,
                value,
                color=color,
                marker=plotting.MARKERS[index // 6 % 6],
                label=textwrap.shorten(saved.title(name), 44),
            )
            axis.scatter(place, saved.values("accuracy", name).mean(), color=color, marker="_", s=160)
    axis.set(xlabel="Unfamiliarity: kNN's AUROC against held-out data", ylabel="Estimated accuracy", ylim=(0, 1.02))
    axis.set_xlim(min(0.45, axis.get_xlim()[0]), 1.02)
    if axis.get_legend_handles_labels()[0]:
        figure.legend(loc="outside right center", frameon=False, fontsize=9)
    caption = "Means over seeds, with the 90% interval. A dash marks the true accuracy. Familiar data lies near 0.5."
    return Picture("unfamiliarity", "Unfamiliar, and still in task?", caption, figure)


def correlations(saved: Saved) -> Table:
    rows = {
        saved.title(name): {
            (method, part): cell(saved.values(f"pearson_{part}", name, method=method).max(), ".2f")
            for method in (*_METHODS, "dispersion")
            for part in "rp"
        }
        for name in saved.labelled_tests
    }
    caption = "Pearson's r over seeds between accuracy and each estimate, with its two-sided p-value."
    return Table("table4_estimates", "Table 4 for estimates. Do they predict accuracy?", caption, frame(rows))


def risk_against_coverage(saved: Saved) -> Picture:
    arrays = saved.arrays("examples")
    figure, axes = plotting.panels([saved.title(name) for name in saved.labelled_tests])
    for axis, name in zip(axes, saved.labelled_tests, strict=True):
        for index, method in enumerate(saved.detectors):
            axis.plot(np.arange(1, 101), 100 * arrays[f"risk/{name}/{method}"], **plotting.line(index), label=method)
    figure.supxlabel("Coverage: images kept, lowest score first (%)", fontsize=11)
    figure.supylabel("Mistakes among them (%)", fontsize=11)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    caption = "How well each score tells which single images are wrong, as the mean over seeds. Lower is better."
    return Picture("risk", "Risk against coverage", caption, figure)


def under_shifts(saved: Saved) -> list[Table]:
    """Nothing, unless the study ran the suite."""
    results = saved.results.assign(**saved.results.dataset.str.extract(r"^shift_(?P<kind>[a-z]+)_\d_(?P<mix>[a-z]+)$"))
    results = results[results.mix.isin(_MIXES)]
    if not len(results):
        return []
    truth = results[results.metric == "accuracy"].set_index(["seed", "dataset"])
    figures = (
        results[results.metric.str.startswith("accuracy_estimate")]
        .pivot(index=["seed", "dataset"], columns=["metric", "method"], values="value")
        .reindex(truth.index)
    )
    low, high = (figures[f"accuracy_estimate_{end}", _DEFAULT] for end in ("low", "high"))
    cases = figures["accuracy_estimate"].sub(truth.value, axis=0).abs()
    methods = [method for method in _METHODS if method in cases]
    cases = cases.assign(
        covered=truth.value.between(low, high), width=high - low, kind=truth.kind, mix=truth.mix.map(_MIXES)
    )

    def summary(part: pd.DataFrame) -> dict[tuple[str, str], str]:
        return {("Mean absolute error", method): f"{100 * part[method].mean():.1f}" for method in methods} | {
            ("90% interval", "covers"): f"{100 * part.covered.mean():.0f}",
            ("90% interval", "median width"): f"{100 * part.width.median():.1f}",
        }

    rows: dict[tuple[str, str], dict[tuple[str, str], str]] = {}
    for mix, part in cases.groupby("mix", sort=False):
        rows |= {(mix, kind): summary(own) for kind, own in part.groupby("kind", sort=False)}
        rows[mix, "all shifts"] = summary(part[part.kind != "none"])
    caption = (
        "In points of accuracy, over all seeds and four strengths. The subsets hold a fifth and a half of the classes; "
        "imbalanced shares fall tenfold. No estimator is told the shares."
    )
    tables = [Table("shifts", "Estimates under shifts", caption, frame(rows))]
    pearson = results[(results.metric == "pearson_r") & (results.kind != "none")]
    if len(pearson):
        parts = {"All sets": pearson} | dict(iter(pearson.groupby(pearson.mix.map(_MIXES), sort=False)))
        medians = {
            name: part.groupby("method", sort=False).value.median().map("{:.2f}".format) for name, part in parts.items()
        }
        caption = "Pearson's r over seeds between accuracy and each estimate: the median over the shifted sets."
        tables.append(
            Table(
                "shift_correlations",
                "Ranking seeds under shifts",
                caption,
                frame({k: dict(v) for k, v in medians.items()}),
            )
        )
    return tables
