"""A user's own detector as a method: any object with `fit` and `score`.

If `score` requires two arguments, it is written as our methods are. If it requires one, it is written as in
scikit-learn, and gets the feature matrix. The user's object lies in the `State`, so `jit` knows it by its code.
"""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from latent_ood.detectors.common import State
from latent_ood.detectors.objects import from_state, to_state
from latent_ood.devices import is_jax, use_jax
from latent_ood.embedding import Embedding, combine
from latent_ood.errors import InputError
from latent_ood.kernels.arrays import Array, full_precision, namespace
from latent_ood.plugins import name_of

REMEMBERS = "directions"  # for all that we know


def instance_of(code: Any, options: dict[str, Any]) -> Any:
    """A new object that is free to change. A class takes the options, and otherwise `fit` must."""
    if isinstance(code, type):
        _require_options(code, lambda: inspect.signature(code).bind(**options))
    method = code(**options) if isinstance(code, type) else code
    if missing := [name for name in ("fit", "score") if not callable(getattr(method, name, None))]:
        raise InputError(f"a method is a name, or has fit and score; {name_of(code)} has no {' and no '.join(missing)}")
    if len(_required(method.score)) not in (1, 2):
        raise InputError(f"{name_of(code)}.score must require (features) or (state, inputs)")
    if isinstance(code, type):
        return method
    _require_options(code, lambda: inspect.signature(code.fit).bind_partial(None, **options))
    return SimpleNamespace(fit=code.fit, score=code.score) if isinstance(code, ModuleType) else copy.deepcopy(code)


def fit(reference: Embedding, code: Any, options: dict[str, Any]) -> State:
    """Its objects are the code as it was given, the fitted object, and any state that its `score` takes."""

    def fitted(rows: Embedding) -> State:
        method, own_options = instance_of(code, options), {} if isinstance(code, type) else options
        given = code if isinstance(code, type) else instance_of(code, {})
        if len(_required(method.score)) == 2:
            return to_state(given, method, method.fit(rows, **own_options))
        returned = method.fit(rows.need("features"), **_labels_for(method.fit, rows, own_options), **own_options)
        return to_state(given, returned if hasattr(returned, "score") else method)

    matrices = reference.matrices().values()
    if any(map(is_jax, matrices)) and can_trace(lambda rows: score(fitted(rows), rows), reference):
        with full_precision(*matrices):
            return fitted(reference)
    return fitted(host_copy(reference))


def score(state: State, inputs: Embedding) -> Array:
    xp, (_, method, *learned) = namespace(inputs.features), from_state(state)
    if not len(inputs):  # which scikit-learn would refuse
        return xp.zeros(0)
    rows = host_copy(inputs) if xp is np else inputs
    scores = xp.asarray(method.score(*learned, rows) if learned else method.score(rows.need("features")))
    if scores.shape != (len(rows),) or not np.can_cast(scores.dtype, float):
        raise InputError(
            f"score must return one real number for each of {len(rows)} rows, not {scores.dtype} of shape "
            f"{list(scores.shape)}; of a scikit-learn estimator, return -score_samples(features)"
        )
    return scores


def can_trace(function: Callable[..., Array], *arguments: Any) -> bool:
    """Whether it is written in JAX. It computes nothing."""
    try:
        use_jax().eval_shape(partial(function), *arguments)  # a new function, which no cache has seen
    except Exception:  # NumPy's code can fail in any way, and a real fault shows again on the host
        return False
    return True


def host_copy(record: Embedding) -> Embedding:
    """The user's code may change its rows in place, or keep them."""
    return combine([record], np.concatenate)


def _required(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [x.name for x in parameters if x.default is x.empty and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]


def _labels_for(fit: Callable[..., Any], rows: Embedding, options: dict[str, Any]) -> dict[str, Array]:
    """As its second argument, if it requires that or calls it `labels` or `y`."""
    second = [name for name in list(inspect.signature(fit).parameters)[1:2] if name not in options]
    wanted = [*_required(fit), *(() if rows.labels is None else ("labels", "y"))]
    return {name: rows.need("labels") for name in second if name in wanted}


def _require_options(code: Any, bind: Callable[[], Any]) -> None:
    try:
        bind()
    except TypeError as error:
        raise InputError(f"wrong options for {name_of(code)}: {error}") from error
