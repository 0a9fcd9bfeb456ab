"""The files in a zip or a tar. They are unpacked in memory, and never to disk."""

import gzip
import io
import mmap
import tarfile
import threading
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple, cast

from latent_ood.errors import InputError

MOST_UNPACKED_BYTES = 2**31  # of one file in an archive, and of a whole gzipped file
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")


class Member(NamedTuple):
    """A file within another, which can be opened like a path. It is read only then."""

    name: str
    place: str  # for messages
    content: Callable[[], bytes]
    size: int = 0  # unpacked, where that is declared

    def open(self, mode: str) -> IO[bytes]:
        _require_small(self.size)
        return io.BytesIO(self.content())

    def __str__(self) -> str:
        return self.place


File = Path | Member
_Entry = tuple[str, Callable[[], bytes], int]  # the path as it is stored, the reader and the size


def is_archive(path: Path) -> bool:
    """A zip is known by its content too."""
    return path.name.lower().endswith((".zip", *TAR_SUFFIXES)) or zipfile.is_zipfile(path)


def archive_members(path: Path) -> dict[str, Member]:
    """By their paths, sorted."""
    entries = _tar_entries if path.name.lower().endswith(TAR_SUFFIXES) else _zip_entries
    members = {}
    with reading(f"{path} as a whole zip or tar file"):
        for stored, read, size in entries(path):
            name = stored.replace("\\", "/").removeprefix("./")
            members[name] = Member(name.rpartition("/")[2], f"{path}/{name}", read, size)
    return {name: members[name] for name in sorted(members, key=lambda name: name.split("/")) if members[name].name}


def gunzipped(path: Path) -> IO[bytes]:
    """The file, unpacked if it is gzipped. Its name does not tell: DTD's `.tar.gz` is a plain tar."""
    with path.open("rb") as file:
        mapped = cast(IO[bytes], mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        if file.read(2) != b"\x1f\x8b":
            return mapped
    content = gzip.GzipFile(fileobj=mapped).read(MOST_UNPACKED_BYTES + 1)
    _require_small(len(content))
    return io.BytesIO(content)


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Turns any error into one line that names what was read, as parsers raise a dozen types for a damaged file."""
    try:
        yield
    except Exception as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise InputError(f"cannot read {what}: {reason or 'it is damaged or closed'}") from error


def _require_small(size: int) -> None:
    if size > MOST_UNPACKED_BYTES:
        raise InputError(f"it unpacks to more than the limit of {MOST_UNPACKED_BYTES} bytes")


def _zip_entries(path: Path) -> list[_Entry]:
    archive = zipfile.ZipFile(path)

    def read(info: zipfile.ZipInfo) -> bytes:
        with archive.open(info) as member:
            return member.read(info.file_size)

    return [(info.filename, partial(read, info), info.file_size) for info in archive.infolist()]


def _tar_entries(path: Path) -> list[_Entry]:
    file, one_at_a_time = gunzipped(path), threading.Lock()
    archive = tarfile.TarFile(fileobj=file)

    def read(info: tarfile.TarInfo) -> bytes:
        with one_at_a_time:
            return cast(IO[bytes], archive.extractfile(info)).read()

    entries: list[_Entry] = [(info.name, partial(read, info), info.size) for info in archive if not info.isdir()]
    file.seek(archive.offset)
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes any bad header for the end
        raise ValueError("it is damaged or cut short")
    return entries
