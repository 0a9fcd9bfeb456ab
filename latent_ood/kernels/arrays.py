"""The few operations that NumPy and JAX spell differently, so that all else is written once for both.

In both, the dtype `float` is the widest at hand: float64 in NumPy, and in JAX float32 unless its 64-bit mode is on.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeAlias, TypeVar

import numpy as np

from latent_ood.devices import is_jax, is_traced, use_jax

Array: TypeAlias = Any  # NumPy's or JAX's; naming the second would import JAX
Value = TypeVar("Value")

_STRIP = 128  # rows or columns of a large matrix that the host takes at once

# glibc hands freed memory back to the system, so each block's temporaries would be paged in afresh. But it keeps up to
# twice the largest allocation under 32 MB that it has seen freed. This one is never touched, and costs nothing.
np.empty(31 * 2**20, np.uint8)


def namespace(*arrays: Array) -> Any:
    """`jax.numpy` if any of them is JAX's, and otherwise `numpy`."""
    return use_jax().numpy if any(map(is_jax, arrays)) else np


@contextmanager
def full_precision(*arrays: Array) -> Iterator[None]:
    """Makes JAX compute as NumPy does, whatever its settings: no TF32, which is a GPU's default, and free promotion."""
    if not any(map(is_jax, arrays)):
        yield
        return
    jax = use_jax()
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def double_precision(array: Array) -> AbstractContextManager[Any]:
    """Makes `float` float64 in JAX too. It is for small matrices, and what leaves it must be cast back."""
    return use_jax().enable_x64(True) if is_jax(array) else nullcontext()


def updated(array: Array, index: Any, values: Any) -> Array:
    """With `values` at `index`. NumPy's is changed in place, so it must be the caller's own."""
    if is_jax(array):
        return array.at[index].set(values)
    array[index] = values
    return array


def transposed(matrix: Array) -> Array:
    """With its rows together in memory. The host turns a strip at a time, which stays in the cache."""
    if is_jax(matrix):
        return matrix.T
    strips = [matrix[start : start + _STRIP].T for start in range(0, len(matrix), _STRIP)]
    return np.concatenate(strips, 1, out=np.empty(matrix.shape[::-1], matrix.dtype))


def with_diagonal(matrix: Array, added: Array) -> Array:
    """Plus that multiple of the identity. NumPy's is changed in place, so it must be the caller's own."""
    if is_jax(matrix):
        return matrix + added * namespace(matrix).eye(len(matrix), dtype=matrix.dtype)
    matrix[np.diag_indices(len(matrix))] += added
    return matrix


def repeated_while(condition: Callable[[Value], Array], step: Callable[[Value], Value], value: Value) -> Value:
    if is_traced(condition(value)):  # outside `jit`, JAX would compile the loop anew at every call
        return use_jax().lax.while_loop(condition, step, value)
    while condition(value):
        value = step(value)
    return value


def root(values: Array, exponent: Any = 0.5) -> Array:
    """A power of values that are not negative. Its slope at 0 is 0, not infinity."""
    if not is_jax(values):
        return values**exponent
    xp = namespace(values)
    return xp.where(values == 0, 0, xp.where(values == 0, 1, values) ** exponent)


def resolution(array: Array) -> float:
    """Below this share of the largest, the result of a few sums and products may be rounding alone."""
    return max(1e-12, 64 * float(np.finfo(array.dtype).eps))


def cholesky_inverse(matrix: Array) -> Array:
    """The upper triangular W for which W W' is the inverse. It holds NaN if the matrix is not positive definite."""
    if is_jax(matrix):
        from jax.scipy.linalg import cholesky, solve_triangular

        return solve_triangular(cholesky(matrix), namespace(matrix).eye(len(matrix), dtype=matrix.dtype))
    try:
        _invert_by_halves(matrix, upper := np.zeros(matrix.shape, matrix.dtype))
    except np.linalg.LinAlgError:
        upper[:] = np.nan
    return upper


def _invert_by_halves(matrix: np.ndarray, upper: np.ndarray) -> None:
    """Nearly all in products, which run several times faster than LAPACK factors and inverts."""
    if (half := len(matrix) // 2) < 24:
        upper[:] = np.linalg.inv(np.linalg.cholesky(matrix).T)
        return
    _invert_by_halves(matrix[:half, :half], first := upper[:half, :half])
    below = times_upper(matrix[half:, :half], first)
    _invert_by_halves(matrix[half:, half:] - below @ below.T, second := upper[half:, half:])
    np.matmul(-first, times_upper(below.T, second), out=upper[:half, half:])


def times_upper(rows: Array, upper: Array) -> Array:
    """Their product. The host skips the zeros below the diagonal, which are nearly half of the work."""
    if is_jax(rows) or is_jax(upper) or len(upper) <= _STRIP or len(rows) < 16:
        return rows @ upper
    product = np.empty(rows.shape, np.result_type(rows, upper))
    for end in range(_STRIP, len(upper) + _STRIP, _STRIP):
        np.matmul(rows[:, :end], upper[:end, end - _STRIP : end], out=product[:, end - _STRIP : end])
    return product
