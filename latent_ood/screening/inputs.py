"""Reading a PATH of either kind, features or images."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from latent_ood.embedding import Embedding
from latent_ood.errors import InputError
from latent_ood.io.feature_files import FEATURE_SUFFIXES, expanded, read_features
from latent_ood.io.listing import IMAGE_SUFFIXES, Listing, list_images

if TYPE_CHECKING:
    from latent_ood.trained.model import TrainedModel


@dataclass(frozen=True)
class TableOptions:
    names: dict[str, str] = field(default_factory=dict)  # by role: the array or columns that hold it
    header: bool | None = None
    encoding: str = ""

    def read(
        self,
        source: str,
        earlier: "TableOptions | None" = None,
        labelled: bool = True,
        known_features: Sequence[str] = (),
    ) -> Embedding:
        """With the `earlier` options of the reference where they fit: new data often lacks its labels, say."""
        earlier = earlier or TableOptions()
        hints = earlier.names | ({} if earlier.header is None else {"header": "yes" if earlier.header else "no"})
        record = read_features(source, self.names, self.header, self.encoding, hints, labelled, known_features)
        return record if record.ids is not None else replace(record, ids=np.arange(len(record)))


def holds_features(source: str) -> bool:
    path = expanded(source)
    if source.startswith("tfds:"):
        return False
    if path.is_dir():
        from latent_ood.io.parquet_table import parquet_parts

        # A Parquet file beside images is their metadata.
        return not any(file.suffix.lower() in IMAGE_SUFFIXES for file in path.rglob("*")) and bool(parquet_parts(path))
    if not path.exists():
        raise InputError(f"{source} does not exist")
    if path.suffix.lower() not in (*FEATURE_SUFFIXES, *IMAGE_SUFFIXES, ".zip"):
        raise InputError(f"{source} is not a folder, a zip or an image, and features are {', '.join(FEATURE_SUFFIXES)}")
    return path.suffix.lower() in FEATURE_SUFFIXES


def listed(source: str) -> Listing:
    listing = list_images(str(expanded(source)) if source.startswith("~") else source)
    if listing.skipped:
        print(f"note: {listing.skipped} files in {source} are not images, and are left out", file=sys.stderr)
    return listing


def embedded(model: "TrainedModel", listing: Listing, title: str) -> Iterator[Embedding]:
    from tqdm import tqdm

    with tqdm(desc=title, total=len(listing.ids), unit="img", disable=None, leave=False) as progress:
        for part in model.stream(listing):
            yield part
            progress.update(len(part))
