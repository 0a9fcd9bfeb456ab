"""Reading a reference and the sets that go with it, each image through the one model, once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from latent_ood.embedding import Embedding, combine
from latent_ood.errors import InputError
from latent_ood.screening.images import embedded, model_for
from latent_ood.screening.inputs import TableOptions, holds_features, listed


class Sets(NamedTuple):
    reference: Embedding
    calibration: Embedding | None
    others: list[Embedding]
    is_of_images: bool  # the reference


def read_all(
    reference: str,
    calibration: str | None,
    others: Sequence[str],
    table: TableOptions,
    require_enough: Callable[[dict[str, Embedding]], None],
    model: str | None,
    **choice: Any,
) -> Sets:
    """`choice` is `model_for`'s. All paths are listed before any is embedded, so a wrong one costs no time.

    Nor do too few images. `require_enough` gets a stand-in for each path of images: its labels, on rows that are all
    distinct and unseen. What it refuses of that, it would refuse of the images.
    """
    listings = {x: listed(x) for x in (reference, calibration, *others) if x is not None and not holds_features(x)}
    if listings and reference not in listings and not model:  # the default would be another network than theirs
        raise InputError(f"{next(iter(listings))} holds images, so give --model: the network that made {reference}")
    require_enough({source: _stand_in(len(own.ids), own.labels) for source, own in listings.items()})
    trained = model_for(listings.get(reference), model, **choice) if model or listings else None
    if trained and not trained.published and calibration is None:
        if trained.trained_on is None:
            raise InputError(f"{model} does not list its training images; run `evaluate` on it, or give --calibration")
        if reference not in listings:
            raise InputError("features do not show which images the network trained on; give --calibration")

    def read(source: str, first: Embedding | None = None, labelled: bool = True) -> Embedding:
        if trained and source in listings:
            return combine([part for part, _ in embedded(trained, listings[source], source)], np.concatenate)
        if first is None:
            record = table.read(source)
        else:
            record = replace(table, names={}, header=None).read(source, table, labelled, first.columns or ())
        if trained and record.features.shape[1] != (width := trained.embed([]).features.shape[1]):
            raise InputError(f"{source} is {record.features.shape[1]} wide, and the model's features {width}")
        return replace(record, head=trained.head, classes=trained.classes, model=trained.packed) if trained else record

    record = read(reference)
    held_out = None if calibration is None else read(calibration, record)
    return Sets(record, held_out, [read(source, record, labelled=False) for source in others], reference in listings)


def _stand_in(count: int, labels: list[str] | None) -> Embedding:
    return Embedding(np.zeros((count, 1)), labels=labels and np.array(labels), groups=np.arange(count))
