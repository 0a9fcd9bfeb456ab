"""Arrays kept on disk, so that a network need not see the same images twice. Any entry may be deleted."""

import hashlib
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from latent_ood.files import write_arrays

Arrays = dict[str, np.ndarray]

_KEY = "$key"  # no layer's name


def digest(*arrays: np.ndarray) -> str:
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(np.ascontiguousarray(array).view(np.uint8).data)
    return hasher.hexdigest()


def load(path: Path, key: str) -> Arrays | None:
    """An entry counts only under the `key` that it was stored with: a digest of all that made it."""
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(path) as stored:
        if stored[_KEY] == key:
            return {name: stored[name] for name in stored if name != _KEY}
    return None


def store(path: Path, key: str, arrays: Arrays) -> Arrays:
    # A workdir that is read-only or full can still be analysed into another folder.
    with suppress(OSError):
        write_arrays(path, {**arrays, _KEY: key})
    return arrays


def cached(path: Path, key: str, compute: Callable[[], Arrays]) -> Arrays:
    return load(path, key) or store(path, key, compute())
