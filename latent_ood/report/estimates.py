"""Accuracy estimates against the truth: on a study's own sets, and under the suite of shifts."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from latent_ood.report import plotting
from latent_ood.report.cells import MISSING, Place, Table, best, cell, frame, mean_cell, p_cell, printed, winners
from latent_ood.report.findings import listed, percent, quoted
from latent_ood.report.page import SPREAD, Picture
from latent_ood.report.saved import Saved
from latent_ood.verdict.sentences import count

_DEFAULT = "geometry"
_METHODS = (_DEFAULT, "cot", "atc", "confidence", "agreement")
_MIXES = {"balanced": "All classes", "fifth": "Class subsets", "half": "Class subsets", "imbalanced": "Imbalanced"}


def outlier_rates(saved: Saved, name: str) -> pd.Series:
    return saved.of_detector("outlier_rate", name, "knn", threshold_rule=saved.threshold_rule)


def _estimates(saved: Saved, name: str) -> list[pd.Series]:
    """Each seed's default estimate, and the ends of its interval."""
    return [saved.values(f"accuracy_estimate{end}", name, method=_DEFAULT) for end in ("", "_low", "_high")]


def _checked(saved: Saved) -> dict[str, pd.DataFrame]:
    """For each labelled set that has estimates: by seed, the truth, the estimate, and whether its interval holds."""
    checked = {}
    for name in saved.labelled_tests:
        value, low, high = _estimates(saved, name)
        if len(value):
            truth = saved.values("accuracy", name)[value.index]
            checked[name] = pd.DataFrame({"truth": truth, "value": value, "covered": truth.between(low, high)})
    return checked


def found(saved: Saved) -> Iterator[str]:
    if checked := _checked(saved):
        cases = pd.concat(checked.values())
        yield (
            f"Estimated without labels, accuracy is off by {100 * (cases.value - cases.truth).abs().mean():.1f} points "
            f"on average, over {count(len(checked), 'set')}. The 90% interval holds the truth in "
            f"{cases.covered.sum()} of {count(len(cases), 'pair')} of a set and a seed."
        )


def odd(saved: Saved) -> Iterator[str]:
    missed = [
        f"{quoted(saved.title(name))} (estimated {percent(own.value.mean())}, true {percent(own.truth.mean())})"
        for name, own in _checked(saved).items()
        if own.covered.mean() < 0.5
    ]
    if missed:
        yield f"The 90% interval of the estimated accuracy misses the truth more often than not on {listed(missed)}."
    foreign = {x: _estimates(saved, x)[0].mean() for x in saved.summary["tests"] if x not in saved.labelled_tests}
    if guessed := [f"{percent(x)} on {quoted(saved.title(name))}" for name, x in foreign.items() if x >= 0.0005]:
        yield (
            f"Accuracy is estimated at {listed(guessed)}, where no image is of a known class. "
            "The estimate takes every image to be of one."
        )


def beside_outliers(saved: Saved) -> Table:
    rows, bold = {}, list[Place]()
    for name in saved.summary["tests"]:
        _, low, high = (100 * seeds.mean() for seeds in _estimates(saved, name))
        title, truth = saved.title(name), mean_cell(saved.values("accuracy", name))
        own = {
            ("Ours" if x == _DEFAULT else "Published estimators", x): mean_cell(seeds)
            for x in _METHODS
            if len(seeds := saved.values("accuracy_estimate", name, method=x))
        }
        rows[title] = {
            ("", "outliers"): mean_cell(outlier_rates(saved, name)),
            ("", "true accuracy"): truth,
            ("Ours", _DEFAULT): MISSING,
            ("Ours", "90% interval"): MISSING if np.isnan(low) else f"{low:.0f} to {high:.0f}",
        } | own
        bold += winners({(title, x): round(abs(printed(text) - printed(truth)), 1) for x, text in own.items()}, min)
    caption = (
        f"{SPREAD} Outliers are by kNN under the conformal threshold. Estimates use no label of the set, only those of "
        f"{saved.title(saved.summary['source'])}. They take every image to be of some known class, and need 30 images. "
        "Bold marks the mean that is nearest the truth."
    )
    return Table("estimates", "Accuracy without labels", caption, frame(rows), bold)


def unfamiliarity_chart(saved: Saved) -> Picture:
    names = saved.summary["tests"]
    rows, height = np.arange(len(names)), 0.75 + 0.19 * len(names)
    figure, [axes] = plotting.grid(1, 3, plotting.PAGE, height, sharey=True, width_ratios=(2, 2, 3))
    unfamiliar = {
        "kNN's AUROC (%)": [100 * saved.of_detector("auroc", name, "knn") for name in names],
        "Outliers (%)": [100 * outlier_rates(saved, name) for name in names],
    }
    for axis, (label, seeds) in zip(axes, unfamiliar.items(), strict=False):
        bars = axis.barh(rows, [x.mean() for x in seeds], 0.62, color="0.8")
        across, down = np.concatenate(seeds), np.repeat(rows, list(map(len, seeds)))
        [dots] = axis.plot(across, down, "|", color="0.15", markeredgewidth=0.5, markersize=4)
        axis.set(xlabel=label, xticks=(0, 50, 100), xlim=(0, 110))
    value, low, high = 100 * np.array([[seeds.mean() for seeds in _estimates(saved, name)] for name in names]).T
    truth = [100 * saved.values("accuracy", name).mean() for name in names]
    handles = {
        "mean": bars,
        "one seed": dots,
        "estimate": axes[2].plot(value, rows, **plotting.points(0), zorder=3)[0],
        "90% interval": axes[2].hlines(rows, low, high, color=plotting.color(0), alpha=0.3, linewidth=4),
        "true accuracy": axes[2].plot(truth, rows, **plotting.points(1), fillstyle="none", markersize=5.5, zorder=4)[0],
    }
    axes[2].set(xlabel="Accuracy (%)", xticks=range(0, 101, 25), xlim=(-3, 103))
    for axis in axes:
        axis.grid(axis="x")
        axis.tick_params(left=False)
    axes[2].grid(axis="y")
    plotting.name_rows(axes[0], [saved.title(name) for name in names], 2.2)
    plotting.legend(figure, handles)
    caption = (
        f"Left, how well kNN tells each set from {saved.title(saved.summary['source'])}, where a guess scores 50%. "
        "Middle, the share that its conformal threshold flags. Right, accuracy as estimated without labels, and the "
        "truth, as means over seeds."
    )
    return Picture("unfamiliarity", "Unfamiliar, and still in task?", caption, figure)


def correlations(saved: Saved) -> Table:
    rows: dict[str, dict[tuple[str, str], str]] = {}
    for name in saved.labelled_tests:
        for method in (*_METHODS, "dispersion"):
            r, p = (saved.values(f"pearson_{part}", name, method=method).max() for part in "rp")
            rows.setdefault(saved.title(name), {}).update({(method, "r"): cell(r, ".2f"), (method, "p"): p_cell(p)})
    cells = frame(rows)
    bold = [place for row in rows for place in best(cells, [row], [x for x in cells if x[1] == "r"], max)]
    caption = (
        "Pearson's r over seeds between accuracy and each estimate, with its two-sided p-value. Bold marks the highest "
        "r in a row."
    )
    return Table("table4_estimates", "Table 4 for estimates. Do estimates predict accuracy?", caption, cells, bold)


def risk_against_coverage(saved: Saved) -> Picture:
    arrays, handles = saved.arrays("examples"), {}
    figure, axes = plotting.panels([saved.title(name) for name in saved.labelled_tests])
    for axis, name in zip(axes, saved.labelled_tests, strict=True):
        for index, x in enumerate(saved.detectors):
            [handles[x]] = axis.plot(np.arange(1, 101), 100 * arrays[f"risk/{name}/{x}"], **plotting.line(index))
        _, top = plotting.within_percent(axis.get_ylim())
        axis.set(xticks=(0, 50, 100), xlim=(0, 100), ylim=(-0.03 * top, top))
    figure.supxlabel("Images kept, lowest score first (%)")
    figure.supylabel("Mistakes among them (%)")
    plotting.legend(figure, handles)
    caption = "How well each score tells which single images are wrong, as the mean over seeds. Lower is better."
    return Picture("risk", "Risk against coverage", caption, figure)


def _suite(saved: Saved) -> pd.DataFrame:
    """The results under the suite of shifts, with each one's kind and mix of classes."""
    names = saved.results.dataset.drop_duplicates()
    parts = names.str.extract(r"^shift_(?P<kind>[a-z]+)_\d_(?P<mix>[a-z]+)$").set_axis(names)
    return saved.results.join(parts[parts.mix.isin(_MIXES)], on="dataset", how="inner").sort_index()


def _cases(suite: pd.DataFrame) -> pd.DataFrame:
    """For each seed and set: each method's absolute error, and the default's interval."""
    truth = suite[suite.metric == "accuracy"].set_index(["seed", "dataset"])
    figures = (
        suite[suite.metric.str.startswith("accuracy_estimate")]
        .pivot(index=["seed", "dataset"], columns=["metric", "method"], values="value")
        .reindex(truth.index)
    )
    low, high = (figures[f"accuracy_estimate_{end}", _DEFAULT] for end in ("low", "high"))
    errors = figures["accuracy_estimate"].sub(truth.value, axis=0).abs()
    return errors.assign(
        covered=truth.value.between(low, high), width=high - low, kind=truth.kind, mix=truth.mix.map(_MIXES)
    )


def found_under_shifts(saved: Saved) -> Iterator[str]:
    if len(suite := _suite(saved)) and len(cases := _cases(suite).query("kind != 'none'")):
        errors = 100 * cases.filter(_METHODS).mean()
        rival = errors.drop(_DEFAULT).idxmin()
        yield (
            f"Under the suite of shifts, estimated accuracy is off by {errors[_DEFAULT]:.1f} points on average, "
            f"against {errors[rival]:.1f} for the best published estimator, {quoted(rival)}. The 90% interval "
            f"holds the truth in {percent(cases.covered.mean(), 0)} of cases."
        )


def under_shifts(saved: Saved) -> list[Table]:
    """Nothing, unless the study ran the suite."""
    if not len(suite := _suite(saved)):
        return []
    cases = _cases(suite)
    errors = [("Mean absolute error", method) for method in _METHODS if method in cases]

    def summary(part: pd.DataFrame) -> dict[tuple[str, str], str]:
        by_seed = part[[method for _, method in errors]].groupby("seed").mean()
        return {column: mean_cell(by_seed[column[1]].dropna()) for column in errors} | {
            ("90% interval", "covers (%)"): f"{100 * part.covered.mean():.0f}",
            ("90% interval", "median width"): f"{100 * part.width.median():.1f}",
        }

    rows: dict[tuple[str, str], dict[tuple[str, str], str]] = {}
    for mix, part in cases.groupby("mix", sort=False):
        rows |= {(mix, kind): summary(own) for kind, own in part.groupby("kind", sort=False)}
        rows[mix, "all shifts"] = summary(part[part.kind != "none"])
    caption = (
        "In points of accuracy, over four strengths, as the mean ± sd over seeds. Bold marks the least error in a row. "
        "The subsets hold a fifth and a half of the classes; imbalanced shares fall tenfold. No estimator is told the "
        "shares."
    )
    cells = frame(rows)
    bold = [place for row in rows for place in best(cells, [row], errors, min)]
    tables = [Table("shifts", "Estimates under shifts", caption, cells, bold)]
    if len(pearson := suite[(suite.metric == "pearson_r") & (suite.kind != "none")]):
        parts = {"All sets": pearson} | dict(iter(pearson.groupby(pearson.mix.map(_MIXES), sort=False)))
        medians = {name: part.groupby("method", sort=False).value.median() for name, part in parts.items()}
        cells = frame({name: {x: cell(r, ".2f") for x, r in own.items()} for name, own in medians.items()})
        caption = (
            "Pearson's r over seeds between accuracy and each estimate: the median over the shifted sets. Bold marks "
            "the highest in a row."
        )
        bold = [place for row in medians for place in best(cells, [row], cells, max)]
        tables.append(Table("shift_correlations", "Ranking seeds under shifts", caption, cells, bold))
    return tables
