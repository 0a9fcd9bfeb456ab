"""The record that passes from networks to detectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from latent_ood.errors import InputError


@dataclass
class Embedding:
    """What a network makes of some images, a row each."""

    features: np.ndarray  # the latent: the last layer's input
    logits: Any = None
    layers: dict[str, np.ndarray] = field(default_factory=dict)  # stages' outputs, averaged over space
    labels: Any = None
    groups: Any = None  # rows of one group, such as copies of one image, are not independent

    def __len__(self) -> int:
        return len(self.features)

    def matrices(self) -> dict[str, np.ndarray]:
        return {"features": self.features, **({} if self.logits is None else {"logits": self.logits}), **self.layers}

    def need(self, name: str) -> np.ndarray:
        """The features, logits, labels or a layer, by name."""
        present = self.matrices() | ({} if self.labels is None else {"labels": self.labels})
        if name not in present:
            raise InputError(f"this method needs {name}, and the input has only {', '.join(present)}")
        return present[name]

    def __getitem__(self, rows: Any) -> "Embedding":
        return combine([self], lambda arrays: np.asarray(arrays[0])[rows])


def combine(parts: Sequence[Embedding], join: Callable[[list[np.ndarray]], np.ndarray]) -> Embedding:
    """Joins each array of the first part with its counterparts in the others."""
    arrays = {
        name: join([getattr(part, name) for part in parts])
        for name in ("features", "logits", "labels", "groups")
        if getattr(parts[0], name) is not None
    }
    return Embedding(**arrays, layers={name: join([part.layers[name] for part in parts]) for name in parts[0].layers})
