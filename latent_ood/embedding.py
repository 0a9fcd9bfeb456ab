"""The record that passes from networks and files to detectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np

from latent_ood.devices import is_jax, pytree
from latent_ood.errors import InputError
from latent_ood.kernels.arrays import Array
from latent_ood.kernels.compiling import compiled, taken
from latent_ood.kernels.rows import map_rows

ROLES = ("ids", "labels", "groups", "logits", "features")  # what a file's arrays or columns can be
ROW_FIELDS = (*ROLES, "seen", "unlabelled", "shared_ids")
PERTURBED = "perturbed"  # among `layers`, but not a stage: the features of each image after AdaSCALE's perturbation


class Head(NamedTuple):
    """A linear last layer."""

    weights: Array  # [width, classes]
    bias: Array

    def __call__(self, features: Array) -> Array:
        return _affine(features, self.weights, self.bias)


@compiled
def _affine(features: Array, weights: Array, bias: Array) -> Array:
    return features @ weights + bias


class PackedModel(NamedTuple):
    """A network and its preprocessing as plain data, which a detector can store without knowing either."""

    description: dict[str, Any]
    arrays: dict[str, np.ndarray]


class Static:
    """Any value as a static part of a pytree. A number or text is equal to its like, and all else only to itself."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> Any:
        return repr(self.value) if np.isscalar(self.value) else id(self.value)


@pytree
@dataclass
class Embedding:
    """What a network makes of n images, a row each. `embed` returns one, and you can make one from your own arrays.

    Indexing it takes rows, and `np.asarray` of it is the features. As a pytree, its leaves are the features, logits and
    layers. The rest is static, so `jit` compiles again for a record with other labels or ids. The fields that are not
    listed here are the library's own.

    Attributes:
        features: [n, width], the latent: the last layer's input.
        logits: [n, classes], or None.
        layers: a dict of [n, width] arrays by name, such as the stages' outputs averaged over space.
        labels: [n], or None. `embed` takes them from class folders.
        groups: [n], or None. Rows of one group, such as copies of one image, are not independent.
        ids: [n], or None. `embed` gives the files' paths.
        head: the last layer's (weights, bias), if it is linear.
        classes: the logits' names, in order.
        model: the network and its preprocessing, which a detector that is fitted on the record saves.

    Example:
        >>> record = lo.Embedding(np.ones((5, 8)), layers={"early": np.ones((5, 4))}, labels=np.arange(5))
        >>> part = record[3:]
        >>> len(part), part.layers["early"].shape, part.labels.tolist()
        (2, (2, 4), [3, 4])
    """

    features: Array
    logits: Array = None
    layers: dict[str, Array] = field(default_factory=dict)
    labels: Any = None
    groups: Any = None
    ids: Any = None
    seen: Any = None  # whether the network trained on each image
    head: Any = field(default=None, repr=False)
    classes: Any = field(default=None, repr=False)
    columns: Any = field(default=None, repr=False)  # the features' names, if they came from a table
    model: PackedModel | None = field(default=None, repr=False)
    logit_columns: Any = field(default=None, repr=False)
    unlabelled: Any = field(default=None, repr=False)  # whether each row's label stands for none
    shared_ids: Any = field(default=None, repr=False)  # a second id that repeats, such as each frame's video
    described: str = field(default="", repr=False)  # which of a file's columns or arrays were taken for what

    def __len__(self) -> int:
        return len(self.features)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.features, dtype, copy=copy)

    def __jax_array__(self) -> Array:
        return self.features

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Static, ...]]:
        values = tuple(getattr(self, each.name) for each in fields(self))
        return values[:3], tuple(map(Static, values[3:]))

    @classmethod
    def tree_unflatten(cls, static: tuple[Static, ...], leaves: tuple[Any, ...]) -> "Embedding":
        return cls(*leaves, *(each.value for each in static))

    def matrices(self) -> dict[str, Array]:
        present = {"features": self.features, "logits": self.logits, **self.layers}
        return {name: matrix for name, matrix in present.items() if matrix is not None and matrix.shape[1]}

    @property
    def has_logits(self) -> bool:
        return self.logits is not None or self.head is not None

    @property
    def logit_count(self) -> int:
        """It is 0 if there are neither logits nor a head."""
        return self.logits.shape[1] if self.logits is not None else 0 if self.head is None else len(self.head.bias)

    def labelled(self) -> "Embedding":
        """The rows that have a label; all of them if there are no labels."""
        return self if self.labels is None or self.unlabelled is None else self[~self.unlabelled]

    def need(self, name: str) -> Any:
        """One part of the record, for a detector that cannot do without it. The head stands in for missing logits.

        Args:
            name: "features", "logits", "labels", "head", or a layer's name.

        Returns:
            That part, which is [n, width] for features and layers, [n, classes] for logits, and [n] for labels.

        Raises:
            InputError: if the record lacks it. The message lists what the record has.

        Example:
            >>> lo.Embedding(np.ones((5, 8)), logits=np.ones((5, 3))).need("logits").shape
            (5, 3)
        """
        if name == "logits" and self.logits is None and self.head is not None:
            return map_rows(self.head, self.need("features"), least=256)
        present = self.matrices() | {key: x for key in ("labels", "head") if (x := getattr(self, key)) is not None}
        if name not in present:
            what = {"logits": "logits or head", "head": "head (a linear last layer's weights and bias)"}.get(name, name)
            raise InputError(f"this method needs {what}, and the input has only {', '.join(present)}")
        return present[name]

    def __getitem__(self, rows: Any) -> "Embedding":
        chosen = np.atleast_1d(np.arange(len(self))[rows])

        def part(arrays: list[Array]) -> Array:
            [whole] = arrays
            return taken(whole, chosen) if is_jax(whole) else map_rows(np.asarray, np.asarray(whole), chosen)

        return combine([self], part)


def combine(parts: Sequence[Embedding], join: Callable[[list[Array]], Array]) -> Embedding:
    """Joins each array of rows in the first part with its counterparts in the others."""
    arrays: dict[str, Any] = {
        name: join([getattr(part, name) for part in parts])
        for name in ROW_FIELDS
        if getattr(parts[0], name) is not None
    }
    layers = {name: join([part.layers[name] for part in parts]) for name in parts[0].layers}
    return replace(parts[0], **arrays, layers=layers)
