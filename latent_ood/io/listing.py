"""Finding images in a folder, a zip or a prepared TFDS dataset, without reading them."""

import io
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from latent_ood.errors import InputError
from latent_ood.io.tfds import labelled_records

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".ppm", ".pgm")
MOST_MEMBER_BYTES = 2**31  # of one image in a zip, unpacked
_CLUTTER = ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


class Listing(NamedTuple):
    """Images in order of their paths."""

    ids: list[str]  # paths below the source
    files: Sequence[Any]  # each has `name` and `open`
    labels: list[str] | None  # the class folders, if every image is in one
    skipped: int  # files that are not images


class _Member(NamedTuple):
    archive: zipfile.ZipFile
    info: zipfile.ZipInfo

    @property
    def name(self) -> str:
        return PurePosixPath(_member_path(self.info)).name

    def open(self, mode: str) -> IO[bytes]:
        with self.archive.open(self.info) as member:
            return io.BytesIO(member.read(self.info.file_size))

    def __str__(self) -> str:
        return f"{self.archive.filename}/{_member_path(self.info)}"


class _Paths(Sequence[Path]):
    """Made when asked for, as a path takes far more memory than its name."""

    def __init__(self, folder: Path, names: list[str]) -> None:
        self._folder, self._names = folder, names

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, at: Any) -> Any:
        return (
            [self._folder / name for name in self._names[at]]
            if isinstance(at, slice)
            else self._folder / self._names[at]
        )


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _CLUTTER


def _is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def _names_below(folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[str]:
    if (real := folder.resolve()) not in above:  # a link may lead back up
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if _is_visible(entry.name) and entry.is_dir():
                yield from _names_below(folder / entry.name, f"{prefix}{entry.name}/", (*above, real))
            elif _is_visible(entry.name):
                yield prefix + entry.name


def visible_files(folder: Path) -> list[Path]:
    """Every file under `folder`, sorted, without hidden ones and the clutter that operating systems add."""
    return [folder / name for name in _names_below(folder)]


def image_files(folder: Path) -> list[Path]:
    return [path for path in visible_files(folder) if _is_image(path.name)]


def _member_path(info: zipfile.ZipInfo) -> str:
    return info.filename.replace("\\", "/").removeprefix("./")


def _members(path: Path) -> dict[str, _Member]:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is not a folder, an image or a whole zip file: {error}") from error
    members = {}
    for info in sorted(archive.infolist(), key=lambda info: _member_path(info).split("/")):
        name = _member_path(info)
        if not name.endswith("/") and all(map(_is_visible, name.split("/"))):
            if _is_image(name) and info.file_size > MOST_MEMBER_BYTES:
                raise InputError(f"{name} in {path} unpacks to more than the limit of {MOST_MEMBER_BYTES} bytes")
            members[name] = _Member(archive, info)
    return members


def list_images(source: str | os.PathLike[str]) -> Listing:
    source = os.fspath(source)
    if source.startswith("tfds:"):
        records = labelled_records(source.removeprefix("tfds:"))
        labels = [label for label, _ in records]
        return Listing(
            [file.name for _, file in records], [file for _, file in records], labels if all(labels) else None, 0
        )
    if not (path := Path(source)).exists():
        raise InputError(f"{source} does not exist")
    if path.is_file() and (_is_image(path.name) or not (zipfile.is_zipfile(path) or path.suffix.lower() == ".zip")):
        return Listing([path.name], [path], None, 0)
    members = None if path.is_dir() else _members(path)
    names = list(_names_below(path) if members is None else members)
    if not (ids := list(filter(_is_image, names))):
        raise InputError(f"{source} holds no images")
    files = _Paths(path, ids) if members is None else [members[name] for name in ids]
    return Listing(ids, files, _class_folders(ids), len(names) - len(ids))


def _class_folders(ids: list[str]) -> list[str] | None:
    """The first level at which paths part ways, as an archive often wraps its classes in a folder or two."""
    folders = {name.rpartition("/")[0] for name in ids}
    levels = zip(*(folder.split("/") for folder in folders), strict=False)
    depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels))) - (len(folders) == 1)
    if all(re.fullmatch("(?i)train|test|val(id(ation)?)?", "".join(x.split("/")[depth:][:1])) for x in folders):
        depth += all(folder.count("/") > depth for folder in folders)  # splits, with the classes inside
    classes = {folder: [*folder.split("/"), ""][depth] for folder in folders}
    return [classes[name.rpartition("/")[0]] for name in ids] if all(classes.values()) else None
