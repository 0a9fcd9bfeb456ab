"""A labelled set of prepared images, and ways to split and copy it.

Randomness here comes from `RandomState`, whose streams NumPy has frozen: a stored workdir must meet the same
split under any later NumPy.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np


@dataclass(frozen=True)
class LabelledImages:
    images: np.ndarray  # [n, size, size, channels], in [-1, 1]
    names: np.ndarray  # [n], class names
    ids: np.ndarray  # [n], the chip that a row shows; noisy copies share their chip's id
    elevations: np.ndarray  # [n], degrees; NaN where the source does not say

    @classmethod
    def of(
        cls, images: np.ndarray, names: Sequence[str], ids: Sequence[str], elevations: Sequence[float] = ()
    ) -> "LabelledImages":
        return cls(images, np.array(names), np.array(ids), np.array(elevations or [np.nan] * len(ids), float))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: np.ndarray) -> "LabelledImages":
        return LabelledImages(*(getattr(self, field.name)[rows] for field in fields(self)))

    def between(self, low: float, high: float) -> "LabelledImages":
        """The chips with an elevation in [low, high)."""
        return self[(self.elevations >= low) & (self.elevations < high)]


def stratified_split(data: LabelledImages, shares: Sequence[float], rng: np.random.RandomState) -> list[LabelledImages]:
    """Disjoint parts that together hold every image, each with its share of every class."""
    part = np.empty(len(data), int)
    for name in np.unique(data.names):
        rows = rng.permutation(np.flatnonzero(data.names == name))
        part[rows] = np.searchsorted(np.cumsum(shares)[:-1], (np.arange(len(rows)) + 0.5) / len(rows))
    return [data[part == index] for index in range(len(shares))]


def balanced_copies(data: LabelledImages, per_class: int, rng: np.random.RandomState) -> LabelledImages:
    """`per_class` rows of each class. Within a class, images' numbers of copies differ by at most one."""
    members = (np.flatnonzero(data.names == name) for name in np.unique(data.names))
    return data[np.concatenate([np.resize(rng.permutation(rows), per_class) for rows in members])]
