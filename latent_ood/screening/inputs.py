"""Reading a PATH of either kind, features or images."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from latent_ood.embedding import Embedding
from latent_ood.errors import InputError
from latent_ood.files import as_path
from latent_ood.io.feature_files import FEATURE_SUFFIXES, read_features

if TYPE_CHECKING:
    from latent_ood.io.listing import Listing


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
    if source.startswith("tfds:"):
        return False
    if (path := as_path(source)).suffix.lower() in FEATURE_SUFFIXES and path.exists() and not path.is_dir():
        return True
    from latent_ood.io.decoding import image_suffixes  # a file of features does not wait for Pillow
    from latent_ood.io.listing import existing_path

    if (path := existing_path(source)).is_dir():
        if any(file.suffix.lower() in image_suffixes() for file in path.rglob("*")):
            return False  # a Parquet file beside images is their metadata
        from latent_ood.io.parquet_table import parquet_parts

        return bool(parquet_parts(path))
    if path.suffix.lower() not in (*image_suffixes(), ".zip"):
        raise InputError(f"{source} is not a folder, a zip or an image, and features are {', '.join(FEATURE_SUFFIXES)}")
    return False


def listed(source: str, quietly: bool = False) -> "Listing":
    from latent_ood.io.listing import list_images

    listing = list_images(source)
    if listing.skipped and not quietly:
        print(f"note: {listing.skipped} files in {source} are not images, and are left out", file=sys.stderr)
    return listing
