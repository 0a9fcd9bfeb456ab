"""From one seed's embeddings to its figures."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from ml_collections import ConfigDict

from latent_ood.api.distances import kth_neighbor_distance
from latent_ood.calibration.thresholds import algorithm1_threshold, conformal_threshold, cross_fitted_thresholds
from latent_ood.detectors import parse_method
from latent_ood.embedding import Embedding, combine
from latent_ood.errors import InputError
from latent_ood.kernels.divergence import divergence
from latent_ood.kernels.rows import unit_rows
from latent_ood.metrics import auroc, mean_class_accuracy, risk_by_coverage
from latent_ood.studies.embeddings import fitted_scores, for_scoring
from latent_ood.studies.results import Row
from latent_ood.studies.shift.sets import ImageSet, ShiftData

Scores = dict[tuple[str, int | None], dict[str, np.ndarray]]  # by method and k, then by set


def check_feasible(data: ShiftData, analysis: ConfigDict) -> None:
    """Raises now, before any training, what the analysis would raise after it."""
    size = len(data.reference.ids)
    if max(analysis.k) >= size:
        raise InputError(f"analysis.k={max(analysis.k)} needs a larger reference than {size} images")
    algorithm1_threshold(np.zeros(size), analysis.alpha)
    for held_out in data.calibration.values():
        scores = np.zeros(len(held_out.ids))
        try:
            for test in data.tests:
                cross_fitted_thresholds(scores, held_out.ids, test.ids, analysis.alpha, analysis.folds)
        except InputError as error:
            raise InputError(f"too few images are held out: {error}; add images, or raise analysis.alpha") from error


def accuracy_rows(seed: int, images: ImageSet, embedding: Embedding) -> list[Row]:
    if images.labels is None:
        return []
    predictions = embedding.logits.argmax(1)
    return [
        Row("accuracy", (predictions == images.labels).mean(), seed, images.name),
        Row("mean_class_accuracy", mean_class_accuracy(predictions, images.labels), seed, images.name),
    ]


def all_scores(data: ShiftData, embeddings: Mapping[str, Embedding], analysis: ConfigDict) -> Scores:
    """The paper's kNN at each k, with the reference's rows left out in turn; then the other detectors."""
    reference = for_scoring(replace(embeddings[data.reference.name], labels=data.reference.labels))
    parts = {each.name: embeddings[each.name] for each in data.analysed if each is not data.reference}
    queries = for_scoring(combine(list(parts.values()), np.concatenate))
    ends = np.cumsum([len(part) for part in parts.values()])

    def by_set(scores: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(parts, np.split(scores, ends[:-1]), strict=True))

    latents, scores = unit_rows(reference.features), Scores()
    own, others = (
        np.asarray(kth_neighbor_distance(x, latents, analysis.k)) for x in (None, unit_rows(queries.features))
    )
    for column, k in enumerate(analysis.k):
        scores["knn", k] = by_set(others[:, column]) | {data.reference.name: own[:, column]}
    for text in (text for text in analysis.detectors if text != "knn"):
        scores[text, None] = by_set(*fitted_scores(*parse_method(text), reference, queries))
    return scores


def seed_rows(
    seed: int, data: ShiftData, embeddings: Mapping[str, Embedding], scores: Scores, analysis: ConfigDict
) -> Iterator[Row]:
    for images in data.analysed:
        yield from accuracy_rows(seed, images, embeddings[images.name])
    for test in data.tests:
        sides = [embeddings[each.name].features[_one_row_a_chip(each.ids)] for each in (test, data.reference)]
        size = min(*map(len, sides), analysis.divergence_size)
        yield Row("divergence", divergence(*(unit_rows(x[:size]) for x in sides)), seed, test.name, "henze_penrose")

    correct = _correct(data, embeddings)
    for (method, k), own in scores.items():
        for test in data.tests:
            yield Row("auroc", auroc(own[data.source.name], own[test.name]), seed, test.name, method, k)
        for name, right in correct.items():
            yield Row("aurc", risk_by_coverage(own[name], right).mean(), seed, name, method, k)
        row = Row("threshold", np.nan, seed, method=method, k=k, alpha=analysis.alpha)
        limits: dict[tuple[str, str], float | np.ndarray] = {}
        if data.reference.name in own:
            limit = algorithm1_threshold(own[data.reference.name], analysis.alpha)
            yield row._replace(value=limit, dataset=data.reference.name, threshold_rule="algorithm1")
            limits |= {("algorithm1", test.name): limit for test in data.tests}
        for rule, held_out in data.calibration.items():
            limit = conformal_threshold(own[held_out.name], analysis.alpha, held_out.ids)
            yield row._replace(value=limit, dataset=held_out.name, threshold_rule=rule)
            for test in data.tests:
                limits[rule, test.name] = cross_fitted_thresholds(
                    own[held_out.name], held_out.ids, test.ids, analysis.alpha, analysis.folds
                )
        for (rule, name), own_limits in limits.items():
            for metric, value in _outlier_figures(own[name] > own_limits, correct.get(name)).items():
                yield row._replace(metric=metric, value=value, dataset=name, threshold_rule=rule)


def risk_curves(data: ShiftData, embeddings: Mapping[str, Embedding], scores: Scores) -> dict[str, np.ndarray]:
    """The error rate at each percent of coverage, for each labelled set and score, with kNN at its smallest k."""
    smallest = min(k for _, k in scores if k is not None)
    return {
        f"risk/{name}/{method}": risk_by_coverage(own[name], right)[(np.arange(1, 101) * len(right) - 1) // 100]
        for name, right in _correct(data, embeddings).items()
        for (method, k), own in scores.items()
        if k in (None, smallest)
    }


def _correct(data: ShiftData, embeddings: Mapping[str, Embedding]) -> dict[str, np.ndarray]:
    return {x.name: embeddings[x.name].logits.argmax(1) == x.labels for x in data.tests if x.labels is not None}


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


def choose_instances(validation_accuracy: Mapping[int, float]) -> dict[str, int]:
    """A is the lowest seed, B and C the middle two, and D the highest. Fewer than four seeds fill fewer letters."""
    ranked = sorted(validation_accuracy, key=lambda seed: (validation_accuracy[seed], seed))
    if len(ranked) < 4:
        return dict(zip(("A", "AD", "ABD")[len(ranked) - 1], ranked, strict=True))
    middle = len(ranked) // 2
    return {"A": ranked[0], "B": ranked[middle - 1], "C": ranked[middle], "D": ranked[-1]}
