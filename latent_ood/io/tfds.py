"""Reading a dataset that TensorFlow Datasets has already prepared. It needs neither TensorFlow nor a network."""

import io
import os
import threading
from pathlib import Path
from typing import IO, Any, NamedTuple

from latent_ood.errors import InputError

_reading = threading.Lock()


class Record(NamedTuple):
    """An encoded image that can be opened like a file. It is read only then."""

    name: str
    split: Any
    place: int

    def open(self, mode: str) -> IO[bytes]:
        with _reading:
            return io.BytesIO(self.split[self.place]["image"])

    def __str__(self) -> str:
        return self.name


def labelled_records(source: str) -> list[tuple[str, Record]]:
    """Class names, or "", and images of `NAME[:SPLIT]`, from the newest prepared version under `$TFDS_DATA_DIR`."""
    name, _, wanted = source.partition(":")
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
    if "image" not in features:
        raise InputError(f"tfds:{name} has the features {sorted(features)}, and no `image`")
    splits = builder.as_data_source(decoders={"image": tfds.decode.SkipDecoding()})
    if wanted and wanted not in splits:
        raise InputError(f"tfds:{name} has no split {wanted!r}; it has {', '.join(splits)}")

    def record(split: str, place: int, example: dict[str, Any]) -> tuple[str, Record]:
        file_name = example.get("filename", f"{split}_{place:07d}.png".encode())
        label = features["label"].int2str(int(example["label"])) if example.get("label", -1) >= 0 else ""
        return label, Record(file_name.decode(), splits[split], place)

    return [record(split, *each) for split in ([wanted] if wanted else splits) for each in enumerate(splits[split])]
