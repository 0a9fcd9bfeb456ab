"""A reference that is ready to search, and where each search of it runs."""

from collections.abc import Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from latent_ood.devices import accelerators, is_jax, is_traced, placed_like, pytree, use_jax
from latent_ood.errors import InputError
from latent_ood.kernels.arrays import Array
from latent_ood.kernels.knn.host import HostSearch
from latent_ood.kernels.rows import as_points, blocks, map_rows

_BLOCK_SIZE = 16_384
_LEAST_DEVICE_WORK = 2**33  # multiplications; less is done before the rows have moved and a device has compiled


def kth_neighbor_distance(
    queries: Any | None,
    reference: Any,
    k: int | Sequence[int],
    *,
    block_size: int = _BLOCK_SIZE,
    devices: Sequence[Any] | None = None,
) -> Array:
    """The Euclidean distance from each query to its k-th nearest reference row, with rows as given.

    It works under `jit`, `vmap` and `grad`, where `k` is static. Traced values cannot be checked, so there a row with
    NaN or infinity is infinitely far from every other. The slope at distance 0 is 0.

    Args:
        queries: [m, width], or None to measure each reference row against the others. A row leaves out only
            itself, so a true duplicate of it is a neighbour at distance 0.
        reference: [n, width]. A memory-mapped one is read a block at a time.
        k: a rank from 1, or several, which one search serves.
        block_size: the most reference rows in one product. It bounds memory, and not accuracy.
        devices: the JAX devices to share the queries among. By default a large search takes every accelerator, and
            any other runs where its arrays are.

    Returns:
        [m], or [m, len(k)] for several k, within 1e-4 relative or 1e-6 absolute of float64 arithmetic. It is a JAX
        array, on their devices, if the queries or the reference are.

    >>> kth_neighbor_distance([[0.0, 0.0]], [[3.0, 4.0], [0.0, 1.0]], k=(1, 2)).tolist()
    [[1.0, 5.0]]
    """
    rows, leave_out = as_points(reference, "reference"), queries is None
    points = rows if leave_out else as_points(queries, "queries")
    if points.shape[1] != rows.shape[1]:
        raise InputError(f"queries are {points.shape[1]} wide, but the reference is {rows.shape[1]} wide")
    ranks = checked_ranks(k, len(rows), leave_out)
    if not _is_count(block_size):
        raise InputError(f"block_size must be a whole number from 1, not {block_size!r}")

    # A row is exactly 0 from itself, so the k-th of the others is the (k + 1)-th of all.
    distances, _ = Index(rows, int(block_size), devices).search(points, [rank + leave_out for rank in ranks])
    distances = distances if np.ndim(k) else distances[:, 0]
    if leave_out or is_jax(queries):
        return placed_like(distances, reference if leave_out else queries)
    return placed_like(distances, reference, by_rows=False)


def checked_ranks(k: Any, count: int, leave_out: bool = False) -> list[int]:
    if any(map(is_traced, k if isinstance(k, Sequence) else [k])):
        raise InputError("k decides the shapes of a search, so it cannot be traced; make it static")
    ranks = np.atleast_1d(np.array(k, object)).tolist()
    if not ranks or not all(map(_is_count, ranks)):
        raise InputError(f"k must be a whole number from 1, not {k!r}")
    if max(ranks) > count - leave_out:
        available = f"{max(count - 1, 0)} other rows" if leave_out else f"{count} rows"
        raise InputError(f"k={max(ranks)} is more than the {available} in the reference")
    return [int(rank) for rank in ranks]


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


@pytree
class Index:
    """Checked rows to search. It keeps what one search prepares, for the next."""

    def __init__(self, rows: Array, block_size: int = _BLOCK_SIZE, devices: Sequence[Any] | None = None) -> None:
        self.rows, self._block_size, self._devices = rows, block_size, tuple(devices or ())

    def tree_flatten(self) -> tuple[tuple[Array], tuple[Any, ...]]:
        return (self.rows,), (self._block_size, self._devices)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], leaves: tuple[Array]) -> "Index":
        return cls(*leaves, *static)

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.rows, self._block_size)  # devices belong to one process

    def search(self, queries: Array, ranks: Sequence[int]) -> tuple[Array, Array]:
        """The distance and the number of each query's neighbour of each rank: both [m, len(ranks)]."""
        ranks, is_large = tuple(ranks), len(queries) * self.rows.size >= _LEAST_DEVICE_WORK
        if is_jax(queries) or is_jax(self.rows):
            use_jax()
            from latent_ood.kernels.knn.transfers import search_device_arrays

            is_free = is_large and not is_traced(queries) and not is_traced(self.rows)
            devices = self._devices or (accelerators() if is_free else ())
            return search_device_arrays(queries, self.rows, ranks, self._block_size, devices)
        if not len(queries):
            return np.empty((0, len(ranks)), np.result_type(queries, self.rows)), np.empty((0, len(ranks)), np.intp)
        if exponent := self._on_host.rescaling(queries):
            scaled = map_rows(lambda block: np.ldexp(block, exponent), self.rows)
            distances, nearest = Index(scaled, self._block_size, self._devices).search(
                np.ldexp(queries, exponent), ranks
            )
            return np.ldexp(distances, -exponent), nearest
        search = ((self._devices or is_large) and self._on_devices) or self._on_host
        parts = [
            search(queries[part], ranks) for part in blocks(len(queries), min(2**16, max(1024, 2**24 // max(ranks))))
        ]
        distances, nearest = map(np.concatenate, zip(*parts, strict=True))
        return distances, nearest

    @cached_property
    def _on_host(self) -> HostSearch:
        return HostSearch(self.rows, self._block_size)

    @cached_property
    def _on_devices(self) -> Any:
        if not (devices := self._devices or accelerators()):
            return None
        use_jax()
        from latent_ood.kernels.knn.transfers import HostRowsOnDevices

        return HostRowsOnDevices(self.rows, self._block_size, devices)
