"""Transforming matrices whose rows are points, a block at a time."""

import math
import tempfile
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from latent_ood.devices import is_jax, use_jax
from latent_ood.errors import InputError
from latent_ood.kernels.arrays import Array, namespace, root
from latent_ood.kernels.compiling import taken
from latent_ood.parallel import in_parallel, plain_blas

_BLOCK_VALUES = 2**18  # a block and its temporaries stay in a core's cache
_DEVICE_VALUES = 2**26  # of one temporary
_MOST_COPIED_BYTES = 2**28  # of a memory-mapped matrix


def is_mapped(rows: Any) -> bool:
    return isinstance(rows, np.memmap) or (isinstance(rows, np.ndarray) and is_mapped(rows.base))


def blocks(count: int, size: int) -> list[slice]:
    """Slices of nearly equal length, at most `size`. No rows make one empty slice."""
    parts = max(1, -(-count // size))
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def sampled_rows(count: int, most: int) -> np.ndarray:
    """Up to `most` of `count` row numbers, ascending: random, but the same in every run."""
    return np.sort(np.random.RandomState(0).permutation(count)[:most])


def class_members(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """The sorted labels, each row's place among them, and each label's row numbers."""
    names, index, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return names, index, np.split(np.argsort(index, kind="stable"), np.cumsum(sizes)[:-1])


def map_rows(
    function: Callable[..., Array],
    rows: Array,
    chosen: np.ndarray | None = None,
    least: int = 1,
    *,
    beside: Sequence[Array] = (),
    width: int = 0,
) -> Array:
    """Applies a function of rows to all of them, or the `chosen` ones, on every core, in blocks of `least` or more.

    The function also gets the same rows of each matrix `beside` them. A device takes all rows at once, unless the
    `width` of the function's widest temporary is given. A large result from a memory-mapped matrix goes to a temporary
    file, so that it need not fit in memory either.
    """
    matrices, count = (rows, *beside), len(rows if chosen is None else chosen)
    if any(map(is_jax, matrices)):
        matrices = matrices if chosen is None else tuple(taken(matrix, chosen) for matrix in matrices)
        if not width or count <= (size := max(least, _DEVICE_VALUES // width)):
            return function(*matrices)
        return use_jax().lax.map(lambda row: function(*(x[None] for x in row))[0], matrices, batch_size=size)

    def apply(part: slice) -> np.ndarray:
        with np.errstate(all="ignore"):
            return function(*(matrix[part if chosen is None else chosen[part]] for matrix in matrices))

    parts = blocks(count, max(least, _BLOCK_VALUES // max(1, width, rows[:1].size)))
    if len(parts) == 1:
        return apply(parts[0])
    with plain_blas():
        sample = apply(slice(1))
    shape = (count, *sample.shape[1:])
    if count * sample.nbytes > _MOST_COPIED_BYTES and is_mapped(rows):
        results = (result for some in blocks(len(parts), 16) for result in in_parallel(apply, parts[some]))
        return _through_a_file(results, shape, sample.dtype)
    result = np.empty(shape, sample.dtype)
    in_parallel(lambda part: result.__setitem__(part, apply(part)), parts)
    return result


def _through_a_file(parts: Iterable[np.ndarray], shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Written before it is mapped: on a full disk, a write to a mapping would kill the process."""
    try:
        with tempfile.TemporaryFile() as file:
            file.writelines(np.ascontiguousarray(part).data for part in parts)
            file.flush()
            return np.asarray(np.memmap(file, dtype, "r+", shape=shape))
    except OSError as error:
        size = f"{math.prod(shape) * dtype.itemsize / 1e9:.1f} GB"
        raise InputError(
            f"cannot write {size} in {tempfile.gettempdir()}: {error}; set TMPDIR to another folder"
        ) from error


def squared_norms(rows: Array) -> Array:
    if is_jax(rows):
        return (rows * rows).sum(-1)  # as a product, a GPU would round it to TF32
    with np.errstate(over="ignore"):
        return np.vecdot(rows, rows)


def magnitudes(rows: Array) -> Array:
    """[..., 1]: a power of two near each row's largest value, which leaves room for its reciprocal. It has no slope."""
    xp, limit = namespace(rows), np.finfo(rows.dtype).maxexp - 28
    exponents = xp.frexp(xp.abs(rows).max(-1, keepdims=True))[1]
    return xp.ldexp(xp.ones((), rows.dtype), xp.clip(exponents, -limit, limit))


def lengths(rows: Array) -> Array:
    """Euclidean, even where their squares would overflow or vanish."""
    if not is_jax(rows) and (((squares := squared_norms(rows)) > 1e-30) & (squares < 1e30)).all():
        return np.sqrt(squares)
    units = magnitudes(rows)
    return units[..., 0] * root(squared_norms(rows / units))


def unit_rows(rows: Array) -> Array:
    """Rows scaled to length 1. A zero row stays zero, which puts it at distance 1 from every other."""
    xp = namespace(rows)

    def scaled(block: Array) -> Array:
        squares = squared_norms(block)
        if xp is not np or not ((squares > 1e-30) & (squares < 1e30)).all():  # squaring may have lost them
            squares = squared_norms(block := block / magnitudes(block))
        return block / xp.sqrt(xp.where(squares > 0, squares, 1))[:, None]

    return map_rows(scaled, rows)


def zero_padded(rows: np.ndarray, count: int, dtype: Any = np.float32) -> np.ndarray:
    """A copy of `rows` with zero rows after them, `count` in all."""
    padded = np.zeros((count, *rows.shape[1:]), dtype)
    padded[: len(rows)] = rows
    return padded
