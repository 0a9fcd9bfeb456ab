"""A study's detectors, fitted and calibrated as any user's are."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from latent_ood import plugins
from latent_ood.api.detector import Detector
from latent_ood.api.fitting import fit_detector
from latent_ood.detectors import METHODS
from latent_ood.devices import accelerators
from latent_ood.embedding import Embedding, Head, combine
from latent_ood.errors import InputError
from latent_ood.experiment.study import Method, Scored, StudyData
from latent_ood.kernels.arrays import namespace


def listed_methods(detectors: Sequence[Any], alpha: float, network: str = "") -> list[Method]:
    """Each is text as `fit_detector` takes it, the user's own object, or "all" for those of ours that suit."""
    options, methods = {"alpha": alpha}, list[Method]()
    for each in detectors:
        if isinstance(each, str) and each == "all":
            methods += [Method(x, x, options, network, optional=True) for x in METHODS if x not in detectors]
        elif isinstance(each, str):
            methods.append(Method(each, each, options, network))
        else:
            methods.append(
                Method(plugins.label_of(each), each() if isinstance(each, partial) else each, options, network)
            )
    return methods


def score(
    methods: Iterable[Method], data: StudyData, found: Mapping[str, Embedding], head: Head | None
) -> Iterator[Scored | tuple[Method, InputError]]:
    """Each method's scores, or why it has none. All sets go in one call, so that a device compiles it once."""
    parts = {name: found[name] for name in data.sets if name != data.reference.name}
    queries = combine(list(parts.values()), lambda arrays: namespace(*arrays).concat(arrays))
    ends = np.cumsum([len(part) for part in parts.values()])
    for method in methods:
        try:
            with plugins.blamed("it"):
                detector = _fitted(method, data, found, head)
                scores = np.split(np.asarray(detector.score(queries), float), ends[:-1])
            yield Scored(method, detector.threshold, dict(zip(parts, scores, strict=True)))
        except InputError as error:  # as when a network has collapsed, and gives all images the same features
            yield method, error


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
        rows = replace(rows, logits=logits)
        # Where the real rows will lie, so that what compiles now serves them too.
        return jax.device_put(rows, accelerators()[0]) if accelerators() else rows

    found, kept = {each.name: random_like(len(each)) for each in (data.reference, data.calibration)}, []
    for method in methods:
        if isinstance(method.detector, plugins.Absent):
            method.detector()
        try:
            with plugins.blamed("it"), warnings.catch_warnings(action="ignore"):  # they would be about random rows
                _fitted(method, data, found, head)
            kept.append(method)
        except InputError as error:
            if not method.optional:
                raise InputError(f"{method.name} does not suit this study: {error}") from error
            notes.append(f"{method.name} is left out: {error}.")
    return kept


def _fitted(method: Method, data: StudyData, found: Mapping[str, Embedding], head: Head | None) -> Detector:
    reference, calibration = (
        replace(found[each.name], labels=each.labels, groups=each.ids, head=head)
        for each in (data.reference, data.calibration)
    )
    return fit_detector(method.detector, reference, calibration=calibration, own_classes=False, **method.options)
