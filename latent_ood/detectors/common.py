"""What several methods share."""

import re
from numbers import Real
from typing import Any

import numpy as np

from latent_ood.devices import is_jax, is_traced, pytree
from latent_ood.embedding import PERTURBED, Embedding
from latent_ood.errors import InputError
from latent_ood.kernels.arrays import Array, namespace


@pytree
class State(dict[str, Any]):
    """What a method has learned: arrays and `Index`es, and settings that decide shapes, which `jit` takes as static.

    A setting is a whole number, a truth value or a tuple.
    """

    _leaves: tuple[str, ...] = ()  # these stay leaves, even if a map over the tree has made whole numbers of them

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        names = self._leaves or tuple(sorted(name for name in self if not isinstance(self[name], int | tuple)))
        return [self[name] for name in names], (names, tuple((x, self[x]) for x in sorted(self.keys() - names)))

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], leaves: list[Any]) -> "State":
        state = cls([*zip(static[0], leaves, strict=True), *static[1]])
        state._leaves = static[0]
        return state


def option(name: str, value: Any, low: float, high: float = np.inf, whole: bool = False) -> Any:
    """A number above `low` and below `high`: a setting if it is `whole`, and otherwise an array."""
    if not isinstance(value, Real) or isinstance(value, bool) or not low < float(value) < high or (whole and value % 1):
        limits = f"above {low}" + (f" and below {high}" if high < np.inf else "")
        raise InputError(f"{name} must be a {'whole ' * whole}number {limits}, not {value!r}")
    return int(float(value)) if whole else np.array(value, float)


def switch(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise InputError(f"{name} must be true or false, not {value!r}")
    return bool(value)


def natural_order(name: str) -> tuple[bool, list[str]]:
    """A key that sorts layers' names: 2 before 10, and a network's own before those of its frozen copy."""
    return name.startswith("frozen_"), [part.zfill(20) for part in re.split(r"(\d+)", name)]


def inner_layers(record: Embedding) -> list[str]:
    """Their names in that order, less any that repeats the features or another, as a ResNet's last stage does."""

    def is_same(first: Array, second: Array) -> bool:
        if first.shape != second.shape or is_traced(first) or is_traced(second):
            return False
        return all(bool((first[rows] == second[rows]).all()) for rows in (slice(8), slice(None)))

    kept = {"features": record.features}
    for name in sorted(record.layers.keys() & record.matrices().keys() - {PERTURBED}, key=natural_order):
        if not any(is_same(record.layers[name], other) for other in kept.values()):
            kept[name] = record.layers[name]
    return list(kept)[1:]


def by_class(logits: Array) -> Array:
    """The same values, laid out so that NumPy reduces few classes with vector instructions."""
    return np.asfortranarray(logits) if isinstance(logits, np.ndarray) and logits.shape[1] <= 32 else logits


def log_sum_exp(logits: Array) -> Array:
    if is_jax(logits):
        return _about_the_largest(logits)
    # Most rows' exponentials fit their type as they are, which saves half of the passes.
    with np.errstate(all="ignore"):
        sums = np.einsum("ij->i", np.exp(by_class(logits)))
        found = np.log(sums, dtype=float).astype(logits.dtype)
    if len(others := np.flatnonzero(~(abs(found) < 64))):
        found[others] = _about_the_largest(by_class(logits[others]))
    return found


def _about_the_largest(logits: Array) -> Array:
    xp, top = namespace(logits), logits.max(1)
    return top + xp.log(xp.exp(logits - top[:, None]).sum(1))
