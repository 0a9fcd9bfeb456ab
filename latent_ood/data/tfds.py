"""Reading a dataset that TensorFlow Datasets has already prepared. It needs neither TensorFlow nor a network."""

import io
import os
from pathlib import Path
from typing import IO, Any, NamedTuple

from latent_ood.errors import InputError


class Record(NamedTuple):
    """An encoded image that can be opened like a file."""

    name: str
    content: bytes

    def open(self, mode: str) -> IO[bytes]:
        return io.BytesIO(self.content)

    def __str__(self) -> str:
        return self.name


def labelled_records(name: str) -> list[tuple[str, Record]]:
    """Class names and images, from all splits of the newest prepared version under `$TFDS_DATA_DIR`."""
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise InputError(f"tfds:{name} needs this project's `tfds` extra: pip install '.[tfds]'") from error
    root = Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser() / name
    versions = [
        file.parent for file in root.glob("*.*.*/dataset_info.json") if any(file.parent.glob("*.array_record*"))
    ]
    if not versions:
        raise InputError(
            f"{root} has no prepared array_record data; run `tfds build {name} --file_format=array_record`"
        )
    builder = tfds.builder_from_directory(max(versions, key=lambda folder: tfds.core.Version(folder.name)))
    features = builder.info.features
    if not {"image", "label"} <= set(features):
        raise InputError(f"tfds:{name} has the features {sorted(features)}, not `image` and `label`")

    def record(split: str, index: int, example: dict[str, Any]) -> tuple[str, Record]:
        file_name = example.get("filename", f"{split}_{index:07d}.png".encode())
        return features["label"].int2str(int(example["label"])), Record(file_name.decode(), example["image"])

    sources = builder.as_data_source(decoders={"image": tfds.decode.SkipDecoding()})
    return [record(split, i, example) for split, source in sources.items() for i, example in enumerate(source)]
