"""The search on the host, in NumPy: pruned where a lower bound is worth its cost, and otherwise whole."""

import math
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from latent_ood.errors import InputError
from latent_ood.kernels.knn import codes, groups, pruned, sketch
from latent_ood.kernels.knn.scan import Scan
from latent_ood.kernels.rows import blocks, map_rows, squared_norms
from latent_ood.parallel import in_parallel, plain_blas, usable_cores

_LEAST_QUERIES = 512  # for pruning to repay its preparation
_BATCH_VALUES = 2**19  # first scores of the queries that are searched together

_Plan = tuple[list[groups.Batch], Callable[[groups.Batch], pruned.Start], pruned.Bound]


class HostSearch:
    """Finite float rows, with whatever earlier searches have worked out about them."""

    def __init__(self, rows: np.ndarray, block_size: int) -> None:
        self.rows, self._block_size = rows, block_size

    def __call__(self, queries: np.ndarray, ranks: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        shape, scan = (len(queries), len(ranks)), Scan(self.rows, self._half_norms, ranks, self._block_size)
        found = np.empty(shape, np.result_type(queries, self.rows)), np.empty(shape, np.intp)
        self._search_all(scan, queries, self._search_pruned(scan, queries, found), found)
        return found

    def rescaling(self, queries: np.ndarray) -> int | None:
        """The power of two that makes squares fit float32, or None if a value is not finite.

        Such scaling is exact, and 2^50 leaves the most room below.
        """
        if 2.0**-30 < map_rows(squared_norms, queries, least=4096).max(initial=self._half_norms.max()) < 2.0**100:
            return 0
        peaks = map_rows(lambda block: np.abs(block).max(1), self.rows)
        if not np.isfinite(peak := np.abs(queries).max(initial=peaks.max())):
            return None
        exponent = math.frexp(peak)[1]
        if exponent > 50 and 0 < (typical := np.median(peaks)) < 2.0 ** (exponent - 80):
            raise InputError(f"a value near 2^{exponent} leaves no digits for rows whose values are near {typical:.3g}")
        return 0 if -20 <= exponent <= 50 else 50 - exponent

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
    def _codes(self) -> codes.Codes:
        return codes.Codes(self.rows, self._basis.mean)

    def _search_pruned(self, scan: Scan, queries: np.ndarray, out: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        """Searches each group of queries for which a bound rules out enough, and returns the others' numbers."""
        with plain_blas():
            plan = self._plan_by_sketches(scan, queries) or self._plan_by_codes(scan, queries)
        if not plan:
            return np.arange(len(queries))
        batches, start, bound = plan

        def search(batch: groups.Batch) -> np.ndarray:
            out[0][batch.queries], out[1][batch.queries], is_found = pruned.search(scan, bound, start(batch))
            return batch.queries[~is_found]

        return np.concatenate(in_parallel(search, batches))

    def _plan_by_sketches(self, scan: Scan, queries: np.ndarray) -> _Plan | None:
        seeds = self._seeds(scan, queries)
        if not seeds or not sketch.is_worthwhile(self._basis, queries, self.rows, max(scan.ks)):
            return None
        own = self._basis.sketch(queries)
        centers, batches = groups.similar_groups(sketch.leading(own), _BATCH_VALUES // seeds)
        cells = groups.Cells(centers, sketch.leading(self._sketches))
        start = partial(pruned.Start.of, scan, queries, cells, seeds)
        return batches, start, partial(pruned.by_sketches, self._basis, own, self._sketches, cells)

    def _plan_by_codes(self, scan: Scan, queries: np.ndarray) -> _Plan | None:
        seeds = self._seeds(scan, queries)
        if not seeds or not codes.may_pay(queries, self.rows):
            return None
        centers, batches = groups.similar_groups(self._basis.leading(queries), 2 * codes.TILE)
        start = partial(pruned.Start.of, scan, queries, groups.Cells(centers, self._basis.leading(self.rows)), seeds)
        is_worthwhile = pruned.are_codes_worthwhile(start(batches[len(batches) // 2]), self.rows, self._basis.mean)
        return (batches, start, partial(pruned.by_codes, self._codes)) if is_worthwhile and codes.can_start() else None

    def _seeds(self, scan: Scan, queries: np.ndarray) -> int:
        """How many rows a group starts with, or 0 if the search is too small to prune."""
        count, width = self.rows.shape
        if len(queries) < _LEAST_QUERIES or width < 64 or count < max(2048, width, 16 * max(scan.ks)):
            return 0
        return min(8 * max(scan.ks) + int(3 * count**0.5), count // 4)

    def _search_all(self, scan: Scan, queries: np.ndarray, chosen: np.ndarray, out: tuple[np.ndarray, ...]) -> None:
        def search(part: slice) -> None:
            at = part if len(chosen) == len(queries) else chosen[part]  # a slice copies no query
            out[0][at], out[1][at] = scan.exact_neighbors(queries[at])

        if len(chosen):
            turns = -(-len(chosen) // (scan.most_queries * usable_cores()))  # so that each core gets as many
            in_parallel(search, blocks(len(chosen), max(64, -(-len(chosen) // (turns * usable_cores())))))
