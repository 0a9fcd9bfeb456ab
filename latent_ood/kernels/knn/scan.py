"""The search on the host: products with all the rows or a chosen few, repeated around nearer origins until proven."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from latent_ood.kernels.knn.groups import Batch
from latent_ood.kernels.knn.proof import Shortlist, measure, rounding, shortlist_length
from latent_ood.kernels.knn.select import entries_above, largest, merged, merged_entries
from latent_ood.kernels.rows import blocks, squared_norms

BLOCK_SIZE = 16_384  # rows in one product, unless the caller or a device's memory says otherwise
_PRODUCT_VALUES = 2**20
_ROWS_PER_RANK = 128  # in a product, or selecting from it takes about as long as making it
_GATHERED_VALUES = 2**18  # of chosen rows, which then stay in a core's cache
_LONGER = 32  # places, by which a second shortlist is

Rows = np.ndarray | None  # numbers of the reference's rows, or None for all
Labeller = Callable[[np.ndarray], np.ndarray]  # from columns of a product to such numbers


class Scan(NamedTuple):
    reference: np.ndarray
    half_norms: np.ndarray
    ks: tuple[int, ...]
    block_size: int
    spare: int = 0  # places in a shortlist, beyond the usual

    @property
    def most_queries(self) -> int:
        """In one product with all rows. Wide rows are slow to read, so more queries share them."""
        count, width = self.reference.shape
        rows = min(count, max(1024, _ROWS_PER_RANK * max(self.ks)))
        return max(_PRODUCT_VALUES // rows, min(max(width, 256), 1024))

    def shortlist(self, queries: np.ndarray, rows: Rows = None, origin: np.ndarray | None = None) -> Shortlist:
        points = _relative(queries, origin)
        return self._best(points, ((scores, labels.take) for scores, labels in self._scores(points, rows, origin)))

    def shortlist_by_group(self, queries: np.ndarray, batch: Batch, rows: np.ndarray) -> Shortlist:
        """Among each group's own `rows`, [groups, count]."""

        def products() -> Iterator[tuple[np.ndarray, Labeller]]:
            each = (self._scores(points[part], own, None) for part, own in zip(batch.parts, rows, strict=True))
            for turn in zip(*each, strict=True):
                scores, labels = zip(*turn, strict=True)
                yield np.concatenate(scores), partial(_of_groups, np.stack(labels), batch.owners)

        return self._best(points := _relative(queries, None), products())

    def extended(
        self, shortlist: Shortlist, queries: np.ndarray, batch: Batch, rows: Sequence[np.ndarray]
    ) -> Shortlist:
        """With those of each group's further `rows` that may be as near as the last rank's."""
        points, floors = _relative(queries, None), np.maximum(shortlist.scores[:, -1], self._floors(shortlist))
        entries = [
            entries_above(scores, labels, floors[part], self._length, part.start)
            for part, own in zip(batch.parts, rows, strict=True)
            for scores, labels in self._scores(points[part], own, None)
        ]
        return Shortlist(*merged_entries(*shortlist[:2], entries), shortlist.query_squares)

    def _best(self, points: np.ndarray, products: Iterable[tuple[np.ndarray, Labeller]]) -> Shortlist:
        found: list[tuple[np.ndarray, np.ndarray]] = []
        for scores, label in products:
            values, columns = largest(scores, self._length)
            found = [*(found if len(found) < 8 else [merged(found, self._length)]), (values, label(columns))]
        return Shortlist(*merged(found, self._length), squared_norms(points))

    def _floors(self, shortlist: Shortlist) -> np.ndarray:
        """No row that is as near as the last rank's has a lower score."""
        return shortlist.scores[:, max(self.ks) - 1] - rounding(shortlist, max(self.ks), self.reference.shape[1])

    @property
    def _length(self) -> int:
        return min(len(self.reference), shortlist_length(self.ks, self.reference.shape[1]) + self.spare)

    def exact_neighbors(
        self, queries: np.ndarray, rows: Rows = None, origin: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Distances and rows, among `rows`."""
        shortlist = self.shortlist(queries, rows, origin)
        distances, nearest, proven = measure(queries, self.reference, shortlist, self.ks)
        if origin is not None:
            proven |= (queries == origin).all(1)  # for that one, it was a search by differences
        if not proven.all() and shortlist.rows.shape[1] < len(self.reference if rows is None else rows):
            at = np.flatnonzero(~proven)
            distances[at], nearest[at] = self.searched_again(queries[at], shortlist.of(at), rows, origin)
        return distances, nearest

    def searched_again(
        self, queries: np.ndarray, shortlist: Shortlist, rows: Rows, origin: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """For queries that a shortlist left unproven.

        Where the rounding is small beside the distances, rows are tied, and a longer shortlist may hold them all.
        Otherwise the queries are halved, and each half is searched around one of its own, where it is smaller.
        """
        last, floors = max(self.ks), self._floors(shortlist)
        if not self.spare and (16 * (shortlist.scores[:, last - 1] - floors) < shortlist.estimates(last - 1)).any():
            return self._replace(spare=_LONGER).exact_neighbors(queries, rows, origin)
        shape = len(queries), len(self.ks)
        distances, nearest = np.empty(shape, np.result_type(queries, self.reference)), np.empty(shape, np.intp)
        for half in np.array_split(np.argsort(squared_norms(queries - queries[0])), min(2, len(queries))):
            # The shortlisted rows are kept outright, as a product of another shape may round them otherwise.
            near = [shortlist.rows[half, :last].ravel()]
            for scores, labels in self._scores(_relative(queries[half], origin), rows, origin):
                near.append(labels[(scores >= floors[half, None]).any(0)])
            left = np.unique(np.concatenate(near))
            distances[half], nearest[half] = self.exact_neighbors(queries[half], left, queries[half[0]])
        return distances, nearest

    def _scores(
        self, points: np.ndarray, rows: Rows, origin: np.ndarray | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each block's scores overwrite those of the last, since fresh memory is slow to touch."""
        if rows is None:
            count, size = len(self.reference), max(_PRODUCT_VALUES // len(points), _ROWS_PER_RANK * max(self.ks))
        else:
            count, size = len(rows), max(_GATHERED_VALUES // max(256, points.shape[1]), 512, 8 * max(self.ks))
        parts = blocks(count, min(size, self.block_size)) if count else []
        space = np.empty(len(points) * -(-count // max(1, len(parts))), np.float32)
        for part in parts:
            labels = np.arange(part.start, part.stop) if rows is None else rows[part]
            block = _relative(self.reference[part] if rows is None else self.reference.take(labels, 0), origin)
            scores = np.matmul(points, block.T, out=space[: len(points) * len(block)].reshape(len(points), -1))
            scores -= self.half_norms.take(labels) if origin is None else squared_norms(block) / 2
            yield scores, labels


def _relative(points: np.ndarray, origin: np.ndarray | None) -> np.ndarray:
    return (points if origin is None else points - origin).astype(np.float32, copy=False)


def _of_groups(labels: np.ndarray, owners: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return labels.take(columns + labels.shape[1] * owners[:, None])
