"""Passing listed images through a model, and telling the user how it goes."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from latent_ood.embedding import Embedding
from latent_ood.io.batches import Piece, as_batch
from latent_ood.io.listing import Listing

if TYPE_CHECKING:
    from latent_ood.trained.model import TrainedModel


def embedded(
    model: "TrainedModel", listing: Listing, title: str, skip_unreadable: bool = False
) -> Iterator[tuple[Embedding, Piece]]:
    from tqdm import tqdm

    bands = set[int]()
    with tqdm(desc=title, total=len(listing.ids), unit="img", disable=None, leave=False) as progress:
        for part, piece in model.pieces(as_batch(listing), skip_unreadable):
            yield part, piece
            bands |= piece.bands
            progress.update(len(piece.rows) + len(piece.errors))
    if max(bands, default=0) > 3:
        print(f"note: images in {title} have up to {max(bands)} bands; the first three are used", file=sys.stderr)
    if 2 in bands:
        print(f"note: images in {title} have 2 bands; the first is used", file=sys.stderr)
