"""From a table's cells to a matrix. A cell holds a number or a vector, either of which may be text."""

import re
from decimal import Decimal

import numpy as np
import pandas as pd

from latent_ood.errors import InputError

# One run of numbers in brackets, as lists, tuples, arrays and tensors print. (1.5) is an accountant's -1.5 instead.
_VECTOR = re.compile(
    r"(?!\(\d+([.,]\d+)?\)$)(array|tensor)?[\[({][\[(\s]*+"
    r"(?P<numbers>([-+.\d]|nan|inf)[^][(){}]*+)[])}\s]+(,?\s*[a-z]+=.*)?"
)


def _printed_numbers(text: str) -> str | None:
    match = _VECTOR.fullmatch(re.sub(r"np\.\w+\(([^()]*)\)", r"\1", text.strip()))  # NumPy's scalars print their type
    return match["numbers"].strip().rstrip(",") if match else None


def is_vector(cell: object) -> bool:
    if isinstance(cell, str):
        return _printed_numbers(cell) is not None
    return (array := np.asarray(cell)).ndim > 0 and np.can_cast(array.dtype, float)


def is_measurement(column: pd.Series) -> bool:
    """Whether it holds a number that is not whole, alone or in a vector."""
    if any(map(is_vector, first := column.dropna().iloc[:1])):
        return bool((as_matrix(first.to_frame()) % 1).any())
    return any(isinstance(cell, float | np.floating | Decimal) and float(cell) % 1 > 0 for cell in column)


def as_matrix(frame: pd.DataFrame) -> np.ndarray:
    if len(frame) and any(dtype.kind not in "iufb" for dtype in set(frame.dtypes)):
        matrix = np.hstack([_numbers(column) for _, column in frame.items()])
    elif (matrix := frame.to_numpy()).dtype == object:  # nullable types, or booleans beside numbers
        matrix = frame.to_numpy(float, na_value=np.nan)
    if matrix.shape == frame.shape and (empty := matrix != matrix).any():
        row, place = divmod(int(empty.argmax()), frame.shape[1])
        raise InputError(f"row {row} has no value in column {frame.columns[place]}")
    return matrix


def _numbers(column: pd.Series) -> np.ndarray:
    if not any(map(is_vector, column.dropna().iloc[:1])):
        values = pd.to_numeric(column.astype(object), errors="coerce")
        if (bad := values.isna() & column.notna()).any():
            cell = f"row {bad.argmax()}, column {column.name} holds {str(column.iloc[bad.argmax()])[:40]!r}"
            raise InputError(f"{cell}; save plain numbers, or say what it is with --ids, --labels or --features")
        return values.to_numpy(float, na_value=np.nan)[:, None]
    vectors: list[np.ndarray] = []
    for row, cell in enumerate(column):
        try:
            vectors.append(_vector(cell))
            if vectors[row].shape != vectors[0].shape:
                raise ValueError(f"it has {vectors[row].size} numbers, and the first {vectors[0].size}")
        except ValueError as error:
            raise InputError(f"row {row}, column {column.name} is not a complete vector: {error!s:.100}") from error
    return np.stack(vectors)


def _vector(cell: object) -> np.ndarray:
    if not isinstance(cell, str) and is_vector(cell):
        return np.atleast_1d(np.asarray(cell).squeeze())
    if (text := _printed_numbers(str(cell))) is None:
        raise ValueError(f"it holds {cell!r}")
    if "..." in text:
        raise ValueError("it was printed with '...' in place of numbers; save vector.tolist()")
    # One separator throughout, so that a decimal comma cannot make two numbers of one.
    return np.array(re.split(r",\s+|\n" if ", " in text else r",\s*|\n" if "," in text else r"[;\s]+", text), float)
