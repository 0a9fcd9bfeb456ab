"""A study's detectors, fitted and calibrated as any user's are."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from latent_ood import plugins
from latent_ood.api.detector import Detector
from latent_ood.api.fitting import fit_detector
from latent_ood.detectors import METHODS
from latent_ood.embedding import Embedding, Head, combine
from latent_ood.errors import InputError, named_as
from latent_ood.experiment.study import ImageSet, Method, Scored, StudyData
from latent_ood.kernels.arrays import namespace


def listed_methods(detectors: Sequence[Any], alpha: float, network: str = "") -> list[Method]:
    """Each is text as `fit_detector` takes it, the user's own object, or "all" for those of ours that suit."""
    options, methods = {"alpha": alpha}, list[Method]()
    for each in detectors:
        if isinstance(each, str) and each == "all":
            methods += [Method(x, x, options, network, optional=True) for x in METHODS if x not in detectors]
        else:
            methods.append(Method(each if isinstance(each, str) else plugins.label_of(each), each, options, network))
    return methods


def labelled(images: ImageSet, embedding: Embedding, head: Head | None = None) -> Embedding:
    return replace(embedding, labels=images.labels, groups=images.ids, head=head)


def score(
    methods: Iterable[Method], data: StudyData, found: Mapping[str, Embedding], head: Head | None
) -> list[Scored]:
    """All sets in one call, so that a device compiles each method once."""
    parts = {name: found[name] for name in data.sets if name != data.reference.name}
    queries = combine(list(parts.values()), lambda arrays: namespace(*arrays).concat(arrays))
    ends, scored = np.cumsum([len(part) for part in parts.values()]), []
    for method in methods:
        with named_as(method.name):
            detector = _fitted(method, data, found, head)
            scores = np.split(np.asarray(detector.score(queries), float), ends[:-1])
        scored.append(Scored(method, detector.threshold, dict(zip(parts, scores, strict=True))))
    return scored


def suitable(
    methods: Sequence[Method], data: StudyData, sample: Embedding, head: Head | None, notes: list[str]
) -> list[Method]:
    """Tries each on random rows like an untrained network's `sample`, to fail now and not after training."""
    [((name, _), count)] = Counter((method.name, method.k) for method in methods).most_common(1)
    if count > 1:
        raise InputError(f"two detectors are called {name}; give yours an attribute `name`")
    rng = np.random.default_rng(0)

    def random_like(count: int) -> Embedding:
        rows = combine([sample], lambda arrays: rng.random((count, arrays[0].shape[1]), np.float32))
        logits = head(rows.features) if head else np.resize(sample.logits, (count, sample.logits.shape[1]))
        return replace(rows, logits=logits)

    found, kept = {each.name: random_like(len(each)) for each in (data.reference, data.calibration)}, []
    for method in methods:
        if isinstance(method.detector, plugins.Absent):
            method.detector()
        try:
            with warnings.catch_warnings(action="ignore"):  # they would be about the random rows
                _fitted(method, data, found, head)
            kept.append(method)
        except InputError as error:
            if not method.optional:
                raise InputError(f"{method.name} does not suit this study: {error}") from error
            notes.append(f"{method.name} is left out: {error}.")
    return kept


def _fitted(method: Method, data: StudyData, found: Mapping[str, Embedding], head: Head | None) -> Detector:
    reference, calibration = (labelled(each, found[each.name], head) for each in (data.reference, data.calibration))
    return fit_detector(method.detector, reference, calibration=calibration, **method.options)
