"""Which columns of a table are features, and which are ids, labels, groups or logits."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pandas as pd

from latent_ood.embedding import ROLES, Embedding
from latent_ood.errors import InputError

# The names that need no flag, in any letter case. pandas gives its index no name, or "Unnamed: 0" once read back.
_USUAL = {
    "ids": r"ids?|\w+[_ ]id|file([_ ]?(name|path))?|path|name|image|index|unnamed: 0|",
    "labels": r"labels?|class|target",
    "groups": r"groups?([_ ]id)?",
    "logits": r"logits?[\W_]*\d*",
}


def usual_role(name: str) -> str | None:
    plain = re.sub(r"^(label|class)[_ ](id|name)$", r"\1", name.strip().casefold())
    return next((role for role in reversed(_USUAL) if re.fullmatch(_USUAL[role], plain)), None)


def chosen(names: Sequence[str], choice: str) -> list[int]:
    """The places of the columns that `choice` lists: names, patterns such as `f*`, or numbers from 1 such as `2-9`."""
    places: list[int] = []
    for item in [choice] if choice in names else map(str.strip, choice.split(",")):
        found = [place for place, name in enumerate(names) if name == item]
        if not found and (span := re.fullmatch(r"(\d+)(?:-(\d*))?", item)):
            last = span[1] if span[2] is None else span[2] or len(names)
            found = list(range(int(span[1]) - 1, int(last))) if 1 <= int(span[1]) <= int(last) <= len(names) else []
        places += found or [place for place, name in enumerate(names) if fnmatchcase(name.lower(), item.lower())]
    return places


def with_hints(names: Sequence[str], choices: Mapping[str, str], hints: Mapping[str, str]) -> dict[str, str]:
    fitting = {role: hint for role, hint in hints.items() if role in ROLES and (hint == "none" or chosen(names, hint))}
    return fitting | dict(choices)


def assign_roles(names: Sequence[str], choices: Mapping[str, str]) -> dict[str, list[int]]:
    """Each role's places. A column with no other role is a feature."""
    roles = {role: [] if choice == "none" else chosen(names, choice) for role, choice in choices.items()}
    for role, choice in choices.items():
        if choice != "none" and (not roles[role] or (len(roles[role]) > 1 and role in ROLES[:3])):
            raise InputError(f"--{role}={choice} names {len(roles[role])} of the columns {_listing(names)}")
    taken = {place for places in roles.values() for place in places}
    usual = {place: usual_role(name) or "features" for place, name in enumerate(names) if place not in taken}
    roles = {role: [place for place in usual if usual[place] == role] for role in ROLES} | roles
    # Of several ids, one called so comes first and an unnamed index last.
    order = {"id": 0, "ids": 0, "": 2, "unnamed: 0": 2}
    roles["ids"].sort(key=lambda place: order.get(names[place].casefold(), 1))
    roles["labels"].sort(key=lambda place: not names[place].casefold().startswith("label"))
    if "logits" not in choices and all(re.fullmatch(r"\D*\d+", names[place]) for place in roles["logits"]):
        roles["logits"].sort(key=lambda place: int(re.sub(r"\D", "", names[place])))
    # Numbered columns that were sorted as text, with 10 before 2, are put back. Any other order is the user's.
    own = [names[place] for place in roles["features"]]
    if "features" not in choices and own == sorted(own) and all(map(str.isdecimal, own)):
        roles["features"].sort(key=lambda place: int(names[place]))
    return roles


def suspect_column(frame: pd.DataFrame, features: list[int], has_header: bool = True) -> str | None:
    """A column of whole numbers that stands out, by its values or its name, is likely an id or a label."""
    part = frame.iloc[:1000, features]
    if len(features) < 2 or not all(map(pd.api.types.is_numeric_dtype, set(part.dtypes))):
        return None
    values, stems = part.to_numpy(float, na_value=np.nan), [re.sub(r"\d+", "", str(name)) for name in part.columns]
    whole, families = np.flatnonzero((values == values.round()).all(0) & values.any(0)), Counter(stems)
    few, numbered = len(whole) <= min(3, len(features) - 1), max(families.values()) >= max(4, len(features) / 2)
    for place in whole:
        named_apart = has_header and families[stems[place]] == 1 and (few or numbered)
        at_an_end = not has_header and few and place in (0, len(features) - 1)
        counts_rows = len(values) >= 20 and (np.diff(values[:, place]) == 1).all()
        if named_apart or at_an_end or (counts_rows and place == 0):
            return str(part.columns[place])
    return None


def require_plain_features(frame: pd.DataFrame, features: list[int], has_header: bool = True) -> None:
    if name := suspect_column(frame, features, has_header):
        raise InputError(
            f"column {name} holds whole numbers, and may be no feature; "
            f"say what it is with --ids={name}, --labels={name}, --groups={name} or --features"
        )


def _listing(names: Sequence[str]) -> str:
    return ", ".join(names if len(names) <= 8 else [*names[:5], "...", *names[-2:]])


def from_frame(frame: pd.DataFrame, roles: dict[str, list[int]] | None = None) -> Embedding:
    """Features may be a column each, or one column of vectors."""
    names = [str(name).strip() for name in frame.columns]
    roles, is_checked = roles or assign_roles(names, {}), roles is not None
    if not is_checked and (name := suspect_column(frame, roles["features"])):
        warnings.warn(
            f"the column {name} holds whole numbers, and is taken as a feature; drop it if it is none", stacklevel=2
        )
    if len(frame) and frame.dtypes.eq(object).any():
        vectors = [place for place in roles["features"] if np.ndim(frame.iloc[0, place]) == 1]
        roles = roles | {"features": vectors} if len(vectors) == 1 else roles
    fields: dict[str, Any] = {role: frame.iloc[:, roles[role][0]].to_numpy() for role in ROLES[:3] if roles[role]}
    if "ids" not in fields and not isinstance(frame.index, pd.RangeIndex):
        fields["ids"] = frame.index.to_flat_index().map(str).to_numpy()
    for role, field in (("features", "columns"), ("logits", "logit_columns")):
        if roles[role] or role == "features":
            fields[role], own = _numbers(frame.iloc[:, roles[role]]), tuple(names[place] for place in roles[role])
            fields[field] = own if len(set(own)) == fields[role].shape[1] else None
    return Embedding(**fields)


def _numbers(frame: pd.DataFrame) -> np.ndarray:
    if frame.shape[1] == 1 and len(frame) and np.ndim(frame.iloc[0, 0]) == 1:
        vectors = frame.iloc[:, 0].to_list()
        if (
            odd := next((row for row, x in enumerate(vectors) if np.shape(x) != np.shape(vectors[0])), None)
        ) is not None:
            raise InputError(
                f"row {odd} of {frame.columns[0]!r} is not a vector of {len(vectors[0])} numbers like row 0"
            )
        return np.stack(vectors)
    for name, dtype in frame.infer_objects().dtypes.items():
        if len(frame) and not pd.api.types.is_numeric_dtype(dtype):
            raise InputError(f"the column {name!r} is not numeric; choose the features, or call it id, label or group")
    array = frame.to_numpy()
    return frame.to_numpy(np.float64, na_value=np.nan) if array.dtype == object else array
