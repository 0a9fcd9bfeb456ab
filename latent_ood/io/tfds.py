"""Reading a dataset that TensorFlow Datasets has already prepared. It needs neither TensorFlow nor a network."""

import os
import threading
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from latent_ood.errors import InputError
from latent_ood.io.archives import Member


def is_prepared(source: str) -> bool:
    """Whether TFDS is installed and has the dataset of `NAME[:SPLIT]`. It imports nothing."""
    return bool(_prepared_versions(source.partition(":")[0]) and find_spec("tensorflow_datasets"))


def labelled_records(source: str) -> tuple[list[str], list[Member]]:
    """Class names, or "", and images of `NAME[:SPLIT]`, from the newest prepared version under `$TFDS_DATA_DIR`."""
    name, _, wanted = source.partition(":")
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise InputError(f"tfds:{name} needs this project's `tfds` extra: pip install '.[tfds]'") from error
    if not (versions := _prepared_versions(name)):
        command = f"tfds build {name} --file_format=array_record"
        raise InputError(f"{_folder(name)} has no prepared array_record data; run `{command}`")
    builder = tfds.builder_from_directory(max(versions, key=lambda folder: tfds.core.Version(folder.name)))
    features = builder.info.features
    if "image" not in features:
        raise InputError(f"tfds:{name} has the features {sorted(features)}, and no `image`")
    splits = builder.as_data_source(decoders={"image": tfds.decode.SkipDecoding()})
    if wanted and wanted not in splits:
        raise InputError(f"tfds:{name} has no split {wanted!r}; it has {', '.join(splits)}")
    labels, files, one_at_a_time = [], [], threading.Lock()

    def read(split: str, place: int) -> bytes:
        with one_at_a_time:
            return splits[split][place]["image"]

    for split in [wanted] if wanted else splits:
        for place, example in enumerate(splits[split]):
            file_name = example.get("filename", f"{split}_{place:07d}.png".encode()).decode()
            files.append(Member(file_name, file_name, partial(read, split, place)))
            labels.append(features["label"].int2str(int(example["label"])) if example.get("label", -1) >= 0 else "")
    return labels, files


def _folder(name: str) -> Path:
    return Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser() / name


def _prepared_versions(name: str) -> list[Path]:
    versions = (file.parent for file in _folder(name).glob("*.*.*/dataset_info.json"))
    return [folder for folder in versions if any(folder.glob("*.array_record*"))]
