"""A user's own detector as a method: any object with `fit` and `score`.

If `score` requires two arguments, it is written as our methods are. If it requires one, it is written as in
scikit-learn, and gets the feature matrix. The user's object lies in the `State`, so `jit` knows it by its code.
"""

import copy
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from latent_ood.detectors.common import State
from latent_ood.detectors.objects import from_state, to_state
from latent_ood.devices import is_jax, is_traced, use_jax
from latent_ood.embedding import Embedding, combine
from latent_ood.errors import InputError
from latent_ood.kernels.arrays import Array, namespace
from latent_ood.kernels.rows import blocks
from latent_ood.plugins import name_of

REMEMBERS = "directions"  # for all that we know

_BLOCK_ROWS = 1024  # scored at a time, as the user's code may compare each row with the whole reference


def check(code: Any, options: dict[str, Any]) -> None:
    """A class must take the options, and otherwise `fit` must."""
    if isinstance(code, partial):
        raise InputError(f"give {name_of(code)} and its options, or an instance of it, and not a partial")
    if missing := [name for name in ("fit", "score") if not callable(getattr(code, name, None))]:
        raise InputError(f"a method is a name, or has fit and score; {name_of(code)} has no {' and no '.join(missing)}")
    try:
        if isinstance(code, type):
            inspect.signature(code).bind(**options)
        else:
            inspect.signature(code.fit).bind_partial(None, **options)
    except TypeError as error:
        raise InputError(f"wrong options for {name_of(code)}: {error}") from error


def copied(code: Any) -> Any:
    try:
        return SimpleNamespace(fit=code.fit, score=code.score) if isinstance(code, ModuleType) else copy.deepcopy(code)
    except TypeError as error:
        raise InputError(f"{name_of(code)} cannot be copied ({error}); give its class") from error


def fit(reference: Embedding, code: Any, options: dict[str, Any]) -> State:
    """Its objects are the code as it was given, the fitted object, and any state that its `score` takes."""

    def fitted(rows: Embedding) -> State:
        method, keywords = (code(**options), {}) if isinstance(code, type) else (copied(code), options)
        if (count := len(_required(method.score))) == 2:
            return to_state(copied(code), method, method.fit(rows, **keywords))
        if count != 1:
            raise InputError(f"{name_of(code)}.score must require (features) or (state, inputs)")
        returned = method.fit(rows.need("features"), **_labels_for(method.fit, rows, keywords), **keywords)
        return to_state(copied(code), returned if hasattr(returned, "score") else method)

    is_on_device = any(map(is_jax, reference.matrices().values()))
    stays = is_on_device and is_in_jax(lambda rows: score(fitted(rows), rows), reference)
    with _without_tf32():
        return fitted(reference if stays else host_copy(reference))


def score(state: State, inputs: Embedding) -> Array:
    xp, (_, method, *learned) = namespace(inputs.features), from_state(state)
    if not len(inputs):  # which scikit-learn would refuse
        return xp.zeros(0)
    if len(inputs) > _BLOCK_ROWS and not is_traced(inputs.features):
        return xp.concat([score(state, inputs[part]) for part in blocks(len(inputs), _BLOCK_ROWS)])
    rows = host_copy(inputs) if xp is np else inputs
    with _without_tf32():
        scores = xp.asarray(method.score(*learned, rows) if learned else method.score(rows.need("features")))
    if scores.shape != (len(rows),) or not np.can_cast(scores.dtype, float):
        raise InputError(
            f"score must return one real number for each of {len(rows)} rows, not {scores.dtype} of shape "
            f"{list(scores.shape)}; of a scikit-learn estimator, return -score_samples(features)"
        )
    return scores


def is_in_jax(function: Callable[..., Array], *arguments: Any) -> bool:
    """Whether JAX can trace it, and it drops no result of `sort`, which NumPy's arrays do in place and JAX's do not."""
    try:
        program = use_jax().make_jaxpr(partial(function))(*arguments).jaxpr  # a new function, which no cache has seen
    except Exception:  # NumPy's code can fail in any way, and a real fault shows again on the host
        return False
    used = {id(x) for values in (program.outvars, *(step.invars for step in program.eqns)) for x in values}
    return all(id(step.outvars[0]) in used for step in program.eqns if step.params.get("name") == "sort")


def host_copy(record: Embedding) -> Embedding:
    """The user's code may change its rows in place, or keep them."""
    return combine([record], np.concatenate)


def _without_tf32() -> AbstractContextManager[Any]:
    """The user's code may compute with JAX even on NumPy's arrays."""
    return sys.modules["jax"].default_matmul_precision("highest") if "jax" in sys.modules else nullcontext()


def _required(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [x.name for x in parameters if x.default is x.empty and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]


def _labels_for(fit: Callable[..., Any], rows: Embedding, options: dict[str, Any]) -> dict[str, Array]:
    """As its second argument, if it requires that or calls it `labels` or `y`."""
    second = [name for name in list(inspect.signature(fit).parameters)[1:2] if name not in options]
    wanted = [*_required(fit), *(() if rows.labels is None else ("labels", "y"))]
    return {name: rows.need("labels") for name in second if name in wanted}
