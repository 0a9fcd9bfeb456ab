"""The open-set study's methods, and their figures with intervals."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from scipy import stats

from latent_ood.errors import InputError
from latent_ood.experiment.results import Row
from latent_ood.experiment.scoring import listed_methods
from latent_ood.experiment.study import Findings, Method, Outcome, StudyData
from latent_ood.io.images import resize
from latent_ood.kernels.rows import unit_rows
from latent_ood.kernels.subspace import class_directions
from latent_ood.metrics import METRICS, bootstrap, figures, interval, mean_class_accuracy
from latent_ood.report.open_set import headline as headline
from latent_ood.report.open_set import write_report as write_report
from latent_ood.studies.open_set.sets import load_data as load_data
from latent_ood.trained.loading import OPEN_SET_HEADS

DATA_KEYS = ("data.",)

Pairs = Mapping[Any, tuple[np.ndarray, np.ndarray]]  # by seed, the scores of the known and the unknown test images

_NAMED = {
    "subspace": "subspace@subspace",
    "softmax": "msp@softmax",
    "enn": "msp@enn",
    "dpn": "msp@dpn",
    "best": "layered_knn@subspace",
}
_SHOWN = 8  # wrongly scored images of each kind


def methods(config: ConfigDict, data: StudyData) -> list[Method]:
    """Each is one of the study's own, any detector as `DETECTOR[:OPTION=VALUE][@NETWORK]`, or the user's object."""
    alpha, found = max(config.analysis.alpha, 1 / len(data.calibration)), list[Method]()  # which so few can keep
    for each in config.methods:
        detector, _, network = _NAMED.get(each, each).partition("@") if isinstance(each, str) else (each, "", "")
        if network not in ("", *OPEN_SET_HEADS):
            raise InputError(f"methods: {each} names no network; choose from {', '.join(OPEN_SET_HEADS)}")
        if network == "dpn" and not config.data.outliers:
            raise InputError("dpn trains on the classes of data.outliers: name some, or leave dpn out of methods")
        for method in listed_methods([detector], alpha, network or "softmax"):
            name = each if each in tuple(_NAMED) else f"{method.name}@{network}".removesuffix("@")
            found.append(method._replace(name=name, options=method.options | (_best(config) if name == "best" else {})))
    return found


def _best(config: ConfigDict) -> dict[str, Any]:
    analysis = config.analysis
    if len(analysis.weights) != len(analysis.layers):
        raise InputError(f"analysis.weights needs one value for each of analysis.layers, {analysis.layers}")
    layers = dict(zip(analysis.layers, analysis.weights, strict=True))
    if config.model.weights == "none":  # nothing is frozen, so the stage before the last stands in
        stand_in = {"frozen_stage3": "stage2" if config.model.backbone == "resnet20" else "stage3"}
        layers = {stand_in.get(layer, layer): weight for layer, weight in layers.items()}
    return {"layers": layers, "k": analysis.k}


def seed_rows(config: ConfigDict, data: StudyData, outcome: Outcome) -> Iterator[Row]:
    accuracy = mean_class_accuracy(outcome.predictions["test"], np.asarray(data.calibration.labels))
    for method, threshold, scores in outcome.scored:
        yield Row("mean_class_accuracy", accuracy, outcome.seed, "test", method.name)
        rate, alpha = (scores["unknown"] > threshold).mean(), method.options["alpha"]
        yield Row("outlier_rate", rate, outcome.seed, "unknown", method.name, None, alpha, "conformal")


def conclude(config: ConfigDict, data: StudyData, outcomes: list[Outcome], rows: list[Row]) -> Findings:
    labels, resamples = np.asarray(data.calibration.labels), config.analysis.resamples
    found, arrays, pairs = list[Row](), {"labels": labels}, dict[str, Pairs]()
    for name in (method.name for method in methods(config, data)):
        own = [(outcome, x.scores) for outcome in outcomes for x in outcome.scored if x.method.name == name]
        if not own:
            continue
        pairs[name] = {outcome.seed: (scores["test"], scores["unknown"]) for outcome, scores in own}
        known, unknown = map(np.stack, zip(*pairs[name].values(), strict=True))
        arrays |= {f"{name}/known": known, f"{name}/unknown": unknown}
        found += _accuracy_rows(name, {outcome.seed: outcome.predictions["test"] == labels for outcome, _ in own})
        found += _detection_rows(name, pairs[name], resamples)
        if name == "best" and len(own) > 1:
            found += _detection_rows("best_ensemble", {None: (known.mean(0), unknown.mean(0))}, resamples)
    first, shown = outcomes[0], "best" if "best" in pairs else next(iter(pairs))
    summary = {"methods": list(pairs), "mapped": f"seed {first.seed} of the {first.network} network", "shown": shown}
    return Findings(found, summary, {"scores": arrays | _latent_map(data, first) | _worst_images(data, pairs[shown])})


def _accuracy_rows(method: str, correct: Mapping[int, np.ndarray]) -> Iterator[Row]:
    by_image = np.mean(list(correct.values()), 0)
    # Wilson's interval, since a bootstrap of nearly all correct answers shrinks to nothing.
    wilson = stats.binomtest(round(by_image.sum()), len(by_image)).proportion_ci(method="wilson")
    return _summary("accuracy", method, {seed: own.mean() for seed, own in correct.items()}, wilson)


def _detection_rows(method: str, pairs: Pairs, resamples: int) -> Iterator[Row]:
    by_seed = {seed: figures(*pair) for seed, pair in pairs.items()}
    intervals = interval(bootstrap(list(pairs.values()), resamples).mean(1)).T
    for metric, over_images in zip(METRICS, intervals, strict=True):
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


def _latent_map(data: StudyData, outcome: Outcome) -> dict[str, np.ndarray]:
    """Classes sit around a circle, and each pulls an image by its squared cosine with the class's direction."""
    features = {name: np.asarray(each.features) for name, each in outcome.embeddings.items()}
    directions = class_directions(features["train"], np.asarray(data.train.labels))
    angles = 2 * np.pi * np.arange(len(directions)) / len(directions)
    anchors = np.stack([np.sin(angles), np.cos(angles)], 1)
    return {"map/anchors": anchors} | {
        f"map/{part}": np.square(unit_rows(features[part]) @ directions.T) @ anchors for part in ("test", "unknown")
    }


def _worst_images(data: StudyData, pairs: Pairs) -> dict[str, np.ndarray]:
    """Thumbnails of the known images that score highest and the unknown ones that score lowest, by mean rank."""
    ranks = np.mean([stats.rankdata(np.concatenate(pair)) for pair in pairs.values()], 0)
    known, unknown = np.split(ranks, [len(data.calibration)])
    arrays = dict[str, np.ndarray]()
    for part, order in (("test", np.argsort(-known)), ("unknown", np.argsort(unknown))):
        chosen = data.sets[part][order[:_SHOWN]]
        thumbnails = np.stack([127.5 * (resize(image, 128) + 1) for image in chosen.images])
        arrays |= {f"worst/{part}": thumbnails.round().astype(np.uint8), f"worst/{part}_ids": chosen.ids}
    return arrays
