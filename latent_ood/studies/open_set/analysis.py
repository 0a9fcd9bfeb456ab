"""From each seed's scores to the study's figures and their intervals."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from latent_ood.embedding import Embedding
from latent_ood.io.images import resize
from latent_ood.kernels.rows import unit_rows
from latent_ood.kernels.subspace import class_directions
from latent_ood.metrics import METRICS, bootstrap, figures, interval, mean_class_accuracy
from latent_ood.studies.open_set.sets import OpenSetData
from latent_ood.studies.results import Row

_SHOWN = 8  # wrongly scored images of each kind


class Outcome(NamedTuple):
    """One seed of one method."""

    known: np.ndarray  # scores of the known classes' test images
    unknown: np.ndarray
    predictions: np.ndarray  # for the former


def method_rows(method: str, outcomes: Mapping[int, Outcome], labels: np.ndarray, resamples: int) -> Iterator[Row]:
    for seed, outcome in outcomes.items():
        yield Row("mean_class_accuracy", mean_class_accuracy(outcome.predictions, labels), seed, "test", method)
    known, unknown, predictions = map(np.stack, zip(*outcomes.values(), strict=True))
    correct = predictions == labels
    # Wilson's interval, since a bootstrap of nearly all correct answers shrinks to nothing.
    wilson = stats.binomtest(round(correct.mean(0).sum()), len(labels)).proportion_ci(method="wilson")
    yield from _summary("accuracy", method, dict(zip(outcomes, correct.mean(1), strict=True)), wilson)

    yield from _detection_rows(method, dict(zip(outcomes, zip(known, unknown, strict=True), strict=True)), resamples)
    if method == "best" and len(outcomes) > 1:
        yield from _detection_rows("best_ensemble", {None: (known.mean(0), unknown.mean(0))}, resamples)


def _detection_rows(method: str, pairs: Mapping[Any, tuple[np.ndarray, np.ndarray]], resamples: int) -> Iterator[Row]:
    by_seed = {seed: figures(*pair) for seed, pair in pairs.items()}
    for metric, over_images in zip(
        METRICS, interval(bootstrap(list(pairs.values()), resamples).mean(1)).T, strict=True
    ):
        yield from _summary(metric, method, {seed: own[metric] for seed, own in by_seed.items()}, over_images)


def _summary(metric: str, method: str, by_seed: Mapping[Any, float], over_images: Any) -> Iterator[Row]:
    """Two kinds of doubt: other test images for these seeds, and other seeds on these images."""
    yield from (Row(metric, value, seed, "test", method) for seed, value in by_seed.items())
    values = np.array(list(by_seed.values()))
    summary = {"mean": values.mean(), "images_low": over_images[0], "images_high": over_images[1]}
    if len(values) > 1:
        margin = stats.t.ppf(0.975, len(values) - 1) * values.std(ddof=1) / np.sqrt(len(values))
        summary["seeds_low"], summary["seeds_high"] = np.clip(values.mean() + np.array([-margin, margin]), 0, 1)
    yield from (Row(f"{metric}_{name}", value, None, "test", method) for name, value in summary.items())


def latent_map(embeddings: Mapping[str, Embedding]) -> dict[str, np.ndarray]:
    """Classes sit around a circle, and each pulls an image by its squared cosine with the class's direction."""
    directions = class_directions(embeddings["train"].features, embeddings["train"].labels)
    angles = 2 * np.pi * np.arange(len(directions)) / len(directions)
    anchors = np.stack([np.sin(angles), np.cos(angles)], 1)
    return {"map/anchors": anchors} | {
        f"map/{part}": np.square(unit_rows(embeddings[part].features) @ directions.T) @ anchors
        for part in ("test", "unknown")
    }


def worst_images(data: OpenSetData, outcomes: Mapping[int, Outcome]) -> dict[str, np.ndarray]:
    """Thumbnails of the known images that score highest and the unknown ones that score lowest, by mean rank."""
    ranks = np.mean([stats.rankdata(np.concatenate(outcome[:2])) for outcome in outcomes.values()], 0)
    known, unknown = np.split(ranks, [len(data.rows["test"])])
    arrays = {}
    for part, order in (("test", np.argsort(-known)), ("unknown", np.argsort(unknown))):
        chosen = data.images[data.rows[part][order[:_SHOWN]]]
        arrays[f"worst/{part}"] = (
            np.stack([127.5 * (resize(x, 128) + 1) for x in chosen.images]).round().astype(np.uint8)
        )
        arrays[f"worst/{part}_ids"] = chosen.ids
    return arrays
