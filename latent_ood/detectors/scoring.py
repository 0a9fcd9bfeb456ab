"""Fitting a method and deciding with it, as pure functions of checked arrays, NumPy's or JAX's."""

from collections.abc import Callable
from functools import cache, partial, reduce
from operator import and_
from typing import Any, NamedTuple

import numpy as np

from latent_ood.detectors import OWN, find_method
from latent_ood.detectors.common import State
from latent_ood.detectors.compiled import compiled_fit
from latent_ood.detectors.own import host_copy
from latent_ood.detectors.parts import Fitted
from latent_ood.devices import is_on_device, is_traced, use_jax
from latent_ood.embedding import Embedding
from latent_ood.errors import InputError
from latent_ood.kernels.arrays import Array, full_precision, namespace
from latent_ood.kernels.compiling import Program, are_finite
from latent_ood.kernels.knn import Index
from latent_ood.kernels.rows import magnitudes, map_rows, unit_rows


class Decisions(NamedTuple):
    """What `Detector.decide` says of each of n rows. A field that the detector cannot give is None.

    Attributes:
        score: [n]. Larger is more outlying.
        p_value: [n], the conformal p-value.
        is_outlier: [n], whether the score is above its threshold.
        predicted_class: [n], if there are logits.
        nearest_reference: [n], its id or row number, from methods that find neighbours.
        error_probability: [n], the chance that `predicted_class` is wrong, if held-out rows had labels and logits.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> train, validation = rng.normal(size=(500, 8)), rng.normal(size=(200, 8))
        >>> decisions = lo.fit_detector("knn", train, calibration=validation).decide(train[[7, 42]] + 0.01)
        >>> decisions.nearest_reference.tolist(), decisions.predicted_class
        ([7, 42], None)
    """

    score: Array
    p_value: Array = None
    is_outlier: Array = None
    predicted_class: Array = None
    nearest_reference: Array = None
    error_probability: Array = None


def fit_state(method: str, reference: Embedding, **options: Any) -> State:
    """A method's `fit`, where the reference is. It raises if a sum overflowed."""
    on_device = any(map(is_on_device, reference.matrices().values()))
    if on_device and getattr(find_method(method), "FITS_ON_HOST", False):
        reference, on_device = host_copy(reference), False
    try:
        with full_precision(*reference.matrices().values()), np.errstate(all="ignore"):
            if on_device:
                state = compiled_fit(method, reference, options)
            else:
                state = find_method(method).fit(reference, **options)
        is_finite = are_finite(*(x for x in state.values() if not isinstance(x, Index | tuple | int)))
        if is_traced(is_finite) or is_finite:
            return state
    except np.linalg.LinAlgError:  # NumPy's answer to such a sum
        pass
    sizes = map_rows(magnitudes, reference.need("features"))
    raise InputError(f"row {sizes.argmax()} is too large beside the others")


def strata_of(fitted: Fitted, inputs: Embedding, count: int) -> Array:
    """Which of `count` thresholds each row meets: that of its nearest class mean, or else of its largest logit."""
    if count == 1:
        return namespace(inputs.features).zeros(len(inputs), int)
    if fitted.class_means is None:
        return inputs.need("logits").argmax(1)
    return fitted.class_means.search(unit_rows(inputs.need("features")), [1])[1][:, 0]


def decide(method: str, wanted: tuple[str, ...], inputs: Embedding, fitted: Fitted, usable: Array = True) -> Decisions:
    """The scores, and the other `wanted` fields where they apply. Classes and neighbours come as numbers.

    A row that is not `usable`, or whose score is not finite, scores infinity.
    """
    module, found = find_method(method), {}
    inputs = Embedding(inputs.features, inputs.logits, inputs.layers, head=fitted.head)
    if "nearest_reference" in wanted and hasattr(module, "search"):
        scores, found["nearest_reference"] = module.search(fitted.state, inputs)
    else:
        scores = module.score(fitted.state, inputs)
    xp = namespace(scores)
    scores = xp.where(usable & xp.isfinite(scores), scores, xp.inf).astype(float)
    if "predicted_class" in wanted and inputs.has_logits:
        found["predicted_class"] = (logits := inputs.need("logits")).argmax(1)
        if "error_probability" in wanted and fitted.errors is not None:
            found["error_probability"] = fitted.errors.probability(logits, scores)
    if "p_value" in wanted or "is_outlier" in wanted:
        own = strata_of(fitted, inputs, len(fitted.scales.limits))
        found["is_outlier"] = scores > fitted.scales.limits[own]
        found["p_value"] = fitted.scales.p_values(scores, own) if "p_value" in wanted else None
    return Decisions(scores, **found)


@cache
def compiled_decide(method: str, wanted: tuple[str, ...]) -> Callable[[Embedding, Fitted], Decisions]:
    """`decide` as one JAX program, for inputs whose values may not have been checked."""
    from latent_ood.kernels.sharding import over_devices

    jax = use_jax()

    def on_one_device(inputs: Embedding, fitted: Fitted) -> Decisions:
        usable = reduce(and_, (jax.numpy.isfinite(x).all(1) for x in jax.tree.leaves(inputs)))
        # With zeros in their place, such rows leave every slope finite.
        inputs = jax.tree.map(lambda x: jax.numpy.where(usable[:, None], x, 0), inputs)
        with full_precision(usable):
            return decide(method, wanted, inputs, fitted, usable)

    # A user's code is run as it is: once compiled, it would keep the globals that it read for an earlier detector.
    program = partial(over_devices, on_one_device)
    return program if method.startswith(OWN) else Program(program)
