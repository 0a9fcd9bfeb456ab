"""Exact k-th nearest neighbour distances.

A matrix product ranks the reference quickly, but its rounding can exceed the distance between close
neighbours. So the few rows ranked around k are measured again by differences, and the answer stands only if
a bound on the rounding shows that no other row could change it. The bound shrinks with a query's distance
from the origin, so queries that fail are tried again around a nearby origin, and at last by differences alone.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from latent_ood.errors import InputError
from latent_ood.kernels.rows import as_rows, zero_padded

_TOLERANCE = 4e-5  # relative, on a distance
_WINDOW = 3  # ranks on each side of k that are measured again
_RETRY_QUERIES = 64

# Points as a sum of float32 arrays: one for float32 input; for float64 a second, with what the first rounds off.
Points = tuple[Any, ...]


class _Index(NamedTuple):
    origin: Points
    blocks: Array  # [blocks, width, rows], relative to the origin
    half_norms: Array  # [blocks, rows]; infinite for padding


def kth_neighbor_distance(
    queries: Any | None, reference: Any, k: int | Sequence[int], *, block_size: int = 16_384
) -> np.ndarray:
    """The Euclidean distance from each query to its k-th nearest reference row, with rows as given.

    Args:
        queries: [m, width], or None to measure each reference row against the others. A row leaves out only
            itself, so a true duplicate of it is a neighbour at distance 0.
        reference: [n, width].
        k: a rank from 1, or several, which one search serves.
        block_size: the most rows on either side of one product. It bounds memory, and not accuracy.

    Returns:
        [m], or [m, len(k)] for several k, within 1e-4 relative or 1e-6 absolute of float64 arithmetic.

    >>> kth_neighbor_distance([[0.0, 0.0]], [[3.0, 4.0], [0.0, 1.0]], k=(1, 2)).tolist()
    [[1.0, 5.0]]
    """
    reference = as_rows(reference, "reference")
    leave_out = queries is None
    queries = reference if leave_out else as_rows(queries, "queries")
    if queries.shape[1] != reference.shape[1]:
        raise InputError(f"queries are {queries.shape[1]} wide, but the reference is {reference.shape[1]} wide")
    ranks = checked_ranks(k, len(reference), leave_out)
    if not _is_count(block_size):
        raise InputError(f"block_size must be a whole number from 1, not {block_size!r}")

    # A row is exactly 0 from itself, so the k-th of the others is the (k + 1)-th of all.
    distances = _distances(queries, reference, tuple(rank + leave_out for rank in ranks), int(block_size))
    return distances if np.ndim(k) else distances[:, 0]


def checked_ranks(k: Any, count: int, leave_out: bool = False) -> list[int]:
    ranks = np.atleast_1d(np.array(k, object)).tolist()
    if not ranks or not all(map(_is_count, ranks)):
        raise InputError(f"k must be a whole number from 1, not {k!r}")
    if max(ranks) > count - leave_out:
        available = f"{max(count - 1, 0)} other rows" if leave_out else f"{count} rows"
        raise InputError(f"k={max(ranks)} is more than the {available} in the reference")
    return [int(rank) for rank in ranks]


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


def _distances(queries: np.ndarray, reference: np.ndarray, ks: tuple[int, ...], block_size: int) -> np.ndarray:
    dtype = np.result_type(queries, reference)
    distances = np.empty((len(queries), len(ks)), dtype)
    if not len(queries):
        return distances
    # Squares must fit float32. Scaling by a power of two is exact, and 2^50 leaves the most room below.
    exponent = math.frexp(max(queries.max(), -queries.min(), reference.max(), -reference.min()))[1]
    if exponent > 50 and 0 < (typical := np.median(np.abs(reference).max(1))) < 2.0 ** (exponent - 80):
        raise InputError(f"a value near 2^{exponent} leaves no digits for rows whose values are near {typical:.3g}")
    if not -20 <= exponent <= 50:
        queries, reference = (np.ldexp(rows, 50 - exponent) for rows in (queries, reference))
        return np.ldexp(_distances(queries, reference, ks, block_size), exponent - 50)

    def points(rows: np.ndarray, count: int) -> Points:
        high = zero_padded(rows, count)
        return (high,) if dtype == np.float32 else (high, zero_padded(rows - high[: len(rows)], count))

    count = len(reference)
    blocks, block_rows = _block_shape(max(count, max(ks) + _WINDOW + 1), block_size)
    padded = jax.device_put(points(reference, blocks * block_rows))
    mean = reference[:: max(1, count // 256)].mean(0, keepdims=True)  # any central point will do
    index = _build_index(padded, count, points(mean, 1), blocks)

    most = 512 if jax.default_backend() == "cpu" else 4096
    size = min(most, block_size, 1 << (len(queries) - 1).bit_length())
    starts = range(0, len(queries), size)
    found = [_search(points(queries[start : start + size], size), padded, index, ks) for start in starts]
    values, proven = (np.concatenate(parts)[: len(queries)] for parts in zip(*found, strict=True))
    distances[:] = values

    pending, size = np.flatnonzero(~proven), min(_RETRY_QUERIES, size)
    while len(pending):
        pivot = queries[pending[:1]]
        nearby = pending[:4096]  # keeps the choice of a group cheap beside its search
        group = nearby[np.argsort(np.square(queries[nearby] - pivot).sum(1), kind="stable")[:size]]
        batch = points(queries[group], size)
        values, proven = jax.device_get(
            _search(batch, padded, _build_index(padded, count, points(pivot, 1), blocks), ks)
        )
        values, proven = values[: len(group)], proven[: len(group)]
        if proven.sum() < len(group) / 8:  # no cluster here, so a new origin for each few would cost more
            values, proven = (
                np.asarray(_search_by_differences(batch, padded, count, ks))[: len(group)],
                np.ones_like(proven),
            )
        distances[group[proven]] = values[proven]
        pending = pending[~np.isin(pending, group[proven])]
    return distances


def _block_shape(count: int, block_size: int) -> tuple[int, int]:
    """Equal blocks that hold `count` rows. Sizes are rounded up so that similar counts share compiled code."""
    blocks = math.ceil(count / block_size)
    rows = math.ceil(count / blocks)
    step = max(64, 1 << max(0, rows.bit_length() - 5))
    return blocks, min(block_size, math.ceil(rows / step) * step)


def _minus(a: Points, b: Points) -> Array:
    return sum((x - y for x, y in zip(a[1:], b[1:], strict=True)), start=a[0] - b[0])


@partial(jax.jit, static_argnames="blocks")
def _build_index(reference: Points, count: int, origin: Points, blocks: int) -> _Index:
    rows = _minus(reference, origin)
    half_norms = jnp.where(jnp.arange(len(rows)) < count, 0.5 * jnp.square(rows).sum(1), jnp.inf)
    return _Index(origin, rows.reshape(blocks, -1, rows.shape[1]).swapaxes(1, 2), half_norms.reshape(blocks, -1))


def _largest(products: Array, offsets: Array, count: int) -> tuple[Array, Array]:
    """`top_k` of `products - offsets`. The largest `count` lie in the `count` tiles with the largest maxima."""
    rows, columns = products.shape
    depth = math.gcd(columns, 1 << (max(1, columns // count).bit_length() - 1) // 2)
    if depth < 4:
        return lax.top_k(products - offsets, min(count, columns))
    tiles = columns // depth
    # Slice by slice, so that XLA makes one pass and never stores the differences.
    slices = (products[:, i : i + tiles] - offsets[i : i + tiles] for i in range(0, columns, tiles))
    _, best_tiles = lax.top_k(reduce(jnp.maximum, slices), count)
    candidates = (best_tiles[:, :, None] + tiles * jnp.arange(depth)).reshape(rows, -1)
    return _largest_of(_pick(products, candidates) - offsets[candidates], candidates, count)


def _largest_of(scores: Array, labels: Array, count: int) -> tuple[Array, Array]:
    best, positions = lax.top_k(scores, count)
    return best, _pick(labels, positions)


def _pick(values: Array, columns: Array) -> Array:
    return jnp.take_along_axis(values, columns, 1, mode="promise_in_bounds")


def _shortlist(queries: Array, index: _Index, count: int) -> tuple[Array, Array]:
    """The `count` nearest rows by the product: half of (the query's squared norm - the squared distance)."""

    def in_block(block: Array | int) -> tuple[Array, Array]:
        products = jnp.matmul(queries, index.blocks[block], precision=lax.Precision.HIGHEST)
        scores, rows = _largest(products, index.half_norms[block], count)
        return scores, rows + block * index.blocks.shape[2]

    def merge(block: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        scores, rows = (jnp.concatenate(pair, 1) for pair in zip(best, in_block(block), strict=True))
        return _largest_of(scores, rows, count)

    if len(index.blocks) == 1:
        return in_block(0)
    nothing = jnp.full((len(queries), count), -jnp.inf, jnp.float32), jnp.zeros((len(queries), count), int)
    return lax.fori_loop(0, len(index.blocks), merge, nothing)


@partial(jax.jit, static_argnames="ks")
def _search(queries: Points, reference: Points, index: _Index, ks: tuple[int, ...]) -> tuple[Array, Array]:
    """Distances [m, len(ks)], and whether each query's are proven."""
    centered = _minus(queries, index.origin)
    squared_norms = jnp.square(centered).sum(1)
    scores, rows = _shortlist(centered, index, max(ks) + _WINDOW + 1)
    estimates = squared_norms[:, None] - 2 * scores  # squared distances, ascending

    def rounding(distance: Array) -> Array:
        # Bounds an estimate's error by (width + 8) u (|q| + |r|)^2, with u = 2^-24 and |r| <= |q| + distance.
        return (centered.shape[1] + 8) * 2.0**-24 * jnp.square(2 * jnp.sqrt(squared_norms) + distance)

    distances, proven = [], jnp.ones(len(centered), bool)
    for k in ks:
        first, stop = max(0, k - 1 - _WINDOW), k + _WINDOW
        window = tuple(part[rows[:, first:stop]] for part in reference)
        squares = jnp.square(_minus(window, tuple(part[:, None] for part in queries))).sum(-1)
        squares = jnp.where(jnp.isfinite(scores[:, first:stop]), squares, jnp.inf)
        distance = jnp.sqrt(-lax.top_k(-squares, k - first)[0].min(1))
        # No row ranked after the window may be nearer than this, and none ranked before it farther.
        low, high = distance * (1 - _TOLERANCE), distance * (1 + _TOLERANCE)
        proven &= (distance == 0) | (estimates[:, stop] >= jnp.square(low) + rounding(low))
        if first > 0:
            proven &= jnp.maximum(estimates[:, first - 1], 0) <= jnp.square(high) - rounding(high)
        distances.append(distance)
    return jnp.stack(distances, 1), proven


@partial(jax.jit, static_argnames="ks")
def _search_by_differences(queries: Points, reference: Points, count: int, ks: tuple[int, ...]) -> Array:
    def search(query: Points) -> Array:
        squares = jnp.square(_minus(reference, tuple(part[None] for part in query))).sum(1)
        nearest, _ = lax.top_k(jnp.where(jnp.arange(len(squares)) < count, -squares, -jnp.inf), max(ks))
        return jnp.sqrt(-nearest[np.array(ks) - 1])

    return lax.map(search, queries)
