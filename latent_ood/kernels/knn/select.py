"""Picking the largest few of each row of a product, on the host or inside `jit`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from latent_ood.devices import is_jax, use_jax

_FEW = 8  # NumPy finds so many quickest one by one
_SHORT = 256  # columns; and in shorter rows, with no tiles
_LARGE_HEAP = 32  # filling it twice takes longer than reading all scores again
_DEEPEST_ON_DEVICE = 8  # a GPU sorts to select, so several rounds of small tiles beat one of large tiles

Entries = tuple[np.ndarray, np.ndarray, np.ndarray]  # some of a matrix: their rows, values and labels


def largest(scores: Any, count: int, by_heap: bool = False) -> tuple[Any, Any]:
    """Values and columns, largest first. It may overwrite `scores`.

    The largest `count` lie in the `count` tiles with the largest maxima, so no whole row is ever sorted.
    `by_heap` suits XLA on a CPU, whose `top_k` is slow for each value that enters its heap.
    """
    xp, (rows, columns) = scores.__array_namespace__(), scores.shape
    depth, deepest = round((columns / count) ** 0.5), _DEEPEST_ON_DEVICE * (1 + by_heap)
    if depth < 2 or (xp is np and (count <= _FEW or depth < 3 or columns < _SHORT)):
        return _top(scores, min(count, columns), by_heap)
    depth, choose_tiles = (depth, _top) if xp is np or depth <= deepest else (deepest, largest)
    tiles = columns // depth
    maxima = _kept(scores[:, : tiles * depth].reshape(rows, depth, tiles).max(1))
    if xp is np:
        within, candidates = _above(scores, np.partition(maxima, -count)[:, -count])
    elif by_heap and count > _LARGE_HEAP:
        return _top(xp.where(scores < _floors(maxima, count), -np.inf, scores), count, by_heap)
    else:
        best = choose_tiles(maxima, count, by_heap)[1]
        tiled = (best[:, None, :] + tiles * xp.arange(depth, dtype=best.dtype)[:, None]).reshape(rows, depth * count)
        beyond = xp.broadcast_to(xp.arange(tiles * depth, columns, dtype=best.dtype), (rows, columns - tiles * depth))
        within = _pick(scores, candidates := xp.concat([tiled, beyond], axis=1))
    values, places = _top(within, count, by_heap)
    return values, _pick(candidates, places)


def merged(sets: Sequence[tuple[Any, Any]], count: int, by_heap: bool = False) -> tuple[Any, Any]:
    """The largest `count` of several sets of values and their labels."""
    if len(sets) == 1:
        return sets[0]
    xp = sets[-1][0].__array_namespace__()
    values, labels = (xp.concat(each, axis=1) for each in zip(*sets, strict=True))
    values, places = _top(values, min(count, values.shape[1]), by_heap)
    return values, _pick(labels, places)


def entries_above(scores: np.ndarray, labels: np.ndarray, floors: np.ndarray, count: int, first_row: int) -> Entries:
    """Those that reach their row's floor, or else, if that is fewer, the largest `count` of each row."""
    places = np.flatnonzero(scores >= floors[:, None])
    if len(places) > count * len(scores):
        values, columns = largest(scores, count)
        return _entries(values, labels[columns], first_row)
    rows = places // len(labels)
    return rows + first_row, scores.take(places), labels.take(places - len(labels) * rows)


def merged_entries(values: np.ndarray, labels: np.ndarray, more: Sequence[Entries]) -> tuple[np.ndarray, np.ndarray]:
    """Each row's largest, as many as before, among its own and `more`."""
    rows, pooled, names = map(np.concatenate, zip(_entries(values, labels), *more, strict=True))
    order, sizes = np.argsort((rows << 32) + _descending(pooled)), np.bincount(rows)
    chosen = order.take((np.cumsum(sizes) - sizes)[:, None] + np.arange(values.shape[1]))
    return pooled.take(chosen), names.take(chosen)


def _entries(values: np.ndarray, labels: np.ndarray, first_row: int = 0) -> Entries:
    return np.arange(first_row, first_row + len(values)).repeat(values.shape[1]), values.ravel(), labels.ravel()


def _above(scores: np.ndarray, floors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values that reach each row's floor, and their columns. Rows with fewer are filled up with minus infinity."""
    places, edges = np.flatnonzero(scores >= floors[:, None]), scores.shape[1] * np.arange(len(scores) + 1)
    sizes = np.diff(np.searchsorted(places, edges))
    is_filled = np.arange(sizes.max()) < sizes[:, None]
    values, columns = np.full(is_filled.shape, -np.inf, scores.dtype), np.zeros(is_filled.shape, np.intp)
    values[is_filled], columns[is_filled] = scores.take(places), places - edges[:-1].repeat(sizes)
    return values, columns


def _floors(values: Any, count: int) -> Any:
    """[rows, 1]: what at least `count` of each row reach, and few more, by bisection."""
    xp = values.__array_namespace__()

    def halved(_: int, ends: tuple[Any, Any]) -> tuple[Any, Any]:
        middle = ends[0] / 2 + ends[1] / 2
        is_low = (values >= middle).sum(1, np.float32, keepdims=True) >= count
        return xp.where(is_low, middle, ends[0]), xp.where(is_low, ends[1], middle)

    return use_jax().lax.fori_loop(0, 8, halved, (values.min(1, keepdims=True), values.max(1, keepdims=True)))[0]


def _kept(values: Any) -> Any:
    """Computed once. XLA would compute them again inside each reader, from all of the scores."""
    return use_jax().lax.optimization_barrier(values) if is_jax(values) else values


def _pick(values: Any, columns: Any) -> Any:
    if isinstance(values, np.ndarray):  # twice as quick as `take_along_axis`
        return values.take(columns + values.shape[1] * np.arange(len(values))[:, None])
    return values.__array_namespace__().take_along_axis(values, columns, 1, mode="promise_in_bounds")


def _descending(values: np.ndarray) -> np.ndarray:
    """Integers in the reverse order of float32 values. NumPy orders plain integers with vector instructions."""
    bits = values.view(np.int32)
    return ~(bits ^ (bits >> 31 & 0x7FFFFFFF))


def _top(scores: Any, count: int, by_heap: bool) -> tuple[Any, Any]:
    if not isinstance(scores, np.ndarray):
        values, columns = use_jax().lax.top_k(scores, count)
        # If a slice of the result is all that XLA sees, it sorts whole rows instead.
        return (_kept(values), _kept(columns)) if by_heap else (values, columns)
    if count <= _FEW:
        values, columns = np.empty((count, len(scores)), scores.dtype), np.empty((count, len(scores)), np.intp)
        starts = scores.shape[1] * np.arange(len(scores))
        for rank in range(count):
            places = starts + scores.argmax(1, out=columns[rank])
            values[rank] = scores.take(places)
            scores.put(places, -np.inf)
        return values.T.copy(), columns.T.copy()
    keys = np.empty((*scores.shape, 2), np.int32)  # a value above its column makes one integer
    keys[..., int(not np.little_endian)] = np.arange(scores.shape[1], dtype=np.int32)
    keys[..., int(np.little_endian)] = _descending(scores)
    packed = keys.view(np.int64)[..., 0]
    if scores.shape[1] > 2 * count:
        packed.partition(count - 1)
        packed = packed[:, :count]
    packed.sort()
    columns = packed[:, :count] & 0xFFFFFFFF
    return _pick(scores, columns), columns
