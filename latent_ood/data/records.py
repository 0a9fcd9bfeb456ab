"""From whatever a caller holds (arrays, tensors, a DataFrame, a dict) to one checked `Embedding`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from latent_ood.embedding import ROW_FIELDS, Embedding, Head
from latent_ood.errors import InputError
from latent_ood.kernels.rows import as_array, as_rows


def as_record(features: Any, labelled: bool = True, **given: Any) -> Embedding:
    """`given` are fields that replace the record's own. Unless `labelled`, labels and groups are dropped unread."""
    if hasattr(features, "columns") and hasattr(features, "iloc"):
        from latent_ood.data.columns import from_frame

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

    logits = None if record.logits is None else _matrix(record.logits, "logits")
    rows = logits[:, :0] if record.features is None and logits is not None else _matrix(record.features, "features")
    layers = {name: _matrix(layer, name) for name, layer in record.layers.items()}
    for name, matrix in {"logits": logits, **layers}.items():
        if matrix is not None and len(matrix) != len(rows):
            raise InputError(f"{name} has {len(matrix)} rows, and features {len(rows)}")
    columns = {name: as_column(getattr(record, name), name, len(rows)) for name in ("labels", "groups", "ids", "seen")}
    return replace(record, features=rows, logits=logits, layers=layers, **columns)


def _matrix(values: Any, name: str) -> np.ndarray:
    """A vector is one row, and an empty list none. No columns mark features that were not given."""
    if values is None:
        raise InputError("there are neither features nor logits")
    array = as_array(values, name)
    if array.shape[-1:] == (0,) and array.ndim <= 2:
        return np.empty((len(array), 0), np.float32)
    return as_rows(array[None] if array.ndim == 1 else array, name)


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
    weights = weights if len(weights) == width else weights.T
    bias = np.zeros(weights.shape[1], weights.dtype) if bias is None else bias
    for name, count in (("bias", len(bias)), ("logits", len(bias if record.logits is None else record.logits.T))):
        if count != weights.shape[1]:
            raise InputError(f"the head's weights have {weights.shape[1]} classes, and the {name} {count}")
    if isinstance(head, Head):
        return head
    layouts = [Head(weights, bias), *[Head(weights.T, bias)] * (weights.shape[1] == width)]
    if record.logits is None:
        if not np.array_equal(layouts[0].weights, layouts[-1].weights):
            raise InputError("the head's weights are square, so their layout is unknown: give logits too")
        return layouts[0]
    features, logits = record.features[:64], record.logits[:64]
    gaps = [np.abs(layout(features) - logits).mean() for layout in layouts]
    if min(gaps) > 0.05 * logits.std() + 1e-3 * np.abs(logits).mean():
        raise InputError(f"the head misses the logits by {min(gaps):.3g} on average; check its bias, or give only one")
    return layouts[np.argmin(gaps)]


def class_numbers(labels: np.ndarray, logits: np.ndarray, classes: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """Each label's column of the logits, and the columns' names.

    Without `classes`, whole numbers within range are columns, and other labels take the columns in sorted order.
    """
    names, index = np.unique(labels, return_inverse=True)
    count, whole = logits.shape[1], names.dtype.kind in "iuf" and bool((names == names.round()).all())
    if classes is not None:
        if len(classes) != count or len(set(map(str, classes))) != count:
            raise InputError(f"classes must name each of the {count} logits once, and has {len(classes)} names")
        columns = {str(name): column for column, name in enumerate(np.asarray(classes).tolist())}
        if unknown := [name for name in names.tolist() if str(name) not in columns]:
            raise InputError(f"the label {unknown[0]!r} is none of the model's classes")
        return np.array([columns[str(name)] for name in names.tolist()], int)[index], np.asarray(classes)
    if whole and names.min() >= 0 and names.max() < count:
        return names.astype(int)[index], np.arange(count)
    if len(names) != count:
        raise InputError(f"there are {len(names)} labels for {count} logits; give classes, in the order of the logits")
    confusion = np.zeros((count, count))
    np.add.at(confusion, (index, logits.argmax(1)), np.bincount(index)[index] ** -0.5)  # so that rare classes count too
    if confusion.trace() < 0.9 * confusion.max(1).sum():
        from scipy.optimize import linear_sum_assignment

        if confusion.trace() < 0.9 * confusion[linear_sum_assignment(confusion, maximize=True)].sum():
            raise InputError("the labels, in sorted order, do not match the logits; give classes, in the logits' order")
    return index, names
