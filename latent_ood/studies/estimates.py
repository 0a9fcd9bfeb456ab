"""Accuracy estimates beside the truth: on any labelled set, and under the suite of shifts. Any study can use them."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
from scipy import stats

from latent_ood import shifts
from latent_ood.api.accuracy import every_estimate
from latent_ood.embedding import Embedding
from latent_ood.errors import InputError
from latent_ood.io.accuracy_input import FEWEST_ROWS
from latent_ood.kernels.rows import sampled_rows
from latent_ood.studies.embeddings import Images
from latent_ood.studies.results import Row, to_frame

Logits = Mapping[str, np.ndarray]  # one seed's, by set

_COMPANIONS = 3


class Suite:
    """Shifted copies of up to `size` labelled images, and class mixes of each."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, kinds: Sequence[str], size: int) -> None:
        if unknown := [kind for kind in kinds if kind not in shifts.SHIFTS]:
            raise InputError(f"analysis.shifts has {unknown[0]!r}; choose from {', '.join(shifts.SHIFTS)}")
        rows = sampled_rows(len(images), size)
        self.labels, self.images = labels[rows], {}
        if kinds:
            self.images["shift_none_0"] = base = Images.of(images[rows])
            for kind in kinds:
                for level, strength in zip(shifts.LEVELS, shifts.SHIFTS[kind].strengths, strict=True):
                    make = partial(shifts.shifted, base.make(), kind, level)
                    self.images[f"shift_{kind}_{level}"] = Images(f"{base.key}-{kind}-{strength}", make)

    def rows(
        self,
        seed: int,
        embeddings: Mapping[str, Embedding],
        source: str,
        source_labels: np.ndarray,
        others: Sequence[Logits],
    ) -> Iterator[Row]:
        for name in self.images:
            for mix, chosen in shifts.class_mixes(self.labels, np.random.RandomState(zlib.crc32(name.encode()))):
                if min(len(chosen), len(source_labels)) >= FEWEST_ROWS:
                    correct = embeddings[name].logits.argmax(1) == self.labels
                    yield Row("accuracy", correct[chosen].mean(), seed, f"{name}_{mix}")
                    rows = estimate_rows(seed, embeddings, name, source, source_labels, others, chosen)
                    yield from (row._replace(dataset=f"{name}_{mix}") for row in rows)


def too_few_note(source_count: int) -> list[str]:
    """For the report, if the source is too small for any estimate."""
    note = f"Accuracy is not estimated: that needs {FEWEST_ROWS} labelled held-out images, and has {source_count}."
    return [note] if source_count < FEWEST_ROWS else []


def companions(seed: int, logits: Mapping[int, Logits]) -> list[Logits]:
    """The next few seeds, whose logits an estimate also gets."""
    return [logits[other] for other in sorted(logits.keys() - {seed}, key=lambda other: (other < seed, other))][
        :_COMPANIONS
    ]


def estimate_rows(
    seed: int,
    embeddings: Mapping[str, Embedding],
    name: str,
    source: str,
    source_labels: np.ndarray,
    others: Sequence[Logits],
    chosen: np.ndarray | slice = slice(None),
) -> Iterator[Row]:
    """None for a set that is too small."""
    logits, source_logits = (np.stack([embeddings[part].logits, *(x[part] for x in others)]) for part in (name, source))
    features = embeddings[name].features[chosen]
    if min(len(features), len(source_labels)) >= FEWEST_ROWS:
        found = every_estimate(logits[:, chosen], source_logits, source_labels, features, embeddings[source].features)
        for method, estimate in found.items():
            metric = "dispersion" if method == "dispersion" else "accuracy_estimate"
            yield Row(metric, estimate.value, seed, name, method)
            if estimate.low is not None and estimate.high is not None:
                yield Row(f"{metric}_low", estimate.low, seed, name, method)
                yield Row(f"{metric}_high", estimate.high, seed, name, method)


def correlation_rows(rows: Sequence[Row], metric: str, truth: str, sign: int = 1) -> Iterator[Row]:
    """Pearson's r over seeds between `sign` times a metric and a kind of accuracy, wherever it is defined."""
    frame, keys = to_frame(rows), ["dataset", "method", "k", "alpha", "threshold_rule"]
    accuracies = frame[frame.metric == truth][["seed", "dataset", "value"]]
    pairs = frame[frame.metric == metric].merge(accuracies, on=["seed", "dataset"], suffixes=("", "_accuracy"))
    for key, group in pairs.groupby(keys, sort=False, dropna=False):
        if len(group) >= 3 and min(np.ptp(group.value), np.ptp(group.value_accuracy)) > 1e-9:
            result = stats.pearsonr(sign * group.value, group.value_accuracy)
            yield Row("pearson_r", result.statistic, None, *key)
            yield Row("pearson_p", result.pvalue, None, *key)


def estimate_correlations(rows: Sequence[Row]) -> list[Row]:
    return [row for metric in ("accuracy_estimate", "dispersion") for row in correlation_rows(rows, metric, "accuracy")]
