"""Finding images in a folder, an archive, an image list or a prepared TFDS dataset, without reading them."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from latent_ood.errors import InputError
from latent_ood.files import as_path
from latent_ood.io.archives import File, archive_members, is_archive
from latent_ood.io.decoding import image_suffixes
from latent_ood.io.image_lists import image_root, is_image_list, read_image_list
from latent_ood.io.tfds import labelled_records

_CLUTTER = ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


class Listing(NamedTuple):
    """Images in order of their paths, or in that of their list or dataset."""

    ids: list[str]  # paths below the source
    files: Sequence[File]
    labels: list[str] | None  # the class folders, if every image is in one
    skipped: int  # files that are not images, and links that lead to none
    numbers: list[int] | None = None  # an image list's own labels


class Contents(NamedTuple):
    """What a folder or an archive holds, without hidden files and the clutter that operating systems add."""

    path: Path
    names: dict[str, bool]  # sorted paths below it, and whether each leads to a file
    file: Callable[[str], File]


class _Files(Sequence[File]):
    """Made when asked for, as a path takes far more memory than its name."""

    def __init__(self, file: Callable[[str], File], names: list[str]) -> None:
        self._file, self._names = file, names

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, at: Any) -> Any:
        return list(map(self._file, self._names[at])) if isinstance(at, slice) else self._file(self._names[at])


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _CLUTTER


def _is_image(name: str) -> bool:
    return name.lower().endswith(image_suffixes())


def existing_path(source: str | os.PathLike[str]) -> Path:
    """Refuses a path that leads to nothing."""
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


def path_and_part(source: str | os.PathLike[str]) -> tuple[Path, str]:
    """Splits `PATH[:PART]`, unless all of it is a path. A folder's own subfolder becomes the path."""
    name, _, part = os.fspath(source).rpartition(":")
    if os.path.lexists(whole := as_path(source)) or not (name and (path := as_path(name)).exists()):
        return whole, ""
    return (path / part, "") if (path / part).is_dir() else (path, part)


def holds_files(path: Path) -> bool:
    """Whether it is a folder or an archive."""
    return path.is_dir() or (path.is_file() and not _is_image(path.name) and is_archive(path))


def contents_of(path: Path) -> Contents:
    """Of a folder or an archive."""
    if path.is_dir():
        return Contents(path, dict(_names_below(path)), path.joinpath)
    members = archive_members(path)
    return Contents(
        path, {name: True for name in members if all(map(_is_visible, name.split("/")))}, members.__getitem__
    )


def list_images(source: str | os.PathLike[str]) -> Listing:
    """`source` is a folder or an archive with an optional `:PART`, an image list, one image, or `tfds:NAME[:SPLIT]`."""
    if os.fspath(source).startswith("tfds:"):
        labels, files = labelled_records(os.fspath(source).removeprefix("tfds:"))
        return Listing([file.name for file in files], files, labels if all(labels) else None, 0)
    path, part = path_and_part(source)
    if holds_files(path):
        return list_contents(contents_of(path), part)
    if part:
        raise InputError(f"{path} is not a folder or an archive, so it has no part {part!r}")
    if not is_image_list(existing_path(source)):
        return Listing([path.name], [path], None, 0)
    ids, classes, numbers = read_image_list(path)
    if (root := image_root(path, ids[0])) is None:
        raise InputError(f"{path} lists {ids[0]}, which is in no images_classic, images_largescale or parent folder")
    return Listing(ids, _Files(root.joinpath, ids), classes, 0, numbers)


def list_contents(contents: Contents, part: str) -> Listing:
    """With a `part`, it lists that folder as if it were the source."""
    prefix = _folder_named(part.strip("/"), contents) if part else ""
    names = [name for name in contents.names if name.startswith(prefix)]
    if not (images := [name for name in names if contents.names[name] and _is_image(name)]):
        raise InputError(f"{contents.path / prefix} holds no images")
    ids = [name.removeprefix(prefix) for name in images]
    return Listing(ids, _Files(contents.file, images), _class_folders(ids), len(names) - len(ids))


def _folder_named(part: str, contents: Contents) -> str:
    """The one nearest the top, since an archive often wraps its splits in a folder."""
    starts = {name[:at] for name in contents.names if (at := f"/{name}".find(f"/{part}/")) >= 0}
    depth = min((start.count("/") for start in starts), default=0)
    if len(found := sorted(f"{start}{part}/" for start in starts if start.count("/") == depth)) != 1:
        fault = f"has both {found[0]} and {found[1]}; name one" if found else f"has no folder {part!r}"
        raise InputError(f"{contents.path} {fault}")
    return found[0]


def _class_folders(ids: list[str]) -> list[str] | None:
    """The first level at which paths part ways, as an archive often wraps its classes in a folder or two."""
    folders = {name.rpartition("/")[0] for name in ids}
    levels = zip(*(folder.split("/") for folder in folders), strict=False)
    depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels))) - (len(folders) == 1)
    if all(re.fullmatch("(?i)train|test|val(id(ation)?)?", "".join(x.split("/")[depth:][:1])) for x in folders):
        depth += all(folder.count("/") > depth for folder in folders)  # splits, with the classes inside
    classes = {folder: [*folder.split("/"), ""][depth] for folder in folders}
    return [classes[name.rpartition("/")[0]] for name in ids] if all(classes.values()) else None
