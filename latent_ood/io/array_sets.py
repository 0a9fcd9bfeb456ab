"""Sets whose files hold arrays of pixels: CIFAR, MNIST and SVHN as their authors publish them, and `.npz`."""

import os
import pickle
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import numpy as np

from latent_ood.errors import InputError
from latent_ood.io.archives import File, gunzipped, reading
from latent_ood.io.listing import Contents

_CIFAR_SHAPE = (3, 32, 32)
_CIFAR_BATCHES = [f"data_batch_{number}" for number in range(1, 6)]
# For each version's file of class names, the files of its splits.
_CIFAR_LAYOUTS = {
    "batches.meta": {"train": _CIFAR_BATCHES, "test": ["test_batch"]},
    "batches.meta.txt": {"train": [f"{name}.bin" for name in _CIFAR_BATCHES], "test": ["test_batch.bin"]},
    "meta": {"train": ["train"], "test": ["test"]},
    "fine_label_names.txt": {"train": ["train.bin"], "test": ["test.bin"]},
}


class Arrays(NamedTuple):
    """Images in memory, as `model.embed` takes them, and their labels."""

    images: Any
    labels: Any = None
    value_range: Any = None


def read_npz(path: Path, part: str) -> Arrays:
    """A part's arrays are named as in `test_images`."""
    prefix = f"{part}_" if part else ""
    with np.load(path, allow_pickle=False) as arrays:
        if f"{prefix}images" not in arrays:
            raise InputError(f"it has no array `{prefix}images`, only {', '.join(arrays)}")
        return Arrays(arrays[f"{prefix}images"], arrays.get(f"{prefix}labels"), arrays.get("value_range"))


def read_mnist(path: Path, part: str) -> Arrays:
    """`path` is the images' file. That of the labels lies beside it, gzipped or not."""
    _require_split(path.name.replace("t10k", "test"), part)
    name = path.name.replace("images", "labels").replace("idx3", "idx1").removesuffix(".gz")
    labels = next((_read_idx(file) for end in ("", ".gz") if (file := path.with_name(name + end)).is_file()), None)
    return Arrays(_read_idx(path), labels)


def read_svhn(path: Path, part: str) -> Arrays:
    """The cropped digits. Their file calls the digit 0 class 10."""
    from scipy.io import loadmat

    _require_split(path.name, part)
    arrays = loadmat(path, variable_names=["X", "y"])
    return Arrays(np.moveaxis(arrays["X"], -1, 0), arrays["y"] % 10)


def find_cifar(contents: Contents) -> str | None:
    """CIFAR's file of class names, if it lies beside a batch, at the top or one folder down."""
    candidates = (PurePosixPath(name) for name in contents.names if name.endswith(tuple(_CIFAR_LAYOUTS)))
    found = [
        str(meta)
        for meta in candidates
        for batches in _CIFAR_LAYOUTS.get(meta.name, {}).values()
        if len(meta.parts) <= 2 and str(meta.with_name(batches[0])) in contents.names
    ]
    if len(set(found)) > 1:
        raise InputError(f"{contents.path} holds both {min(found)} and {max(found)}; name the folder of one")
    return found[0] if found else None


def read_cifar(contents: Contents, meta: str, part: str) -> Arrays:
    """Of CIFAR-100's two labels, it takes the fine one."""
    place = PurePosixPath(meta)
    if part not in (splits := _CIFAR_LAYOUTS[place.name]):
        raise InputError(f"name a split of CIFAR, as {contents.path}:train or {contents.path}:test")
    with reading(contents.path):
        with contents.file(meta).open("rb") as file:
            classes = file.read().split() if place.suffix == ".txt" else _unpickled(file)["label_names"]
        batches = [_cifar_batch(contents.file(str(place.with_name(name)))) for name in splits[part]]
        images, numbers = map(np.concatenate, zip(*batches, strict=True))
        return Arrays(images.reshape(-1, *_CIFAR_SHAPE), np.array(classes, str)[numbers])


def _cifar_batch(batch: File) -> tuple[np.ndarray, np.ndarray]:
    with reading(batch.name), batch.open("rb") as file:
        if not batch.name.endswith(".bin"):
            fields = _unpickled(file)
            return fields["data"].pixels, fields["labels"]
        label_bytes = 1 if "batch" in batch.name else 2  # CIFAR-100's coarse label comes first
        rows = np.frombuffer(file.read(), np.uint8).reshape(-1, label_bytes + np.prod(_CIFAR_SHAPE))
        return rows[:, label_bytes:], rows[:, label_bytes - 1]


class _PickledArray:
    """Stands in for NumPy's array and its type, which a pickle could fill with pointers."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state

    @property
    def pixels(self) -> np.ndarray:
        _, shape, _, is_fortran, content = self.state
        return np.frombuffer(content, np.uint8).reshape(shape, order="F" if is_fortran else "C")


class _CifarUnpickler(pickle.Unpickler):
    """Builds arrays of bytes and Python's plain values, and runs nothing that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return lambda text, encoding: text.encode("latin-1")
        if module.partition(".")[0] != "numpy" or name not in ("_reconstruct", "ndarray", "dtype"):
            raise InputError(f"its pickle names {module}.{name}, and may hold only NumPy arrays")
        return _PickledArray


def _unpickled(file: IO[bytes]) -> dict[str, Any]:
    """With CIFAR-100's fine labels under CIFAR-10's keys."""
    fields = _CifarUnpickler(file, encoding="bytes").load()
    return {os.fsdecode(key).removeprefix("fine_"): value for key, value in fields.items()}


def _read_idx(path: Path) -> np.ndarray:
    """Two zeros, 8 for bytes, the number of axes, and each one's length; then the values."""
    content = gunzipped(path).read()
    if content[:3] != b"\0\0\x08":
        raise InputError(f"{path.name} is not an idx file of bytes")
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(*shape)


def _require_split(file_name: str, part: str) -> None:
    if part not in file_name:
        raise InputError(f"it holds one split, which is not {part!r}")
