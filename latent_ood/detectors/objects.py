"""A user's objects as a `State`, whose leaves are their arrays of numbers. All else in them is static."""

from collections import OrderedDict
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from latent_ood.detectors.common import State
from latent_ood.devices import is_jax
from latent_ood.embedding import Static


class _Node(NamedTuple):
    kind: type
    layouts: tuple[tuple[Any, Any], ...]  # of its parts, by key


def to_state(*objects: Any) -> State:
    arrays = []

    def layout(value: Any, is_outermost: bool = False) -> _Node | Static | int:
        is_array = isinstance(value, np.floating) or type(value) is np.ndarray or is_jax(value)
        if is_array and getattr(value.dtype, "kind", "O") in "biufc":  # a random key's type has no kind
            arrays.append(value)
            return len(arrays) - 1
        if (parts := parts_of(value, is_outermost)) is None:
            return Static(value)
        return _Node(type(value), tuple((key, layout(part)) for key, part in parts.items()))

    return State(layouts=tuple(layout(value, True) for value in objects), arrays=arrays)


def from_state(state: State) -> list[Any]:
    def value(layout: _Node | Static | int) -> Any:
        if isinstance(layout, _Node):
            return built(layout.kind, {key: value(part) for key, part in layout.layouts})
        return layout.value if isinstance(layout, Static) else state["arrays"][layout]

    return list(map(value, state["layouts"]))


def parts_of(value: Any, any_class: bool = False) -> dict[Any, Any] | None:
    """What a container, a namespace or a dataclass holds; with `any_class`, any object that is only its attributes."""
    if (kind := type(value)) in (dict, OrderedDict, State, list, tuple):
        return value if isinstance(value, dict) else dict(enumerate(value))
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    is_python = kind.__new__ is object.__new__ and (hasattr(value, "__dict__") or hasattr(kind, "__slots__"))
    if kind is SimpleNamespace or (is_python and (any_class or is_dataclass(kind))):
        found: Any = object.__getstate__(value)  # its `__dict__`, or that and its slots
        return {key: x for some in (found if isinstance(found, tuple) else [found]) for key, x in (some or {}).items()}
    return None


def built(kind: Any, parts: dict[Any, Any]) -> Any:
    """The reverse of `parts_of`. It calls no `__init__`."""
    if issubclass(kind, dict):
        return kind(parts)
    if issubclass(kind, list | tuple):
        return getattr(kind, "_make", kind)(parts.values())
    value = kind.__new__(kind)
    for name, part in parts.items():
        object.__setattr__(value, name, part)  # a frozen dataclass's too
    return value
