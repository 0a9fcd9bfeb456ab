"""From whatever a caller holds (arrays, tensors, a DataFrame, a dict) to one checked `Embedding`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from latent_ood.devices import is_on_device, is_traced
from latent_ood.embedding import ROW_FIELDS, Embedding, Head
from latent_ood.errors import InputError
from latent_ood.io.arrays import as_array, as_points, as_rows
from latent_ood.kernels.arrays import Array, namespace


def as_record(features: Any, labelled: bool = True, **given: Any) -> Embedding:
    """`given` are fields that replace the record's own. Unless `labelled`, labels and groups are dropped unread."""
    if hasattr(features, "columns") and hasattr(features, "iloc"):
        from latent_ood.io.columns import from_frame

        record = from_frame(features)
    elif isinstance(features, Mapping):
        names = (*ROW_FIELDS, "layers", "head", "classes")
        fields: dict[str, Any] = {"features": None} | {key: features[key] for key in names if key in features}
        record = Embedding(**fields)
    else:
        record = features if isinstance(features, Embedding) else Embedding(features)
    record = replace(record, **{name: value for name, value in given.items() if value is not None})
    if not labelled:
        record.labels = record.groups = None

    rows, logits = None if record.features is None else _matrix(record.features, "features"), None
    if record.logits is not None:
        logits = _matrix(record.logits, "logits")
        is_column = rows is not None and len(rows) > 1 and logits.shape == (1, len(rows))
        logits = logits.T if is_column else logits
        if labelled and not is_traced(logits):
            require_not_probabilities(logits, "logits")
        logits = with_both_classes(logits)
    if rows is None:
        if logits is None:
            raise InputError("there are neither features nor logits")
        rows = logits[:, :0]
    layers = {name: _matrix(layer, name) for name, layer in record.layers.items()}
    for name, matrix in {"logits": logits, **layers}.items():
        if matrix is not None and len(matrix) != len(rows):
            raise InputError(f"{name} has {len(matrix)} rows, and features {len(rows)}")
    columns = {name: as_column(getattr(record, name), name, len(rows)) for name in ("labels", "groups", "ids", "seen")}
    return replace(record, features=rows, logits=logits, layers=layers, **columns)


def _matrix(values: Any, name: str) -> Array:
    """A vector is one row, and an empty list none. No columns mark features that were not given."""
    array = values if is_on_device(values) else as_array(values, name)
    if array.shape[-1:] == (0,) and array.ndim <= 2:
        return np.empty((len(array), 0), np.float32)
    return as_points(array[None] if array.ndim == 1 else array, name)


def with_both_classes(logits: Array) -> Array:
    """A binary classifier's lone logit z, or its weights, as the two (-z/2, z/2) with the same probabilities."""
    return namespace(logits).concatenate([-logits / 2, logits / 2], -1) if logits.shape[-1] == 1 else logits


def require_not_probabilities(logits: np.ndarray, name: str) -> None:
    """A lone column within [0, 1] would put every row in one class."""
    if logits.shape[-1] == 1 and logits.size >= 30 and logits.min() >= 0 and logits.max() <= 1:
        raise InputError(f"{name} is one column within [0, 1]; if those are probabilities p, give log(p / (1 - p))")


def permuted(matrix: np.ndarray, names: Sequence[str] | None, wanted: Sequence[str] | None) -> np.ndarray:
    """As `in_order`, but only if the names are the same ones: no column may be left out."""
    return in_order(matrix, names, wanted) if set(names or ()) == set(wanted or ()) else matrix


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


def as_column(values: Any, name: str, count: int) -> Any:
    """One value a row, none missing: numbers or text. None stays None."""
    if values is None:
        return None
    # As objects, or NumPy would turn a NaN among strings into the text "nan".
    column: Any = np.array(values, object) if isinstance(values, list | tuple) else as_array(values, name)
    column = column[:, 0] if column.shape == (count, 1) else column
    if column.shape != (count,):
        raise InputError(f"{name} must have one value for each of {count} rows, not {list(column.shape)}")
    if column.dtype.kind in "OT":
        import pandas as pd

        column = np.array(np.where(pd.isna(column), "", column).tolist())
        column = column.astype(str) if column.dtype == object else column
    if column.dtype.kind == "S":
        column = np.char.decode(column, "utf-8", "backslashreplace")
    missing = column == "" if column.dtype.kind == "U" else column != column
    if name != "ids" and missing.any():
        raise InputError(f"{name} has no value in row {missing.argmax()}")
    if name == "labels" and column.dtype.kind == "f" and (np.abs(column) < 2**53).all() and not (column % 1).any():
        return column.astype(np.int64)
    return column


def as_head(head: Any, record: Embedding) -> Head:
    """From (weights, bias), with weights as Flax lays them out or as PyTorch does. The bias may be None."""
    bias: Any
    if isinstance(head, Head):
        weights, bias = head
    else:
        if isinstance(head, Mapping):
            head = next((head[key] for key in ("kernel", "weight", "weights") if key in head), None), head.get("bias")
        head = (head.weight, head.bias) if hasattr(head, "weight") else head
        if not isinstance(head, tuple | list) or len(head) != 2:
            raise InputError("head must be the last layer's (weights, bias)")
        weights = as_rows(head[0], "the head's weights")
        bias = None if head[1] is None else as_rows(as_array(head[1], "bias").reshape(1, -1), "the head's bias")[0]
    width = record.need("features").shape[1]
    if width not in weights.shape:
        raise InputError(f"the head's weights are {list(weights.shape)}, but the features are {width} wide")
    weights, is_square = weights if len(weights) == width else weights.T, weights.shape == (width, width) and width > 1
    bias = np.zeros(weights.shape[1], weights.dtype) if bias is None else bias
    if weights.shape[1] == len(bias) == 1:
        weights, bias = with_both_classes(weights), with_both_classes(bias)
    for name, count in (("bias", len(bias)), ("logits", len(bias if record.logits is None else record.logits.T))):
        if count != weights.shape[1]:
            raise InputError(f"the head's weights have {weights.shape[1]} classes, and the {name} {count}")
    if isinstance(head, Head):
        return Head(weights, bias)
    layouts = [Head(weights, bias), *[Head(weights.T, bias)] * is_square]
    if record.logits is None:
        if not np.array_equal(layouts[0].weights, layouts[-1].weights):
            raise InputError("the head's weights are square, so their layout is unknown: give logits too")
        return layouts[0]
    features, logits = np.asarray(record.features[:64]), np.asarray(record.logits[:64])
    gaps = [np.abs(layout(features) - logits).mean() for layout in layouts]
    if min(gaps) > 0.05 * logits.std() + 1e-3 * np.abs(logits).mean():
        raise InputError(f"the head misses the logits by {min(gaps):.3g} on average; check its bias, or give only one")
    return layouts[np.argmin(gaps)]


def name_text(name: Any) -> str:
    """A class as text, by which 3, 3.0 and "3" are one."""
    return str(int(name) if isinstance(name, float) and name.is_integer() else name)


def as_names(classes: Any, count: int) -> np.ndarray:
    """The logits' names, from a sequence, or from a dict of either direction: `id2label` or `class_to_idx`."""
    if isinstance(classes, Mapping):
        names_first = not any(isinstance(key, Integral) for key in classes) and all(
            isinstance(value, Integral) for value in classes.values()
        )
        by_column = {str(a): b for a, b in (map(reversed, classes.items()) if names_first else classes.items())}
        if by_column.keys() != set(map(str, range(len(classes)))):
            raise InputError("classes, as a dict, must pair each name with a column number from 0")
        classes = [by_column[str(column)] for column in range(len(classes))]
    if len(classes) != count:
        raise InputError(f"classes has {len(classes)} names for {count} logits")
    return np.asarray(list(classes))


def class_numbers(labels: np.ndarray, logits: np.ndarray, classes: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """Each label's column of the logits, and the columns' names.

    Labels that are not among `classes` are columns if they are whole numbers within range. Without `classes`, any
    others take the columns in sorted order.
    """
    names, index = np.unique(labels, return_inverse=True)
    count, whole = logits.shape[1], names.dtype.kind in "iuf" and bool((names == names.round()).all())
    are_columns = whole and names.min() >= 0 and names.max() < count
    if classes is not None:
        classes = as_names(classes, count)
        columns = {name_text(name): column for column, name in enumerate(classes.tolist())}
        if len(columns) < count:
            raise InputError(f"classes must name each of the {count} logits once, and has {len(columns)} names")
        unknown = [name for name in names.tolist() if name_text(name) not in columns]
        if not unknown:
            return np.array([columns[name_text(name)] for name in names.tolist()], int)[index], classes
        are_columns = are_columns and len(unknown) == len(names) and not any(map(str.isdigit, columns))
        if not are_columns or np.mean(logits.argmax(1) == labels) <= min(0.5, 2 / count):  # or another task's numbers
            raise InputError(f"the label {unknown[0]!r} is none of the model's classes")
    if are_columns:
        return names.astype(int)[index], np.arange(count) if classes is None else classes
    if len(names) != count:
        raise InputError(f"there are {len(names)} labels for {count} logits; give classes, in the order of the logits")
    confusion = np.zeros((count, count))
    np.add.at(confusion, (index, logits.argmax(1)), np.bincount(index)[index] ** -0.5)  # so that rare classes count too
    if confusion.trace() < 0.9 * confusion.max(1).sum():
        from scipy.optimize import linear_sum_assignment

        if confusion.trace() < 0.9 * confusion[linear_sum_assignment(confusion, maximize=True)].sum():
            raise InputError("the labels, in sorted order, do not match the logits; give classes, in the logits' order")
    return index, names
