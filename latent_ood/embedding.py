"""The record that passes from networks and files to detectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from latent_ood.errors import InputError
from latent_ood.kernels.rows import map_rows

ROLES = ("ids", "labels", "groups", "logits", "features")  # what a file's arrays or columns can be
ROW_FIELDS = (*ROLES, "seen")


class Head(NamedTuple):
    """A linear last layer."""

    weights: np.ndarray  # [width, classes]
    bias: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weights + self.bias


class PackedModel(NamedTuple):
    """A network and its preprocessing as plain data, which a detector can store without knowing either."""

    description: dict[str, Any]
    arrays: dict[str, np.ndarray]


@dataclass
class Embedding:
    """What a network makes of some images, a row each."""

    features: np.ndarray  # the latent: the last layer's input
    logits: Any = None
    layers: dict[str, np.ndarray] = field(default_factory=dict)  # stages' outputs, averaged over space
    labels: Any = None
    groups: Any = None  # rows of one group, such as copies of one image, are not independent
    ids: Any = None
    seen: Any = None  # whether the network trained on each image
    head: Any = field(default=None, repr=False)
    classes: Any = field(default=None, repr=False)  # names, in the order of the logits
    columns: Any = field(default=None, repr=False)  # the features' names, if they came from a table
    model: PackedModel | None = field(default=None, repr=False)
    logit_columns: Any = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.features)

    def matrices(self) -> dict[str, np.ndarray]:
        present = {"features": self.features, "logits": self.logits, **self.layers}
        return {name: matrix for name, matrix in present.items() if matrix is not None and matrix.shape[1]}

    @property
    def has_logits(self) -> bool:
        return self.logits is not None or self.head is not None

    def need(self, name: str) -> Any:
        """The features, logits, labels, head or a layer, by name. The head stands in for missing logits."""
        if name == "logits" and self.logits is None and self.head is not None:
            return map_rows(self.head, self.need("features"), least=256)
        present = self.matrices() | {key: x for key in ("labels", "head") if (x := getattr(self, key)) is not None}
        if name not in present:
            what = {"logits": "logits or head", "head": "head (a linear last layer's weights and bias)"}.get(name, name)
            raise InputError(f"this method needs {what}, and the input has only {', '.join(present)}")
        return present[name]

    def __getitem__(self, rows: Any) -> "Embedding":
        chosen = np.atleast_1d(np.arange(len(self))[rows])
        return combine([self], lambda arrays: map_rows(np.asarray, np.asarray(arrays[0]), chosen))


def combine(parts: Sequence[Embedding], join: Callable[[list[np.ndarray]], np.ndarray]) -> Embedding:
    """Joins each array of rows in the first part with its counterparts in the others."""
    arrays: dict[str, Any] = {
        name: join([getattr(part, name) for part in parts])
        for name in ROW_FIELDS
        if getattr(parts[0], name) is not None
    }
    layers = {name: join([part.layers[name] for part in parts]) for name in parts[0].layers}
    return replace(parts[0], **arrays, layers=layers)
