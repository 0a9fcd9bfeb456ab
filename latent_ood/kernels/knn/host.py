"""The search on the host, in NumPy: groups of like queries skip the rows that their sketches rule out."""

import math
from functools import cached_property

import numpy as np

from latent_ood.errors import InputError
from latent_ood.kernels.knn import groups, sketch
from latent_ood.kernels.knn.proof import measure, rounding
from latent_ood.kernels.knn.scan import Scan
from latent_ood.kernels.rows import blocks, map_rows, squared_norms
from latent_ood.parallel import in_parallel, plain_blas, usable_cores

_BATCH_VALUES = 2**18  # first scores of the queries that are searched together


class HostSearch:
    """Finite float rows, with whatever earlier searches have worked out about them."""

    def __init__(self, rows: np.ndarray, block_size: int) -> None:
        self.rows, self._block_size = rows, block_size

    def __call__(self, queries: np.ndarray, ranks: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        shape, scan = (len(queries), len(ranks)), Scan(self.rows, self._half_norms, ranks, self._block_size)
        found = np.empty(shape, np.result_type(queries, self.rows)), np.empty(shape, np.intp)
        self._search_all(scan, queries, self._search_sketched(scan, queries, found), found)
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

    def _search_sketched(self, scan: Scan, queries: np.ndarray, out: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        """Searches each group of queries for which the bounds rule out enough, and returns the others' numbers."""
        (count, width), last = self.rows.shape, max(scan.ks)
        seeds = 4 * last + int(2 * count**0.5)
        if len(queries) < 4 * groups.SIZE or width < 64 or count < max(2048, width, 4 * seeds):
            return np.arange(len(queries))
        with plain_blas():
            if not sketch.is_worthwhile(self._basis, queries, self.rows, last):
                return np.arange(len(queries))
            reference, sketches = self._sketches, self._basis.sketch(queries)
            centers, batches = groups.similar_groups(sketch.leading(sketches), _BATCH_VALUES // seeds)
            cells = groups.Cells(centers, sketch.leading(reference))

        def search(batch: groups.Batch) -> np.ndarray:
            own = queries.take(batch.queries, 0)
            # The rows nearest to a group's centre show how far its queries must reach.
            first = np.argpartition(closeness := cells.closeness(batch), -seeds)[:, -seeds:]
            shortlist = scan.shortlist_by_group(own, batch, first)
            reach = shortlist.estimates(last - 1) + rounding(shortlist, last, width)
            own_sketches = sketches.take(batch.queries, 0)
            left = cells.reached(batch, closeness, sketch.leading(own_sketches), self._basis.radii(own_sketches, reach))
            np.put_along_axis(left, first, False, 1)
            probes = sketch.as_probes(own_sketches, reach)
            others = [
                sketch.within_reach(probes[part], reference, np.flatnonzero(marks))
                for part, marks in zip(batch.parts, left, strict=True)
            ]
            is_pruned = np.array([len(rows) <= 0.6 * count for rows in others])
            others = [rows if pruned else rows[:0] for rows, pruned in zip(others, is_pruned, strict=True)]
            shortlist = scan.extended(shortlist, own, batch, others)
            distances, nearest, proven = measure(own, self.rows, shortlist, scan.ks)
            for group in set(batch.owners[~proven & is_pruned[batch.owners]].tolist()):
                at, rows = ~proven & (batch.owners == group), np.concatenate([first[group], others[group]])
                distances[at], nearest[at] = scan.searched_again(own[at], rows)
            out[0][batch.queries], out[1][batch.queries] = distances, nearest
            return batch.queries[~is_pruned[batch.owners]]

        return np.concatenate(in_parallel(search, batches))

    def _search_all(self, scan: Scan, queries: np.ndarray, chosen: np.ndarray, out: tuple[np.ndarray, ...]) -> None:
        def search(part: slice) -> None:
            at = part if len(chosen) == len(queries) else chosen[part]  # a slice copies no query
            own = queries[at]
            out[0][at], out[1][at] = scan.exact_neighbors(own, scan.shortlist(own))

        if len(chosen):
            turns = -(-len(chosen) // (scan.most_queries * usable_cores()))  # so that each core gets as many
            in_parallel(search, blocks(len(chosen), max(64, -(-len(chosen) // (turns * usable_cores())))))
