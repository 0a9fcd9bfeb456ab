"""A reference that is ready to search, and the choice of how to search it."""

import math
from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from numbers import Integral
from typing import Any

import numpy as np

from latent_ood.errors import InputError
from latent_ood.kernels.knn import sketch
from latent_ood.kernels.knn.proof import Shortlist, rounding, shortlist_length
from latent_ood.kernels.knn.scan import Scan
from latent_ood.kernels.rows import as_rows, blocks, map_rows, squared_norms
from latent_ood.parallel import in_parallel, plain_blas, usable_cores

_BLOCK_SIZE = 16_384
_LEAST_DEVICE_WORK = 2**33  # multiplications; less is done before a device has compiled


def kth_neighbor_distance(
    queries: Any | None,
    reference: Any,
    k: int | Sequence[int],
    *,
    block_size: int = _BLOCK_SIZE,
    devices: Sequence[Any] | None = None,
) -> np.ndarray:
    """The Euclidean distance from each query to its k-th nearest reference row, with rows as given.

    Args:
        queries: [m, width], or None to measure each reference row against the others. A row leaves out only
            itself, so a true duplicate of it is a neighbour at distance 0.
        reference: [n, width]. A memory-mapped one is read a block at a time.
        k: a rank from 1, or several, which one search serves.
        block_size: the most reference rows in one product. It bounds memory, and not accuracy.
        devices: the JAX devices to share the products among. By default a large search takes every accelerator, and
            any other the host's cores.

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
    distances, _ = Index(reference, int(block_size), devices).search(queries, [rank + leave_out for rank in ranks])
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


class Index:
    """Finite float rows, with whatever earlier searches have worked out about them."""

    def __init__(self, rows: np.ndarray, block_size: int = _BLOCK_SIZE, devices: Sequence[Any] | None = None) -> None:
        self.rows, self._block_size, self._devices = rows, block_size, devices

    def search(self, queries: np.ndarray, ranks: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The distance and the number of each query's neighbour of each rank: both [m, len(ranks)]."""
        ks = tuple(ranks)
        found = (
            np.empty((len(queries), len(ks)), np.result_type(queries, self.rows)),
            np.empty((len(queries), len(ks)), np.intp),
        )
        if not len(queries):
            return found
        if exponent := self._rescaling(queries):
            scaled = Index(
                map_rows(lambda block: np.ldexp(block, exponent), self.rows), self._block_size, self._devices
            )
            distances, nearest = scaled.search(np.ldexp(queries, exponent), ks)
            return np.ldexp(distances, -exponent), nearest
        scan = Scan(self.rows, self._half_norms, ks, self._block_size)
        for part in blocks(len(queries), min(2**16, max(1024, 2**24 // max(ks)))):
            chunk, out = queries[part], (found[0][part], found[1][part])
            if (self._devices or len(chunk) * self.rows.size >= _LEAST_DEVICE_WORK) and self._on_devices:
                self._search_devices(scan, chunk, out)
            else:
                self._search_all(scan, chunk, self._search_sketched(scan, chunk, out), out)
        return found

    @cached_property
    def _half_norms(self) -> np.ndarray:
        return map_rows(lambda block: squared_norms(block.astype(np.float32, copy=False)) / 2, self.rows)

    @cached_property
    def _basis(self) -> sketch.Basis:
        return sketch.fit_basis(self.rows)

    @cached_property
    def _sketches(self) -> np.ndarray:
        return self._basis.sketch(self.rows)

    @cached_property
    def _on_devices(self) -> Any:
        if not (
            self._devices or find_spec("jax_plugins") or find_spec("libtpu")
        ):  # no accelerator, so spare the import
            return None
        import jax

        from latent_ood.kernels.knn.device import DeviceReference

        devices = self._devices or [device for device in jax.local_devices() if device.platform != "cpu"]
        return DeviceReference(self.rows, devices, self._block_size) if devices else None

    def _rescaling(self, queries: np.ndarray) -> int:
        """Squares must fit float32. Scaling by a power of two is exact, and 2^50 leaves the most room below."""
        if 2.0**-30 < max(self._half_norms.max(), map_rows(squared_norms, queries).max()) < 2.0**100:
            return 0
        peaks = map_rows(lambda block: np.abs(block).max(1), self.rows)
        exponent = math.frexp(max(np.abs(queries).max(), peaks.max()))[1]
        if exponent > 50 and 0 < (typical := np.median(peaks)) < 2.0 ** (exponent - 80):
            raise InputError(f"a value near 2^{exponent} leaves no digits for rows whose values are near {typical:.3g}")
        return 0 if -20 <= exponent <= 50 else 50 - exponent

    def _search_devices(self, scan: Scan, queries: np.ndarray, out: tuple[np.ndarray, np.ndarray]) -> None:
        shortlist = self._on_devices.shortlist(queries, shortlist_length(scan.ks, len(self.rows)))

        def settle(part: slice) -> None:
            own = Shortlist(*(array[part] for array in shortlist))
            out[0][part], out[1][part] = scan.settle(queries[part], own, None, self._on_devices.origin)

        in_parallel(settle, blocks(len(queries), 1024))

    def _search_sketched(self, scan: Scan, queries: np.ndarray, out: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        """Searches each group of queries for which the bounds rule out enough, and returns the others' numbers."""
        (count, width), last = self.rows.shape, max(scan.ks)
        seeds = max(2 * last + 8, int(2 * count**0.5))
        if len(queries) < 4 * sketch.GROUP or width < 64 or count < max(2048, width, 4 * seeds):
            return np.arange(len(queries))
        with plain_blas():
            if not sketch.is_worthwhile(self._basis, queries, self.rows, last):
                return np.arange(len(queries))
            reference, sketches = self._sketches, self._basis.sketch(queries)
            groups = sorted(sketch.similar_groups(sketches), key=len, reverse=True)

        def search(group: np.ndarray) -> np.ndarray:
            own, first = queries[group], sketch.nearest_to_group(sketches[group], reference, seeds)
            shortlist = scan.shortlist(own, first, None)
            reach = shortlist.estimates(last - 1) + rounding(shortlist, last, width)
            left = sketch.within_reach(sketches[group], reference, reach)
            left[first] = False
            if len(others := np.flatnonzero(left)) > 0.6 * count:
                return group
            shortlist = scan.shortlist(own, others, None, shortlist)
            out[0][group], out[1][group] = scan.settle(own, shortlist, np.concatenate([first, others]), None)
            return group[:0]

        return np.concatenate(in_parallel(search, groups))

    def _search_all(self, scan: Scan, queries: np.ndarray, chosen: np.ndarray, out: tuple[np.ndarray, ...]) -> None:
        def search(part: slice) -> None:
            own = queries[part] if len(chosen) == len(queries) else queries[chosen[part]]
            at = part if len(chosen) == len(queries) else chosen[part]
            out[0][at], out[1][at] = scan.settle(own, scan.shortlist(own, None, None), None, None)

        if len(chosen):
            in_parallel(
                search,
                blocks(
                    len(chosen), min(max(1024, 2**19 // len(self.rows)), max(64, -(-len(chosen) // usable_cores())))
                ),
            )
