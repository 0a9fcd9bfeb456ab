"""Matching a table's columns to the reference's, by name."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from latent_ood.errors import InputError


def permuted(matrix: np.ndarray, names: Sequence[str] | None, wanted: Sequence[str] | None) -> np.ndarray:
    """As `in_order`, but only if the names are the same ones: no column may be left out."""
    return in_order(matrix, names, wanted) if set(names or ()) == set(wanted or ()) else matrix


def like_columns(matrix: np.ndarray, frame: Any, other: Any) -> np.ndarray:
    """The `matrix` of one DataFrame, with its columns in the order of another's. Of anything else, as it is."""
    if not hasattr(frame, "columns") or not hasattr(other, "columns"):
        return matrix
    return permuted(matrix, list(map(str, frame.columns)), list(map(str, other.columns)))


def counts_up(names: Sequence[str]) -> bool:
    """Whether they only number their columns, from 0 or 1."""
    return any(list(names) == [str(start + step) for step in range(len(names))] for start in (0, 1))


def _carries_on(names: Sequence[str], wanted: Sequence[str]) -> bool:
    """Whether a numbered series goes further than is wanted, as the features of a wider network do."""

    def ends(series: Sequence[str]) -> dict[str, int]:
        matches = (re.fullmatch(r"(\D*)(\d+)", name) for name in series)
        return dict(sorted((match[1], int(match[2])) for match in matches if match))

    own = ends(names)
    return len(names) > len(wanted) and any(own.get(stem, 0) > end for stem, end in ends(wanted).items())


def in_order(matrix: np.ndarray, names: Sequence[str] | None, wanted: Sequence[str] | None) -> np.ndarray:
    """A table's `wanted` columns, in that order. Where names tell nothing, it stays as it is."""
    if names is None or wanted is None or list(names) == list(wanted) or _carries_on(names, wanted):
        return matrix
    places = {key: place for fold in (str.casefold, str) for place, key in enumerate(map(fold, names))}
    order = [places.get(name, places.get(name.casefold(), -1)) for name in wanted]
    if min(order, default=0) >= 0:
        return matrix.take(order, 1)
    if max(order) < 0 or counts_up(names) or counts_up(wanted):
        return matrix
    raise InputError(f"the input lacks the column {wanted[order.index(-1)]!r}, which the reference has")
