"""Finding the rows that are copies of one item, such as a video's frames, when nobody has said so.

Rows are linked if they are identical, lie near each other (see `nearness`) or share an id. A connected set is an item.
"""

from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from latent_ood.calibration.nearness import Points, connected, near_sets, runs
from latent_ood.embedding import Embedding
from latent_ood.kernels.identities import row_identities
from latent_ood.parallel import plain_blas

# If a smaller share of the rows have copies, they raise the false-alarm rate by no more than about that share.
_HARMLESS_SHARE = 0.1
# Fewer sets are something that new data will share, such as cameras or classes.
FEWEST_ITEMS = 20


class Copies(NamedTuple):
    """For the rows of some records in turn, the number of a first row."""

    distinct: np.ndarray  # that is identical to each
    items: np.ndarray  # of the same item


@plain_blas()  # its products are small, or run a block a core
def find_copies(records: list[Embedding], remembered: str | None) -> Copies | None:
    """None if few of the last record's rows have a copy. If all records have groups, those replace any guess.

    `remembered` is what the method keeps of the reference's rows: their "directions", their "columns", or nothing. With
    nothing, a copy in the reference lowers no score, so not every row need be compared.
    """
    if not (shared := [name for name in records[0].matrices() if name in records[-1].matrices()]):
        return None
    matrices, count = [record.need(shared[0]) for record in records], len(records[-1])
    identities = np.concatenate(row_identities(*matrices))
    if are_grouped := all(record.groups is not None for record in records):
        links = [np.concatenate([record.groups.astype(str) for record in records])]
    else:
        remembers = remembered is not None and shared[0] == "features"
        points = Points(matrices if remembers else matrices[-1:], by_direction=remembered == "directions")
        guesses = (
            near_sets(points, count, _HARMLESS_SHARE) if remembers else None,
            runs(points, FEWEST_ITEMS),
            *_repeating_ids(records),
        )
        links = [names for names in guesses if names is not None]
    if not links and not _has_repeats(identities):
        return None
    items = distinct = _first_alike(identities)
    for names in links:
        if len(np.unique(linked := _joined(items, names))) >= FEWEST_ITEMS or are_grouped:
            items = linked
    if links and not are_grouped and _are_classes(items[: len(records[0])], records[0]):
        items = distinct
    return Copies(distinct, items) if (np.bincount(items)[items[-count:]] > 1).mean() >= _HARMLESS_SHARE else None


def _repeating_ids(records: list[Embedding]) -> Iterator[np.ndarray]:
    """For the last records' rows. An id that never repeats may only number its own file's rows."""
    for field in ("ids", "shared_ids"):
        columns = takewhile(lambda x: x is not None and _has_repeats(x), (getattr(x, field) for x in records[::-1]))
        if own := [names.astype(str) for names in columns][::-1]:
            names = np.concatenate(own)
            yield np.where(np.isin(names, ("", "nan")), np.arange(len(names)), _first_alike(names))


def _has_repeats(names: np.ndarray) -> bool:
    ordered = np.sort(names)
    return bool((ordered[1:] == ordered[:-1]).any())


def _first_alike(names: np.ndarray) -> np.ndarray:
    _, first, index = np.unique(names, return_index=True, return_inverse=True)
    return first[index]


def _joined(items: np.ndarray, names: np.ndarray) -> np.ndarray:
    """`items`, with rows of one name joined too. The `names` are those of the last rows."""
    rows, start = np.arange(len(items)), len(items) - len(names)
    return connected(len(items), np.r_[rows, rows[start:]], np.r_[items, start + _first_alike(names)])


def _are_classes(items: np.ndarray, record: Embedding) -> bool:
    """Whether nine in ten linked rows are in a set that holds most of a class. Classes collapse, and do recur.

    Without labels, a classifier's predictions serve if it predicts most of its classes.
    """
    labels = record.labels
    if labels is None and record.has_logits:
        labels = np.asarray((logits := record.need("logits")).argmax(1))
        labels = labels if 2 * len(np.unique(labels)) > logits.shape[1] else None
    if labels is None or not (is_linked := np.bincount(items)[items] > 1).any():
        return False
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    pairs, counts = np.unique(items * len(sizes) + classes, return_counts=True)
    return bool(np.isin(items[is_linked], pairs[2 * counts > sizes[pairs % len(sizes)]] // len(sizes)).mean() >= 0.9)
