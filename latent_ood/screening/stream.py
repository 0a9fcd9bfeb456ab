"""One pass of a batch through a detector. Images go as a stream: all that stays is a few values a row, and a sample."""

import hashlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from latent_ood.api.detector import Detector
from latent_ood.detectors import knn
from latent_ood.detectors.common import State
from latent_ood.detectors.scoring import Decisions
from latent_ood.embedding import Embedding, combine
from latent_ood.errors import InputError
from latent_ood.kernels.rows import sampled_rows
from latent_ood.screening.images import embedded
from latent_ood.screening.inputs import TableOptions, holds_features, listed
from latent_ood.screening.outputs import Columns
from latent_ood.verdict.rows import Rows

if TYPE_CHECKING:
    from latent_ood.io.listing import Listing

_MOST_SAMPLED = 5000


class Screened(NamedTuple):
    """Its arrays are of the inputs that could be read."""

    ids: np.ndarray
    decisions: Decisions
    observed: Rows | None  # what the verdict reads, if there are any
    labels: np.ndarray | None
    is_foreign: np.ndarray  # whether each has a label that the model lacks
    seen: np.ndarray | None  # whether the network trained on each image
    sample: Embedding  # random rows, checked
    sampled: np.ndarray  # their places
    digest: str  # of the rows' values, whatever their names, labels and order; empty unless it was asked for
    listing: "Listing | None"  # if the inputs are images
    errors: dict[int, str]  # why each of the others could not be read, by its place in the listing


def screened(detector: Detector, source: str, table: TableOptions, module: str | None, digested: bool) -> Screened:
    """`module` is the model's code, if it is the user's own."""
    parts: Iterable[tuple[Embedding, slice | list[int], dict[int, str]]]
    listing, errors = None, dict[int, str]()
    if holds_features(source):
        earlier = TableOptions(**detector.attached.notes.get("table", {}))
        record = table.read(source, earlier, labelled=False, known_features=detector.settings.columns or ())
        total, parts = len(record), [(record, slice(None), {})]
    elif detector.attached.model is None:
        raise InputError(
            f"this detector was fitted on features with no model, so it cannot score the images in {source}"
        )
    else:
        from latent_ood.trained.model import TrainedModel

        model, listing = TrainedModel.unpacked(detector.attached.model, module), listed(source)
        pieces = embedded(model, listing, source, skip_unreadable=True)
        total, parts = len(listing.ids), ((part, piece.rows, piece.errors) for part, piece in pieces)
    is_sampled = np.isin(np.arange(total), sampled_rows(total, _MOST_SAMPLED))
    by_row, observations, sample, digests = [], [], [], list[bytes]()
    for part, places, unreadable in parts:
        errors |= unreadable
        inputs = detector.checked(part, labelled=True)
        decisions = detector.decisions_of(inputs)
        if gallery := State(detector.attached.gallery):
            decisions = decisions._replace(nearest_reference=gallery["ids"][knn.search(gallery, inputs)[1]])
        if len(inputs):
            observations.append(detector.observed(inputs, decisions.score))
        by_row.append((part.ids, part.labels, part.seen, is_sampled[places], *decisions))
        sample.append(Embedding(inputs.features, inputs.logits, head=inputs.head)[is_sampled[places]])
        if digested:
            rows = zip(*inputs.matrices().values(), strict=True)
            digests += [hashlib.sha256(b"".join(x.tobytes() for x in row)).digest() for row in rows]
    joined: list[Any] = [None if x[0] is None else np.concatenate(x) for x in zip(*by_row, strict=True)]
    ids, labels, seen, kept, *found = joined
    digest = hashlib.sha256(b"".join(sorted(digests))).hexdigest() if digested else ""
    whole = combine(sample, np.concatenate)
    observed, is_foreign = Rows.joined(observations) if observations else None, np.zeros(len(ids), bool)
    if observed is not None and observed.labels is not None:
        is_foreign = observed.labels >= whole[:1].need("logits").shape[1]
        if listing and is_foreign[observed.labels >= 0].all():  # folders of which none is a class may be days or sites
            observed = observed._replace(labels=None)
    decisions, sampled = Decisions(*found), np.flatnonzero(kept)
    return Screened(ids, decisions, observed, labels, is_foreign, seen, whole, sampled, digest, listing, errors)


def as_columns(batch: Screened, is_discovery: np.ndarray | None) -> Columns:
    """An unreadable image gets its row too: flagged, so that no filter takes it for sound, and otherwise empty."""
    arrays = {"id": batch.ids, **batch.decisions._asdict(), "is_discovery": is_discovery}
    columns = {name: values.tolist() for name, values in arrays.items() if values is not None}
    if batch.listing is None:
        return columns
    places = range(len(batch.listing.ids))

    def whole(name: str) -> list[Any]:
        scored, missing = iter(columns[name]), True if name in ("is_outlier", "is_discovery") else None
        return [missing if row in batch.errors else next(scored) for row in places]

    return {name: whole(name) for name in columns} | {
        "id": batch.listing.ids,
        "error": [*map(batch.errors.get, places)],
    }
