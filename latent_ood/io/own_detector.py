"""A user's own detector as arrays and plain values, and back.

The user gives the code again on loading. A few calibration rows, with their scores, show whether it is the same.
"""

from collections import namedtuple
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from latent_ood.detectors import own
from latent_ood.detectors.common import State
from latent_ood.detectors.objects import built, from_state, parts_of, to_state
from latent_ood.devices import is_jax, use_jax
from latent_ood.embedding import Embedding, Head
from latent_ood.errors import InputError
from latent_ood.kernels.knn import Index

_CONTAINERS = {"dict": dict, "list": list, "tuple": tuple, "object": SimpleNamespace}


def described(state: State, head: Head | None, options: dict[str, Any]) -> State:
    """It raises unless that comes back whole. Attributes that can be called are code, and are left out."""
    given, method, *learned = from_state(state)
    attributes = {name: x for name, x in (parts_of(method, True) or {}).items() if not callable(x)}
    objects = [_plain(each, True) for each in (attributes, *learned)]
    probe = own.host_copy(Embedding(**state["probe"], head=head))
    stored = State(objects=objects, probe=_plain(state["probe"]), scores=own.score(state, probe).astype(float))
    restored(stored, head, options, given)
    return stored


def restored(stored: State, head: Head | None, options: dict[str, Any], code: Any) -> State:
    """It raises unless `code` then gives the stored scores, to the rounding of another machine."""
    try:
        method = code(**options) if isinstance(code, type) else own.copied(code)
        attributes, *learned = map(_value, stored["objects"])
        method = built(type(method), (parts_of(method, True) or {}) | attributes)
        state = State(to_state(own.copied(code), method, *learned), probe=_value(stored["probe"]))
        scores = own.score(state, own.host_copy(Embedding(**state["probe"], head=head)))
    except Exception as error:  # the user's code can raise anything
        raise InputError(f"with only the stored arrays and plain values, the code fails: {error!r}") from error
    if not np.allclose(scores, stored["scores"], rtol=1e-4, atol=1e-3 * np.ptp(stored["scores"])):
        raise InputError("with the stored values, the code gives other scores than those that set the threshold")
    return state


def _plain(value: Any, any_class: bool = False) -> Any:
    if value is None or type(value) in (bool, int, float, str, Index):
        return value
    is_array = isinstance(value, np.ndarray | np.generic) or is_jax(value)
    if is_array and getattr(value.dtype, "kind", "O") in "biufcSU":
        kind = "jax" if is_jax(value) else "scalar" if np.isscalar(value) else "numpy"
        return {"kind": kind, "of": np.asarray(value)}
    if (parts := parts_of(value := dict(value) if isinstance(value, Mapping) else value, any_class)) is None:
        raise InputError(f"it holds {type(value).__name__}, and only arrays and plain values are stored; use pickle")
    kind = "record" if isinstance(value, tuple) else "object"
    kind = type(value).__name__ if type(value) in (dict, list, tuple) else kind
    return {"kind": kind, "of": [[_plain(key), _plain(part)] for key, part in parts.items()]}


def _value(plain: Any) -> Any:
    """No class is looked up: a named tuple or a dataclass comes back with its fields, and without its methods."""
    if not isinstance(plain, dict):
        return plain
    kind, content = plain["kind"], plain["of"]
    if isinstance(content, np.ndarray):
        return use_jax().numpy.asarray(content) if kind == "jax" else content[()] if kind == "scalar" else content
    parts = {_value(key): _value(part) for key, part in content}
    return built(namedtuple("Record", parts) if kind == "record" else _CONTAINERS[kind], parts)
