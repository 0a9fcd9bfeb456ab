"""From one seed's embeddings to its figures, and from all seeds' figures to the study's."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from ml_collections import ConfigDict
from scipy import stats

from latent_ood.detectors.thresholds import algorithm1_threshold, conformal_threshold, cross_fitted_thresholds
from latent_ood.embedding import Embedding
from latent_ood.errors import InputError
from latent_ood.kernels.knn import kth_neighbor_distance
from latent_ood.kernels.rows import unit_rows
from latent_ood.metrics import henze_penrose, mean_class_accuracy
from latent_ood.studies.results import Row, to_frame
from latent_ood.studies.shift.sets import ImageSet, ShiftData


def check_feasible(data: ShiftData, analysis: ConfigDict) -> None:
    """Raises now, before any training, what the analysis would raise after it."""
    size = len(data.reference.ids)
    if max(analysis.k) >= size:
        raise InputError(f"analysis.k={max(analysis.k)} needs a larger reference than {size} images")
    algorithm1_threshold(np.zeros(size), analysis.alpha)
    for held_out in data.calibration.values():
        for test in data.tests:
            cross_fitted_thresholds(np.zeros(len(held_out.ids)), held_out.ids, test.ids, analysis.alpha, analysis.folds)


def accuracy_rows(seed: int, images: ImageSet, embedding: Embedding) -> list[Row]:
    if images.labels is None:
        return []
    predictions = embedding.logits.argmax(1)
    return [
        Row("accuracy", (predictions == images.labels).mean(), seed, images.name),
        Row("mean_class_accuracy", mean_class_accuracy(predictions, images.labels), seed, images.name),
    ]


def seed_rows(seed: int, data: ShiftData, embeddings: Mapping[str, Embedding], analysis: ConfigDict) -> Iterator[Row]:
    for images in data.analysed:
        yield from accuracy_rows(seed, images, embeddings[images.name])
    latents = {name: unit_rows(embedding.features) for name, embedding in embeddings.items()}
    reference = latents.pop(data.reference.name)
    for test in data.tests:
        rows, own_rows = _one_row_a_chip(test.ids), _one_row_a_chip(data.reference.ids)
        size = min(len(rows), len(own_rows), analysis.divergence_size)
        divergence = henze_penrose(latents[test.name][rows[:size]], reference[own_rows[:size]])
        yield Row("divergence", divergence, seed, test.name, "henze_penrose")

    leave_one_out = kth_neighbor_distance(None, reference, analysis.k)
    everything = kth_neighbor_distance(np.concatenate(list(latents.values())), reference, analysis.k)
    distances = dict(zip(latents, np.split(everything, np.cumsum([len(x) for x in latents.values()])), strict=False))
    for column, k in enumerate(analysis.k):
        row = Row("threshold", np.nan, seed, method="knn", k=k, alpha=analysis.alpha)
        limit = algorithm1_threshold(leave_one_out[:, column], analysis.alpha)
        yield row._replace(value=limit, dataset=data.reference.name, threshold_rule="algorithm1")
        limits: dict[tuple[str, str], float | np.ndarray] = {("algorithm1", test.name): limit for test in data.tests}
        for rule, held_out in data.calibration.items():
            scores = distances[held_out.name][:, column]
            limit = conformal_threshold(scores, analysis.alpha, held_out.ids)
            yield row._replace(value=limit, dataset=held_out.name, threshold_rule=rule)
            for test in data.tests:
                limits[rule, test.name] = cross_fitted_thresholds(
                    scores, held_out.ids, test.ids, analysis.alpha, analysis.folds
                )
        labels = {test.name: test.labels for test in data.tests}
        for (rule, name), own_limits in limits.items():
            figures = _outlier_figures(distances[name][:, column] > own_limits, embeddings[name], labels[name])
            for metric, value in figures.items():
                yield row._replace(metric=metric, value=value, dataset=name, threshold_rule=rule)


def _one_row_a_chip(ids: np.ndarray) -> np.ndarray:
    """In random order. Noisy copies of a chip would link to each other, and make any two sets look apart."""
    return np.random.RandomState(0).permutation(np.unique(ids, return_index=True)[1])


def _outlier_figures(outliers: np.ndarray, embedding: Embedding, labels: np.ndarray | None) -> dict[str, float]:
    figures = {"outlier_rate": outliers.mean()}
    for kind, chosen in (("inlier", ~outliers), ("outlier", outliers)):
        figures[f"{kind}_count"] = chosen.sum()
        if labels is not None and chosen.any():
            figures[f"{kind}_accuracy"] = (embedding.logits.argmax(1) == labels)[chosen].mean()
    return figures


def correlation_rows(rows: Sequence[Row]) -> Iterator[Row]:
    """Pearson's r over seeds between mean class accuracy and the inlier rate, wherever it is defined."""
    frame = to_frame(rows)
    accuracies = frame[frame.metric == "mean_class_accuracy"][["seed", "dataset", "value"]]
    pairs = frame[frame.metric == "outlier_rate"].merge(accuracies, on=["seed", "dataset"], suffixes=("", "_accuracy"))
    for key, group in pairs.groupby(["dataset", "method", "k", "alpha", "threshold_rule"], sort=False):
        if len(group) >= 3 and group.value.nunique() > 1 and group.value_accuracy.nunique() > 1:
            result = stats.pearsonr(1 - group.value, group.value_accuracy)
            yield Row("pearson_r", result.statistic, None, *key)
            yield Row("pearson_p", result.pvalue, None, *key)


def choose_instances(validation_accuracy: Mapping[int, float]) -> dict[str, int]:
    """A is the lowest seed, B and C the middle two, and D the highest. Fewer than four seeds fill fewer letters."""
    ranked = sorted(validation_accuracy, key=lambda seed: (validation_accuracy[seed], seed))
    if len(ranked) < 4:
        return dict(zip(("A", "AD", "ABD")[len(ranked) - 1], ranked, strict=True))
    middle = len(ranked) // 2
    return {"A": ranked[0], "B": ranked[middle - 1], "C": ranked[middle], "D": ranked[-1]}
