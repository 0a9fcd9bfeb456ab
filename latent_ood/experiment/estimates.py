"""Accuracy estimates beside the truth: on a study's labelled sets, and under the suite of shifts."""

import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np
from ml_collections import ConfigDict

from latent_ood import shifts
from latent_ood.api.accuracy import every_estimate
from latent_ood.errors import InputError
from latent_ood.experiment.cache import digest
from latent_ood.experiment.embeddings import Inputs
from latent_ood.experiment.results import Row, correlation_rows
from latent_ood.experiment.study import ImageSet, Outcome, StudyData
from latent_ood.experiment.views import View, Views
from latent_ood.io.accuracy_input import FEWEST_ROWS
from latent_ood.kernels.rows import sampled_rows
from latent_ood.parallel import in_parallel

_COMPANIONS = 3


class Estimates:
    """`inputs` are the shifted copies that it needs embedded, beside the study's own sets."""

    def __init__(self, analysis: ConfigDict, data: StudyData, views: Views) -> None:
        if unknown := [kind for kind in analysis.shifts if kind not in shifts.SHIFTS]:
            raise InputError(f"analysis.shifts has {unknown[0]!r}; choose from {', '.join(shifts.SHIFTS)}")
        self._data, self._base = data, data.to_shift[sampled_rows(len(data.to_shift), analysis.shift_size)]
        self.is_wanted = bool(analysis.shifts or data.estimated)
        self.inputs: dict[str, Inputs] = {}
        if not analysis.shifts:
            return

        def shifted(kind: str, level: int) -> Iterator[View]:
            return views.once(shifts.shifted(self._base.images, kind, level))

        key = digest(self._base.digests)
        self.inputs["shift_none_0"] = Inputs(key, partial(views.once, self._base.images))
        for kind in analysis.shifts:
            for level, strength in zip(shifts.LEVELS, shifts.SHIFTS[kind].strengths, strict=True):
                self.inputs[f"shift_{kind}_{level}"] = Inputs(f"{key}-{kind}-{strength}", partial(shifted, kind, level))

    @property
    def notes(self) -> list[str]:
        count = len(self._data.source)
        note = f"Accuracy is not estimated: that needs {FEWEST_ROWS} labelled held-out images, and has {count}."
        return [note] if self.is_wanted and count < FEWEST_ROWS else []

    def rows(self, own: Outcome, companions: Sequence[Outcome]) -> Iterator[Row]:
        labels = np.asarray(self._base.labels)

        def of_whole(images: ImageSet) -> list[Row]:
            return list(self._of_set([own, *companions], images.name, np.arange(len(images)), images.name))

        def of_mixes(name: str) -> list[Row]:
            found = list[Row]()
            for mix, chosen in shifts.class_mixes(labels, np.random.RandomState(zlib.crc32(name.encode()))):
                if rows := list(self._of_set([own, *companions], name, chosen, f"{name}_{mix}")):
                    accuracy = (own.predictions[name] == labels)[chosen].mean()
                    found += [Row("accuracy", accuracy, own.seed, f"{name}_{mix}"), *rows]
            return found

        return chain(*in_parallel(of_whole, self._data.estimated), *in_parallel(of_mixes, list(self.inputs)))

    def _of_set(self, seeds: Sequence[Outcome], name: str, chosen: np.ndarray, dataset: str) -> Iterator[Row]:
        """For the first seed. There are none if a set is too small."""
        source, own = self._data.source, seeds[0]
        if min(len(chosen), len(source)) < FEWEST_ROWS:
            return
        logits, source_logits = (np.stack([x.embeddings[part].logits for x in seeds]) for part in (name, source.name))
        features, source_features = (np.asarray(own.embeddings[part].features) for part in (name, source.name))
        labels = np.asarray(source.labels)
        found = every_estimate(logits[:, chosen], source_logits, labels, features[chosen], source_features)
        for method, estimate in found.items():
            metric = "dispersion" if method == "dispersion" else "accuracy_estimate"
            yield Row(metric, estimate.value, own.seed, dataset, method)
            if estimate.low is not None and estimate.high is not None:
                yield Row(f"{metric}_low", estimate.low, own.seed, dataset, method)
                yield Row(f"{metric}_high", estimate.high, own.seed, dataset, method)


def with_companions(outcomes: Iterable[Outcome]) -> Iterator[tuple[Outcome, list[Outcome]]]:
    """Each seed with the next few, whose logits an estimate also gets. After the last come the first again."""
    waiting, first = deque[Outcome](), list[Outcome]()
    for outcome in outcomes:
        waiting.append(outcome)
        first = [*first, outcome][:_COMPANIONS]
        if len(waiting) > _COMPANIONS:
            yield waiting.popleft(), list(waiting)
    while waiting:
        own = waiting.popleft()
        yield own, [*waiting, *(each for each in first if each.seed < own.seed)][:_COMPANIONS]


def estimate_correlations(rows: Sequence[Row]) -> list[Row]:
    return [row for metric in ("accuracy_estimate", "dispersion") for row in correlation_rows(rows, metric, "accuracy")]
