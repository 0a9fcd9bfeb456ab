"""Writing a file so that a reader sees all of it or none, and no one else's is lost."""

import errno
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from latent_ood.errors import InputError


def as_path(name: str | os.PathLike[str]) -> Path:
    """With `~` spelt out. A loop of links is refused here, as Python would take it for a missing file."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - `Path` raises on a file named like ~$book.csv
    try:
        path.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise InputError(f"{name} is a loop of symbolic links") from error
    return path


def require_ours(folder: Path, marker: str, *leftovers: str) -> None:
    """Refuses a folder that holds anything but `leftovers`, unless a `marker` shows that an earlier command made it."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, not a folder")
    if folder.is_dir() and not (folder / marker).exists():
        # Hidden files and the log of a shell redirection are not worth refusing.
        for path in folder.iterdir():
            if not any(map(path.match, (".*", "*.log", "*.out", *leftovers))):
                raise InputError(f"{folder} holds other files ({path.name}); choose a new or empty folder")


def spreadsheet_text(text: str) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe, which makes it text."""
    return "'" + text if re.match(r"\s*[-+=@]|[\t\r]", text) and not re.fullmatch(r"-[\d.]+", text) else text


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden neighbour of `path` to write to, which takes its place if no error follows.

    It gets the permissions of the file that it replaces.
    """
    if path.exists() and not path.is_file():  # a device or a pipe, which must not be replaced
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{secrets.token_hex(4)}-{path.name}")
    try:
        if path.exists():  # before anything is written, so that no new reader can see it
            partial.touch(0o600)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        if path.exists():
            copy_access(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def copy_access(source: Path, target: Path) -> None:
    status = source.stat()
    for owner in (status.st_uid, -1):  # only root may keep the owner, but any member may keep the group
        with suppress(OSError, AttributeError):
            os.chown(target, owner, status.st_gid)
    shutil.copymode(source, target)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_arrays(path: Path, arrays: Mapping[str, ArrayLike]) -> None:
    with replacing(path) as partial:
        np.savez(partial, allow_pickle=False, **arrays)
