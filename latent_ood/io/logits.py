"""Logits, and the probabilities and log-probabilities that people pass for them."""

import numpy as np

from latent_ood.devices import is_traced
from latent_ood.kernels.arrays import Array, namespace

LOGITS, PROBABILITIES, LOG_PROBABILITIES = "logits", "probabilities", "log-probabilities"

_ROUNDING = 0.02  # of a row's total probability, in half precision or a spreadsheet
_SAMPLE = 64  # rows


def form_of(matrix: Array, expected: str = LOGITS) -> str:
    """Probabilities are not negative and sum to 1, and so do the exponentials of log-probabilities.

    A row or two of logits can come near that by chance, so they must come nearer, unless that form is `expected`. A
    lone column is a binary classifier's probability if all of it lies within [0, 1]. Traced values are as expected.
    """
    if is_traced(sample := matrix[:: 1 + len(matrix) // _SAMPLE]) or not len(matrix):
        return expected
    sample = np.asarray(sample, float)
    if matrix.shape[1] == 1:
        is_telling = len(matrix) >= 30 or expected == PROBABILITIES
        return PROBABILITIES if is_telling and matrix.min() >= 0 and matrix.max() <= 1 else LOGITS
    for form, values in ((PROBABILITIES, sample), (LOG_PROBABILITIES, np.exp(np.minimum(sample, 1)))):
        tolerance = _ROUNDING if form == expected else min(_ROUNDING, 1e-5 ** (1 / len(np.unique(sample[:, 0]))))
        if values.min() >= 0 and np.abs(values.sum(1) - 1).max() <= tolerance:
            return form
    return LOGITS


def as_logits(matrix: Array, form: str) -> Array:
    """With the same probabilities, a column a class. A probability of 0 counts as float32's least."""
    xp = namespace(matrix)
    if form != PROBABILITIES:
        return with_both_classes(matrix)
    matrix = xp.concatenate([1 - matrix, matrix], 1) if matrix.shape[1] == 1 else matrix
    return xp.log(xp.where(matrix == 0, np.finfo(np.float32).tiny, matrix))


def with_both_classes(logits: Array) -> Array:
    """A binary classifier's lone logit z, or its weights, as the two (-z/2, z/2) with the same probabilities."""
    return namespace(logits).concatenate([-logits / 2, logits / 2], -1) if logits.shape[-1] == 1 else logits
