"""Whether the whole batch has moved, as under blur, or other rows have only joined familiar ones.

Scores cannot tell the two apart, but the rows that score low can: beside unknown classes they are just as before.
"""

from typing import NamedTuple

import numpy as np

from latent_ood.kernels.rows import sampled_rows, unit_rows
from latent_ood.verdict.rows import numbered

TYPICAL = 0.6  # the quantile of the held-out scores up to which a row looks familiar

_MOST_ROWS = 2000
_MOST_COLUMNS = 64
_FEWEST_ROWS = 3


class Points(NamedTuple):
    vectors: np.ndarray
    scores: np.ndarray
    guesses: np.ndarray


def movement(batch: Points, held_out: Points) -> float:
    """From 0, if the batch's low-scoring rows are where the held-out ones are, to 1, if most moved or none is left.

    The high-scoring rows give a direction. Along it, an AUROC compares the two sides' low-scoring rows. If a fifth of
    the batch's are unknown rows that look familiar, that is at most 0.6; the result rises from there to 1 at 0.7.
    """
    sides = [Points(*(x[sampled_rows(len(x), _MOST_ROWS)] for x in side)) for side in (batch, held_out)]
    vectors, scores, guesses = map(np.concatenate, zip(*sides, strict=True))
    is_own = np.arange(len(scores)) < len(sides[0].scores)
    is_low = scores <= np.quantile(scores[~is_own], TYPICAL)
    # Then doubt favours a shift, and otherwise unknown classes. A few rows cannot show that none is left.
    are_gone = (is_low[is_own].sum() + 1) / is_own.sum() < 0.1

    vectors = unit_rows(vectors)
    if vectors.shape[1] > _MOST_COLUMNS:
        vectors = vectors @ np.random.default_rng(0).standard_normal((vectors.shape[1], _MOST_COLUMNS), np.float32)
    # Each row is measured from the held-out rows with its guess and on its side, so that the class mix has no say.
    cells = numbered(2 * guesses + is_low)
    sizes = np.bincount(cells, ~is_own)
    sums = np.column_stack([np.bincount(cells[~is_own], column, len(sizes)) for column in vectors[~is_own].T])
    residuals, usable = vectors - (sums / np.maximum(sizes, 1)[:, None])[cells], sizes[cells] >= _FEWEST_ROWS
    own, others, far = (residuals[usable & x] for x in (is_own & is_low, ~is_own & is_low, is_own & ~is_low))
    if min(len(own), len(others), len(far)) < _FEWEST_ROWS:
        return float(are_gone)
    scatter = others.T @ others
    direction = np.linalg.solve(scatter + (0.1 * scatter.diagonal().mean() + 1e-12) * np.eye(len(scatter)), far.sum(0))
    auroc = np.searchsorted(np.sort(others @ direction), own @ direction).mean() / len(others)
    error = np.sqrt((1 / len(own) + 1 / len(others)) / 12)
    return float(np.interp(auroc + 2 * error if are_gone else auroc - error, [0.6, 0.7], [0, 1]))
