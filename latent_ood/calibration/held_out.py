"""Choosing the rows that a detector calibrates on: ones that neither it nor the network has seen, nor a copy of.

Rows that are alike may be copies of one item, which new data will not hold, or may recur by nature, as a blank image
does. Nothing in the data tells which. So the detector is calibrated on both readings, and keeps the stricter.
"""

import math
import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from latent_ood.calibration.copies import find_copies
from latent_ood.calibration.thresholds import calibration_size
from latent_ood.embedding import Embedding
from latent_ood.errors import InputError

_HELD_OUT_SHARE = 0.2


class Split(NamedTuple):
    reference: Embedding
    items: Embedding  # no copy of which is in the reference; each of its `groups` counts once
    rows: Embedding | None = None  # if there are copies: rows as they come, each with its full weight


def group_numbers(record: Embedding) -> np.ndarray:
    return np.arange(len(record)) if record.groups is None else np.unique(record.groups, return_inverse=True)[1]


def held_out_part(record: Embedding, alpha: float, seed: int, per_class: bool, remembered: str | None) -> Split:
    """Leaves a fifth of the items out of the fit, or as many as `alpha` needs; if `per_class`, of each class."""
    needed, rng = calibration_size(alpha), np.random.RandomState(seed)
    fewest = needed + needed // 10 + 1
    copies = find_copies([record], remembered) if record.groups is None else None
    distinct, items = copies or (group_numbers(record),) * 2
    if (count := _count(distinct)) < fewest:
        note = f" ({len(record)} rows, but a group or copies of a row count once)" * (count < len(record))
        raise InputError(
            f"alpha={alpha} needs {needed} independent rows to calibrate on and {fewest - needed} more to fit, "
            f"not {count}{note}; raise alpha, or give calibration"
        )
    items = np.unique(items, return_inverse=True)[1]
    order = _in_random_order(items, alpha if copies else 1, rng)
    if record.seen is not None:
        order = order[~np.isin(order, items[record.seen])]
        if (unseen := _count(distinct[np.isin(items, order)])) < needed:
            raise InputError(
                f"alpha={alpha} needs {needed} images that the network did not train on, and there are {unseen}; "
                "give others as calibration"
            )
    if fewest <= (count := _count(items)) < 1.5 * needed:
        warnings.warn(
            f"alpha={alpha} takes {needed} of the {count} independent rows to calibrate on, so few are left to fit and "
            "outliers may be missed; raise alpha, or give calibration",
            stacklevel=3,
        )
    if not per_class and count >= fewest:
        chosen = order[: max(needed, math.floor(_HELD_OUT_SHARE * count))]
    elif not per_class:  # half of the items, or as many as hold the rows that `alpha` needs
        sizes = np.bincount(items[np.unique(distinct, return_index=True)[1]])[order]
        chosen = order[: np.clip(1 + np.searchsorted(sizes.cumsum(), needed), count // 2, count - 1)]
    else:
        classes = np.asarray(record.need("logits").argmax(1)) if record.labels is None else record.labels
        # With a margin, since rows are calibrated by the class that they are assigned, and some are assigned another.
        owns = (order[np.isin(order, items[classes == name])] for name in np.unique(classes))
        chosen = np.concatenate(
            [x[: min(len(x) - 1, max(math.ceil(1.25 * needed), math.floor(_HELD_OUT_SHARE * len(x))))] for x in owns]
        )
    left_out = np.isin(items, chosen)
    split = Split(record[~left_out], _counted(record[left_out], items[left_out], distinct[left_out], alpha))
    if not copies:
        return split
    is_copied = np.bincount(items)[items] > 1
    if np.median(np.bincount(items)) > 1 and count < _count(distinct):
        warnings.warn(
            f"the {len(record)} rows are near copies of {count} items, or share their ids; if those are tight "
            "classes instead, give labels, or outliers will be missed",
            stacklevel=3,
        )
    rows = record[np.where(is_copied, rng.rand(len(items)) < len(chosen) / count, left_out)]
    # A method that leaves out rows of its own must know the copies too.
    return Split(replace(split.reference, groups=items[~left_out]), split.items, rows)


def given_part(reference: Embedding, calibration: Embedding, alpha: float, seed: int, remembered: str | None) -> Split:
    """Given calibration data, less the images that the network trained on and the copies of reference rows.

    If that leaves too few, some of the copies stay, and the rows that they are copies of leave the reference.
    """
    needed = calibration_size(alpha)
    if calibration.seen is not None and calibration.seen.any():
        if (~calibration.seen).sum() < min(len(calibration), needed):
            raise InputError(
                f"the network trained on {calibration.seen.sum()} of the {len(calibration)} calibration images, and "
                f"alpha={alpha} needs {needed} others"
            )
        calibration = calibration[~calibration.seen]
    if not len(calibration) or not (copies := find_copies([reference, calibration], remembered)):
        return Split(reference, calibration)
    (distinct_theirs, distinct), (theirs, own) = (np.split(x, [len(reference)]) for x in copies)
    if (np.unique(distinct) < len(reference)).mean() > 0.5 and 2 * _count(distinct_theirs) > len(reference):
        repeats = f"{(distinct < len(reference)).sum()} of {len(calibration)}"
        raise InputError(f"{repeats} calibration rows are also in features; they must be held out")

    kept, usable = np.ones(len(reference), bool), ~np.isin(own, theirs)
    if _count(own[usable]) < needed and not usable.all():
        order = _in_random_order(theirs, alpha, np.random.RandomState(seed))
        most = min(max(needed, math.floor(_HELD_OUT_SHARE * len(order))), len(order) * 9 // 10)
        kept = ~np.isin(theirs, order[np.isin(order, own)][:most])
        usable = ~np.isin(own, theirs[kept])
        warnings.warn(
            f"calibration holds copies of reference rows, so {(~kept).sum()} of those are left out of the fit; if the "
            "network trained on them, give other images. If they are like rows of tight classes, give labels",
            stacklevel=3,
        )
    counted = calibration if usable.all() else calibration[usable]
    if calibration.groups is None:
        counted = _counted(counted, own[usable], distinct[usable], alpha)
    if reference.groups is None:
        reference = replace(reference, groups=theirs)
    return Split(reference if kept.all() else reference[kept], counted, calibration)


def _in_random_order(items: np.ndarray, most_share: float, rng: np.random.RandomState) -> np.ndarray:
    """Items with over that share of the rows come last: if one recurs by nature, the reference had better hold it."""
    names, sizes = np.unique(items, return_counts=True)
    order = rng.permutation(len(names))
    return names[order[np.argsort(sizes[order] > max(1, most_share * len(items)), kind="stable")]]


def _counted(held_out: Embedding, items: np.ndarray, distinct: np.ndarray, alpha: float) -> Embedding:
    """Grouped by item, unless the items are too few for `alpha`. No threshold keeps it then, and rows come nearest."""
    if (count := _count(items)) < calibration_size(alpha) <= _count(distinct):
        warnings.warn(
            f"the calibration rows are copies of only {count} items, and alpha={alpha} needs "
            f"{calibration_size(alpha)}: about {1 / (count + 1):.1%} of new items may be flagged",
            stacklevel=4,
        )
        items = distinct
    return replace(held_out, groups=items)


def _count(names: np.ndarray) -> int:
    return len(np.unique(names))
