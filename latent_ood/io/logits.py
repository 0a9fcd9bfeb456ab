"""Logits, and the probabilities and log-probabilities that people pass for them."""

import numpy as np

from latent_ood.devices import is_traced
from latent_ood.errors import InputError
from latent_ood.kernels.arrays import Array, namespace
from latent_ood.kernels.compiling import spaced

LOGITS, PROBABILITIES, LOG_PROBABILITIES = "logits", "probabilities", "log-probabilities"
FITTED = "fitted"  # a detector's logits come from a layer that it fitted, and those of its inputs are ignored

_ROUNDING = 0.02  # of a row's total probability, in half precision or a spreadsheet
_SAMPLE = 64  # rows
_LEAST = float(np.finfo(np.float32).tiny)


def form_of(matrix: Array, expected: str | None = None, name: str = "logits") -> str:
    """The `expected` form holds while the values allow it, and for traced values.

    Otherwise probabilities are not negative and typically sum to 1 or 100, and the exponentials of log-probabilities
    to 1. A row or two of logits can come near that by chance, so they must come nearer. A lone column is a binary
    classifier's probability if thirty rows or more all lie within [0, 1].
    """
    if is_traced(sample := spaced(matrix, step=1 + len(matrix) // _SAMPLE)) or not len(matrix):
        return expected or LOGITS
    sample = np.asarray(sample, float)
    are_shares = bool(sample.min() >= 0 and matrix.min() >= 0)
    is_within_one = are_shares and bool(matrix.max() <= 1)
    if is_within_one and (expected == PROBABILITIES or (matrix.shape[1] == 1 and len(matrix) >= 30)):
        if expected == LOGITS:
            raise InputError(f"{name} is one column within [0, 1]; if those are probabilities p, give log(p / (1 - p))")
        return PROBABILITIES
    totals = sample.sum(1) / (1 if is_within_one else 100) if are_shares else np.exp(np.minimum(sample, 1)).sum(1)
    tolerance = min(_ROUNDING, 1e-5 ** (1 / len(np.unique(sample[:, 0]))))
    if matrix.shape[1] == 1 or np.sort(np.abs(totals - 1))[len(totals) // 2] > tolerance:
        return LOGITS
    return PROBABILITIES if are_shares else LOG_PROBABILITIES


def without_log_of_zero(matrix: Array) -> Array:
    """Log-probabilities with float32's least in place of a probability of 0."""
    is_host_float = isinstance(matrix, np.ndarray) and matrix.dtype.kind == "f" and matrix.size
    if is_host_float and matrix[:_SAMPLE].max() <= 0 and matrix.max() <= 0 and np.isfinite(matrix.max(-1)).all():
        return np.where(matrix == -np.inf, float(np.log(_LEAST)), matrix)
    return matrix


def as_logits(matrix: Array, form: str) -> Array:
    """With the same probabilities, a column a class. A probability of 0 counts as float32's least."""
    xp = namespace(matrix)
    if form != PROBABILITIES:
        return with_both_classes(matrix)
    matrix = xp.concatenate([1 - matrix, matrix], 1) if matrix.shape[1] == 1 else matrix
    return xp.log(xp.where(matrix == 0, _LEAST, matrix))


def with_both_classes(logits: Array) -> Array:
    """A binary classifier's lone logit z, or its weights, as the two (-z/2, z/2) with the same probabilities."""
    return namespace(logits).concatenate([-logits / 2, logits / 2], -1) if logits.shape[-1] == 1 else logits
