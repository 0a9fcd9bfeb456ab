"""The search on the host, in NumPy: groups of like queries skip the rows that their sketches rule out."""

import math
from functools import cached_property

import numpy as np

from latent_ood.errors import InputError
from latent_ood.kernels.knn import sketch
from latent_ood.kernels.knn.proof import rounding
from latent_ood.kernels.knn.scan import Scan
from latent_ood.kernels.rows import blocks, map_rows, squared_norms
from latent_ood.parallel import in_parallel, plain_blas, usable_cores


class HostSearch:
    """Finite float rows, with whatever earlier searches have worked out about them."""

    def __init__(self, rows: np.ndarray, block_size: int) -> None:
        self.rows, self._block_size = rows, block_size

    def __call__(self, queries: np.ndarray, ranks: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        shape, scan = (len(queries), len(ranks)), Scan(self.rows, self._half_norms, ranks, self._block_size)
        found = np.empty(shape, np.result_type(queries, self.rows)), np.empty(shape, np.intp)
        self._search_all(scan, queries, self._search_sketched(scan, queries, found), found)
        return found

    def rescaling(self, queries: np.ndarray) -> int:
        """Squares must fit float32. Scaling by a power of two is exact, and 2^50 leaves the most room below."""
        if 2.0**-30 < max(self._half_norms.max(), map_rows(squared_norms, queries).max()) < 2.0**100:
            return 0
        peaks = map_rows(lambda block: np.abs(block).max(1), self.rows)
        exponent = math.frexp(max(np.abs(queries).max(), peaks.max()))[1]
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
            shortlist = scan.shortlist(own, first)
            reach = shortlist.estimates(last - 1) + rounding(shortlist, last, width)
            left = sketch.within_reach(sketches[group], reference, reach)
            left[first] = False
            if len(others := np.flatnonzero(left)) > 0.6 * count:
                return group
            shortlist = scan.shortlist(own, others, start=shortlist)
            out[0][group], out[1][group] = scan.exact_neighbors(own, shortlist, np.concatenate([first, others]))
            return group[:0]

        return np.concatenate(in_parallel(search, groups))

    def _search_all(self, scan: Scan, queries: np.ndarray, chosen: np.ndarray, out: tuple[np.ndarray, ...]) -> None:
        def search(part: slice) -> None:
            at = part if len(chosen) == len(queries) else chosen[part]  # a slice copies no query
            own = queries[at]
            out[0][at], out[1][at] = scan.exact_neighbors(own, scan.shortlist(own))

        if len(chosen):
            per_core = max(64, -(-len(chosen) // usable_cores()))
            in_parallel(search, blocks(len(chosen), min(max(1024, 2**19 // len(self.rows)), per_core)))
