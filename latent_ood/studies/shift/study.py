"""The shift study's detectors and rows."""

from collections import ChainMap
from collections.abc import Iterator, Mapping

import numpy as np
from ml_collections import ConfigDict

from latent_ood.api.fitting import fit_detector
from latent_ood.calibration.thresholds import algorithm1_threshold, conformal_threshold, cross_fitted_thresholds
from latent_ood.errors import InputError
from latent_ood.experiment.results import Row, accuracy_rows, correlation_rows
from latent_ood.experiment.scoring import listed_methods
from latent_ood.experiment.study import Findings, Method, Outcome, Scored
from latent_ood.kernels.divergence import divergence
from latent_ood.kernels.rows import unit_rows
from latent_ood.metrics import auroc, risk_by_coverage
from latent_ood.report.shift import headline as headline
from latent_ood.report.shift import write_report as write_report
from latent_ood.studies.shift.folder import load_folder
from latent_ood.studies.shift.radar import add_noise, load_radar
from latent_ood.studies.shift.sets import ShiftData

DATA_KEYS = ("data.", "optional.", "train.noise_sigma", "analysis.")


def load_data(config: ConfigDict) -> ShiftData:
    return load_folder(config) if config.data.name == "folder" else load_radar(config)


def methods(config: ConfigDict, data: ShiftData) -> list[Method]:
    """The paper's kNN at each k, and then the other detectors."""
    analysis = config.analysis
    if max(analysis.k) >= len(data.reference):
        raise InputError(f"analysis.k={max(analysis.k)} needs a larger reference than {len(data.reference)} images")
    algorithm1_threshold(np.zeros(len(data.reference)), analysis.alpha)
    try:
        for held_out in data.calibrations.values():
            for test in data.tests:
                cross_fitted_thresholds(np.zeros(len(held_out)), held_out.ids, test.ids, analysis.alpha, analysis.folds)
    except InputError as error:
        raise InputError(f"too few images are held out: {error}; add images, or raise analysis.alpha") from error
    knn = [Method("knn", "knn", {"alpha": analysis.alpha, "k": k}, k=k) for k in analysis.k]
    return knn + [method for method in listed_methods(analysis.detectors, analysis.alpha) if method.name != "knn"]


def seed_rows(config: ConfigDict, data: ShiftData, outcome: Outcome) -> Iterator[Row]:
    seed, correct = outcome.seed, _correct(data, outcome)
    for name, images in data.sets.items():
        yield from accuracy_rows(seed, name, outcome.predictions[name], images.labels)
    for test in data.tests:
        sides = [
            np.asarray(outcome.embeddings[x.name].features)[_one_row_a_chip(data.chip_numbers[x.name])]
            for x in (test, data.reference)
        ]
        size = min(*map(len, sides), config.analysis.divergence_size)
        yield Row("divergence", divergence(*(unit_rows(x[:size]) for x in sides)), seed, test.name, "henze_penrose")
    for scored in outcome.scored:
        method, _, scores = scored
        for test in data.tests:
            value = auroc(scores[data.source.name], scores[test.name])
            yield Row("auroc", value, seed, test.name, method.name, method.k)
        for name, right in correct.items():
            yield Row("aurc", risk_by_coverage(scores[name], right).mean(), seed, name, method.name, method.k)
        yield from _threshold_rows(config.analysis, data, outcome, scored, correct)


def _threshold_rows(
    analysis: ConfigDict, data: ShiftData, outcome: Outcome, scored: Scored, correct: Mapping[str, np.ndarray]
) -> Iterator[Row]:
    (method, threshold, scores), chips = scored, data.chip_numbers
    limits = {"conformal": threshold}
    if method.k is not None:
        reference = outcome.embeddings[data.reference.name]
        limits["algorithm1"] = fit_detector("knn", reference, threshold_rule="algorithm1", **method.options).threshold
    if clean := data.clean_calibration:
        limits["conformal_clean"] = conformal_threshold(scores[clean.name], analysis.alpha, chips[clean.name])
    for rule, limit in limits.items():
        held_out = data.calibrations.get(rule, data.reference)
        row = Row("threshold", limit, outcome.seed, held_out.name, method.name, method.k, analysis.alpha, rule)
        yield row
        for test in data.tests:
            flagged = scores[test.name] > limit
            own = np.isin(chips[test.name], chips[held_out.name])  # they helped to set the limit
            if rule != "algorithm1" and own.any():
                fair = cross_fitted_thresholds(
                    scores[held_out.name], chips[held_out.name], chips[test.name][own], analysis.alpha, analysis.folds
                )
                flagged[own] = scores[test.name][own] > fair
            for metric, value in _outlier_figures(flagged, correct.get(test.name)).items():
                yield row._replace(metric=metric, value=value, dataset=test.name)


def conclude(config: ConfigDict, data: ShiftData, outcomes: list[Outcome], rows: list[Row]) -> Findings:
    validation = {x.seed: x.value for x in rows if (x.dataset, x.metric) == ("validation", "mean_class_accuracy")}
    summary = {
        "instances": choose_instances({each.seed: validation[each.seed] for each in outcomes}),
        "training_title": data.train.title,
        "tests": [test.name for test in data.tests],
        "calibration": {rule: each.name for rule, each in data.calibrations.items()},
        "source": data.source.name,
    }
    by_seed = [_risk_curves(config, data, each) for each in outcomes]
    curves = {name: np.mean([own[name] for own in by_seed if name in own], 0) for name in ChainMap(*by_seed)}
    paper_rows = [row for row in rows if row.method in (None, "knn")]
    return Findings(
        correlation_rows(paper_rows, "outlier_rate", "mean_class_accuracy", sign=-1),
        summary,
        {"examples": _examples(data, config.train.noise_sigma) | curves},
    )


def choose_instances(validation_accuracy: Mapping[int, float]) -> dict[str, int]:
    """A is the lowest seed, B and C the middle two, and D the highest. Fewer than four seeds fill fewer letters."""
    ranked = sorted(validation_accuracy, key=lambda seed: (validation_accuracy[seed], seed))
    if len(ranked) < 4:
        return dict(zip(("A", "AD", "ABD")[len(ranked) - 1], ranked, strict=True))
    middle = len(ranked) // 2
    return {"A": ranked[0], "B": ranked[middle - 1], "C": ranked[middle], "D": ranked[-1]}


def _correct(data: ShiftData, outcome: Outcome) -> dict[str, np.ndarray]:
    return {x.name: outcome.predictions[x.name] == x.labels for x in data.tests if x.labels is not None}


def _risk_curves(config: ConfigDict, data: ShiftData, outcome: Outcome) -> dict[str, np.ndarray]:
    """The error rate at each percent of coverage, for each labelled set and score, with kNN at its smallest k."""
    return {
        f"risk/{name}/{method.name}": risk_by_coverage(own[name], right)[(np.arange(1, 101) * len(right) - 1) // 100]
        for name, right in _correct(data, outcome).items()
        for method, _, own in outcome.scored
        if method.k in (None, min(config.analysis.k))
    }


def _one_row_a_chip(ids: np.ndarray) -> np.ndarray:
    """In random order. Noisy copies of a chip would link to each other, and make any two sets look apart."""
    return np.random.RandomState(0).permutation(np.unique(ids, return_index=True)[1])


def _outlier_figures(outliers: np.ndarray, correct: np.ndarray | None) -> dict[str, float]:
    figures = {"outlier_rate": outliers.mean()}
    for kind, chosen in (("inlier", ~outliers), ("outlier", outliers)):
        figures[f"{kind}_count"] = chosen.sum()
        if correct is not None and chosen.any():
            figures[f"{kind}_accuracy"] = correct[chosen].mean()
    return figures


def _examples(data: ShiftData, sigma: float) -> dict[str, np.ndarray]:
    """The few images that the report shows: up to ten of each clean set, and four training chips with noise."""

    def spread(count: int, wanted: int) -> np.ndarray:
        return np.unique(((np.arange(wanted) + 0.5) * count / wanted).astype(int))

    examples = {f"set/{test.name}": test.images[spread(len(test), 10)] for test in data.tests if not test.noisy}
    rows = spread(len(data.train), 4)
    chips = data.train.images[rows].astype(np.float32)
    columns = [chips, add_noise(chips, sigma, 0), add_noise(chips, sigma, 1)]
    twins = [] if data.twins is None else [data.twins[rows]]
    return examples | {"augmentation": np.stack(columns + twins, 1)}
