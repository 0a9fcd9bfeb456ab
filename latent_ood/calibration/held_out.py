"""Choosing the rows that a detector calibrates on: ones that neither it nor the network has seen."""

import math
import warnings
from dataclasses import replace

import numpy as np

from latent_ood.calibration.thresholds import calibration_size
from latent_ood.embedding import Embedding
from latent_ood.errors import InputError
from latent_ood.kernels.rows import row_identities

_HELD_OUT_SHARE = 0.2


def group_numbers(record: Embedding) -> np.ndarray:
    return np.arange(len(record)) if record.groups is None else np.unique(record.groups, return_inverse=True)[1]


def _own_matrix(record: Embedding) -> np.ndarray:
    return next(iter(record.matrices().values()))


def _recurs(identities: np.ndarray) -> np.ndarray:
    """Marks rows that new data will repeat too, such as a blank image's: very common ones, or the only few repeated."""
    _, index, sizes = np.unique(identities, return_inverse=True, return_counts=True)
    typical = np.median(sizes)
    unusual = sizes > max(2, 5 * typical - 3)
    are_few = unusual.sum() <= 5 and sizes[unusual].sum() <= 0.15 * len(index)
    return (unusual if are_few else sizes > max(20, len(index) / 100, 5 * typical))[index]


def groups_of_copies(record: Embedding) -> np.ndarray:
    """Identical rows are copies of one item, unless they recur by nature: then each must keep its full weight."""
    [identities] = row_identities(_own_matrix(record))
    _, first, index = np.unique(identities, return_index=True, return_inverse=True)
    return np.where(_recurs(identities), np.arange(len(record)), first[index])


def rows_to_leave_out(record: Embedding, alpha: float, seed: int, classes: np.ndarray | None = None) -> np.ndarray:
    """Marks a fifth of the groups, or as many as `alpha` needs; with `classes`, of each class."""
    groups, needed = group_numbers(record), calibration_size(alpha)
    count = groups.max() + 1
    order = np.random.RandomState(seed).permutation(count)
    if record.seen is not None:
        order = order[~np.isin(order, groups[record.seen])]
        if len(order) < needed:
            raise InputError(
                f"alpha={alpha} needs {needed} images that the network did not train on, and there are {len(order)}; "
                "give others as calibration"
            )
    if count <= needed + needed // 10:
        copies = f" ({len(record)} rows, but a group or copies of a row count once)" if count < len(record) else ""
        raise InputError(
            f"alpha={alpha} needs {needed} independent rows to calibrate on and {1 + needed // 10} more to fit, "
            f"not {count}{copies}; raise alpha, or give calibration"
        )
    if count < 1.5 * needed:
        warnings.warn(
            f"alpha={alpha} takes {needed} of the {count} independent rows to calibrate on, so few are left to fit and "
            "outliers may be missed; raise alpha, or give calibration",
            stacklevel=3,
        )
    if classes is None:
        return np.isin(groups, order[: max(needed, math.floor(_HELD_OUT_SHARE * count))])
    # With a margin, since rows are calibrated by the class that they are assigned, and some are assigned another.
    chosen = []
    for name in np.unique(classes):
        own = order[np.isin(order, groups[classes == name])]
        chosen.append(own[: min(len(own) - 1, max(math.ceil(1.25 * needed), math.floor(_HELD_OUT_SHARE * len(own))))])
    return np.isin(groups, np.concatenate(chosen))


def unseen_part(calibration: Embedding, reference: Embedding, alpha: float) -> Embedding:
    """Given calibration data, less the images that the network trained on and the rows that are in the reference."""
    usable = np.ones(len(calibration), bool) if calibration.seen is None else ~calibration.seen
    if usable.sum() < min(len(usable), calibration_size(alpha)):
        raise InputError(
            f"the network trained on {(~usable).sum()} of the {len(usable)} calibration images, and alpha={alpha} "
            f"needs {calibration_size(alpha)} others"
        )
    if (
        all(x.groups is not None for x in (calibration, reference))
        and np.isin(calibration.groups, reference.groups).any()
    ):
        warnings.warn(
            "calibration and features share group names; if those are the same items, too much is flagged", stacklevel=3
        )
    if shared := [name for name in reference.matrices() if name in calibration.matrices()]:
        own, others = row_identities(calibration.need(shared[0]), reference.need(shared[0]))
        others.sort()
        repeats = others[np.searchsorted(others[:-1], own)] == own
        # A few repeats are in the nature of real data, and data that is mostly repeats will repeat here too.
        if repeats.sum() > len(own) / 50 and (others[1:] != others[:-1]).mean() > 0.5:
            if repeats.mean() > 0.5:
                raise InputError(
                    f"{repeats.sum()} of {len(own)} calibration rows are also in features; they must be held out"
                )
            usable &= ~repeats | _recurs(np.concatenate([own, others]))[: len(own)]
        if calibration.groups is None and len(np.unique(own)) < 0.9 * len(own):
            calibration = replace(calibration, groups=groups_of_copies(calibration))
    return calibration if usable.all() else calibration[usable]
