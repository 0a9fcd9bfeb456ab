"""Passing listed images through a model, and telling the user how it goes."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from latent_ood.embedding import Embedding

if TYPE_CHECKING:  # a command on features does not wait for Pillow or JAX
    from latent_ood.io.batches import Piece
    from latent_ood.io.listing import Listing
    from latent_ood.trained.model import TrainedModel

DEFAULT_MODEL = "facebook/dinov2-small"  # docs/results/backbones.md has the measurements
DEFAULT_CLASSIFIER = "microsoft/resnet-50"  # for a method that needs the network's own logits


def model_for(
    reference: "Listing | None", source: str | None, views: int | None, perturbed: bool = False, **choice: Any
) -> "TrainedModel":
    """`choice` is `load_model`'s. Levels that it leaves open are those of the reference."""
    from latent_ood.io.images import PhotoPreprocessing, find_levels
    from latent_ood.trained.loading import load_model

    if source is None:
        source = DEFAULT_CLASSIFIER if perturbed else DEFAULT_MODEL
        print(f"note: with no --model, the images are embedded by {source}", file=sys.stderr)
    model = load_model(source, **choice)
    prepare = model.preprocessing
    if reference is not None and isinstance(prepare, PhotoPreprocessing) and prepare.levels is None:
        prepare = prepare._replace(levels=find_levels(reference.files))
    return replace(model.with_options(views, perturbed), preprocessing=prepare, legacy_reading=False)


def embedded(
    model: "TrainedModel", listing: "Listing", title: str, skip_unreadable: bool = False
) -> Iterator[tuple[Embedding, "Piece"]]:
    from tqdm import tqdm

    from latent_ood.io.batches import as_batch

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
