"""How a matrix's values are distributed: a quantile of them all, and each row's histogram."""

import numpy as np

from latent_ood.devices import is_jax
from latent_ood.kernels.arrays import Array, namespace
from latent_ood.kernels.rows import blocks
from latent_ood.parallel import in_parallel

_BLOCK_VALUES = 2**18
_SAMPLE = 2**14  # values


def ranked_value(rows: Array, rank: int) -> Array:
    """The value that has this place, from 0, among all of the matrix's in ascending order."""
    if not is_jax(rows):
        # A sample gives bounds that all but surely hold it, and only the few values between them are sorted.
        sample = np.sort(rows[np.divmod(np.random.default_rng(0).integers(rows.size, size=_SAMPLE), rows.shape[1])])
        expected = _SAMPLE * rank / rows.size
        margin = 2 + 4 * np.sqrt(expected * (1 - rank / rows.size))
        low, high = sample.take([int(expected - margin), int(expected + margin)], mode="clip")

        def split(part: slice) -> tuple[int, np.ndarray]:
            is_below = (block := rows[part].ravel()) < low
            return int(np.count_nonzero(is_below)), block.compress((block <= high) ^ is_below)

        below, between = zip(*in_parallel(split, blocks(len(rows), 1 + _BLOCK_VALUES // rows.shape[1])), strict=True)
        if 0 <= rank - sum(below) < sum(map(len, between)):
            rows, rank = np.concatenate(between), rank - sum(below)
    return namespace(rows).sort(rows, None)[rank]  # `partition` is several times slower when most values are 0


def row_histograms(places: Array, bins: int) -> Array:
    """[rows, bins]: the share of each row's values at 0, 1, ... `bins` - 1.

    A value between two bins is divided between them, so the result has a slope, and rounding cannot make it jump.
    One beyond the ends counts there.
    """
    xp, (count, width) = namespace(places), places.shape
    places = xp.clip(places, 0, bins - 1)
    lower = xp.floor(places)
    # NaN, from a product that overflowed, still needs a bin. It makes that row's shares NaN.
    index, upward = xp.fmax(lower, 0).astype(int), places - lower
    if is_jax(places):
        at = xp.zeros((count, bins), places.dtype).at[xp.arange(count)[:, None], index]
        totals, moved = at.add(1), at.add(upward)
    else:
        index += bins * np.arange(count)[:, None]
        totals, moved = (
            np.bincount(index.ravel(), x, count * bins).reshape(count, bins) for x in (None, upward.ravel())
        )
    return (totals - moved + xp.roll(moved, 1, 1)) / width
