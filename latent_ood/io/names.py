"""Columns by name: the roles that names suggest, names in flags and messages, and matching the reference's."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import groupby

import numpy as np

from latent_ood.embedding import ROLES
from latent_ood.errors import InputError

Choices = Mapping[str, str]  # by role: the array or columns that hold it
ONE_COLUMN_ROLES = ("ids", "labels", "groups")

# The names that need no flag, in any letter case. pandas gives its index no name, or "Unnamed: 0" once read back.
_USUAL = re.compile(
    r"(?P<logits>logits?[\W_]*\d*)|(?P<groups>groups?([_ ]id)?)|(?P<labels>labels|target|(label|class)([_ ](id|name))?)"
    r"|(?P<ids>ids?|\w+[_ ]id|file([_ ]?(name|path))?|path|name|image|index|unnamed: 0|)"
)


def usual_role(name: str) -> str | None:
    return match.lastgroup if (match := _USUAL.fullmatch(name.casefold())) else None


def stem(name: str) -> str:
    return re.sub(r"\d+", "", name)


def chosen_places(names: Sequence[str], choice: str) -> list[int]:
    """The places of the columns that `choice` lists: names, patterns such as `f*`, or numbers from 1 such as `2-9`."""
    places: list[int] = []
    for item in [] if choice == "none" else [choice] if choice in names else map(str.strip, choice.split(",")):
        found = [place for place, name in enumerate(names) if name == item]
        if not found and (span := re.fullmatch(r"(\d+)(?:-(\d*))?", item)):
            last = span[1] if span[2] is None else span[2] or len(names)
            found = list(range(int(span[1]) - 1, int(last))) if 1 <= int(span[1]) <= int(last) <= len(names) else []
        places += found or [place for place, name in enumerate(names) if fnmatchcase(name.lower(), item.lower())]
    return places


def with_hints(names: Sequence[str], choices: Choices, hints: Choices) -> Choices:
    fitting = {role: hint for role, hint in hints.items() if hint == "none" or chosen_places(names, hint)}
    return {role: choice for role, choice in (fitting | dict(choices)).items() if role in ROLES}


def abridged(names: Sequence[str]) -> str:
    """A numbered series as its ends. A long list loses its middle, but no name that suggests another role."""
    series = [list(run) for _, run in groupby((name or "(unnamed)" for name in names), stem)]
    items = [f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(run) for run in series]
    if len(items) > 8:
        items[4:-1] = [item for item, _ in groupby(item if usual_role(item) else "..." for item in items[4:-1])]
    return ", ".join(items) + (f" ({len(names)} columns)" if len(names) > 2 else "")


def permuted(matrix: np.ndarray, names: Sequence[str] | None, wanted: Sequence[str] | None) -> np.ndarray:
    """As `in_order`, but only if the names are the same ones: no column may be left out."""
    return in_order(matrix, names, wanted) if set(names or ()) == set(wanted or ()) else matrix


def like_columns(matrix: np.ndarray, frame: object, other: object) -> np.ndarray:
    """The `matrix` of one DataFrame, with its columns in the order of another's. Of anything else, as it is."""
    if not hasattr(frame, "columns") or not hasattr(other, "columns"):
        return matrix
    return permuted(matrix, list(map(str, frame.columns)), list(map(str, other.columns)))


def counts_up(names: Sequence[str]) -> bool:
    """Whether they only number their columns, from 0 or 1."""
    return any(list(names) == [str(start + step) for step in range(len(names))] for start in (0, 1))


def _extends_series(names: Sequence[str], wanted: Sequence[str]) -> bool:
    """Whether a numbered series goes further than is wanted, as the features of a wider network do."""

    def ends(series: Sequence[str]) -> dict[str, int]:
        matches = (re.fullmatch(r"(\D*)(\d+)", name) for name in series)
        return dict(sorted((match[1], int(match[2])) for match in matches if match))

    own = ends(names)
    return len(names) > len(wanted) and any(own.get(stem, 0) > end for stem, end in ends(wanted).items())


def in_order(matrix: np.ndarray, names: Sequence[str] | None, wanted: Sequence[str] | None) -> np.ndarray:
    """A table's `wanted` columns, in that order. Where names tell nothing, it stays as it is."""
    if names is None or wanted is None or list(names) == list(wanted) or _extends_series(names, wanted):
        return matrix
    places = {key: place for fold in (str.casefold, str) for place, key in enumerate(map(fold, names))}
    order = [places.get(name, places.get(name.casefold(), -1)) for name in wanted]
    if min(order, default=0) >= 0:
        return matrix.take(order, 1)
    if max(order) < 0 or counts_up(names) or counts_up(wanted):
        return matrix
    raise InputError(f"the input lacks the column {wanted[order.index(-1)]!r}, which the reference has")
