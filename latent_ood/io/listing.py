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
from latent_ood.files import as_path
from latent_ood.io.decoding import image_suffixes
from latent_ood.io.tfds import labelled_records

MOST_MEMBER_BYTES = 2**31  # of one image in a zip, unpacked
_CLUTTER = ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


class Listing(NamedTuple):
    """Images in order of their paths."""

    ids: list[str]  # paths below the source
    files: Sequence[Any]  # each has `name` and `open`
    labels: list[str] | None  # the class folders, if every image is in one
    skipped: int  # files that are not images, and links that lead to none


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
    return name.lower().endswith(image_suffixes())


def existing_path(source: str | os.PathLike[str]) -> Path:
    if not (path := as_path(source)).exists():
        fault = "is a symbolic link that leads nowhere" if path.is_symlink() else "does not exist"
        raise InputError(f"{source} {fault}")
    return path


def _names_below(folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[tuple[str, bool]]:
    """Each name, and whether it leads to a file."""
    above = (*above, folder.resolve())
    for entry in sorted((x for x in os.scandir(folder) if _is_visible(x.name)), key=lambda entry: entry.name):
        if entry.is_symlink() and not Path(entry).exists():
            yield prefix + entry.name, False
        elif not entry.is_dir():
            yield prefix + entry.name, entry.is_file()
        elif not (entry.is_symlink() and _leads_back(Path(entry).resolve(), above)):
            yield from _names_below(Path(entry), f"{prefix}{entry.name}/", above)


def _leads_back(target: Path, above: tuple[Path, ...]) -> bool:
    """Whether a linked folder holds one on the way to it, or is listed under its own name anyway."""
    is_listed = target.is_relative_to(above[0]) and all(map(_is_visible, target.relative_to(above[0]).parts))
    return is_listed or any(folder.is_relative_to(target) for folder in above)


def visible_files(folder: Path) -> list[Path]:
    """Every file under `folder`, sorted, without hidden ones and the clutter that operating systems add."""
    return [folder / name for name, is_file in _names_below(folder) if is_file]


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
    path = existing_path(source)
    if path.is_file() and (_is_image(path.name) or not (zipfile.is_zipfile(path) or path.suffix.lower() == ".zip")):
        return Listing([path.name], [path], None, 0)
    members = None if path.is_dir() else _members(path)
    names = dict(_names_below(path)) if members is None else dict.fromkeys(members, True)
    if not (ids := [name for name, is_file in names.items() if is_file and _is_image(name)]):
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
