"""A reference that is ready to search, and where each search of it runs."""

from collections.abc import Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from latent_ood.devices import accelerators, is_jax, is_traced, pytree, use_jax
from latent_ood.errors import InputError
from latent_ood.kernels.arrays import Array
from latent_ood.kernels.knn.host import HostSearch
from latent_ood.kernels.knn.scan import BLOCK_SIZE
from latent_ood.kernels.rows import blocks, map_rows

_LEAST_DEVICE_WORK = 2**33  # multiplications; less is done before the rows have moved and a device has compiled


def checked_ranks(k: Any, count: int, leave_out: bool = False) -> list[int]:
    if any(map(is_traced, k if isinstance(k, Sequence) else [k])):
        raise InputError("k decides the shapes of a search, so it cannot be traced; make it static")
    ranks = np.atleast_1d(np.array(k, object)).tolist()
    if not ranks or not all(map(is_count, ranks)):
        raise InputError(f"k must be a whole number from 1, not {k!r}")
    if max(ranks) > count - leave_out:
        available = f"{max(count - 1, 0)} other rows" if leave_out else f"{count} rows"
        raise InputError(f"k={max(ranks)} is more than the {available} in the reference")
    return [int(rank) for rank in ranks]


def is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


@pytree
class Index:
    """Checked rows to search. It keeps what one search prepares, for the next."""

    def __init__(self, rows: Array, block_size: int | None = None, devices: Sequence[Any] | None = None) -> None:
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
        ranks = tuple(ranks)
        if is_jax(queries) or is_jax(self.rows):
            return self._search_device_arrays(queries, ranks, checks=False)
        return self._search_host_arrays(queries, ranks, self._on_host.rescaling(queries))

    def _search_host_arrays(self, queries: Array, ranks: tuple[int, ...], exponent: int | None) -> tuple[Array, Array]:
        if not len(queries):
            return np.empty((0, len(ranks)), np.result_type(queries, self.rows)), np.empty((0, len(ranks)), np.intp)
        if exponent:
            scaled = Index(map_rows(lambda x: np.ldexp(x, exponent), self.rows), self._block_size, self._devices)
            distances, nearest = scaled.search(np.ldexp(queries, exponent), ranks)
            return np.ldexp(distances, -exponent), nearest
        search = ((self._devices or self._is_large(queries)) and self._on_devices) or self._on_host
        most_queries = min(2**16, max(1024, 2**24 // max(ranks)))
        parts = [search(queries[part], ranks) for part in blocks(len(queries), most_queries)]
        distances, nearest = map(np.concatenate, zip(*parts, strict=True))
        return distances, nearest

    def checked_distances(self, queries: Array, ranks: int | tuple[int, ...]) -> tuple[Array, bool]:
        """The distances alone, in the shape of `ranks`, and whether every value was seen to be finite.

        On a device, one program searches and checks, so the host waits once. A traced search sees no values.
        """
        if is_jax(queries) or is_jax(self.rows):
            distances, are_finite = self._search_device_arrays(queries, ranks, checks=True)
            return distances, not is_traced(are_finite) and bool(are_finite)
        if (exponent := self._on_host.rescaling(queries)) is None:
            return None, False
        distances, _ = self._search_host_arrays(queries, tuple(np.ravel(ranks).tolist()), exponent)
        return distances.reshape(len(queries), *np.shape(ranks)), True

    def _is_large(self, queries: Array) -> bool:
        return len(queries) * self.rows.size >= _LEAST_DEVICE_WORK

    def _search_device_arrays(self, queries: Array, ranks: int | tuple[int, ...], checks: bool) -> tuple[Array, Array]:
        use_jax()
        from latent_ood.kernels.knn.transfers import search_device_arrays

        is_free = self._is_large(queries) and not is_traced(queries) and not is_traced(self.rows)
        devices = self._devices or (accelerators() if is_free else ())
        return search_device_arrays(queries, self.rows, ranks, self._block_size, devices, checks)

    @cached_property
    def _on_host(self) -> HostSearch:
        return HostSearch(self.rows, self._block_size or BLOCK_SIZE)

    @cached_property
    def _on_devices(self) -> Any:
        if not (devices := self._devices or accelerators()):
            return None
        use_jax()
        from latent_ood.kernels.knn.transfers import HostRowsOnDevices

        return HostRowsOnDevices(self.rows, self._block_size, devices)
