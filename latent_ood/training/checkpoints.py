"""One seed's Orbax checkpoints: a folder each, named by the number of finished epochs."""

import logging
import re
import shutil
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from tqdm import tqdm

from latent_ood.errors import InputError
from latent_ood.files import write_text
from latent_ood.training.step import State

_KEPT = 2
_CHECKSUM = "checksum"


def saved_epochs(folder: Path) -> list[int]:
    """Ascending. A checkpoint is renamed into place when it is whole, so a partial one is never listed."""
    return sorted(int(path.name) for path in folder.glob("*/") if re.fullmatch("[1-9][0-9]*", path.name))


def newest(folder: Path) -> tuple[int, State | None]:
    """The last checkpoint that reads back whole, after its epoch or 0. Newer ones are set aside, and named."""
    for epoch in reversed(saved_epochs(folder)):
        try:
            return epoch, read(folder, epoch)
        except InputError:
            shutil.rmtree(aside := folder / f"{epoch}.damaged", ignore_errors=True)
            (folder / str(epoch)).rename(aside)
            before = max(saved_epochs(folder), default=0)
            tqdm.write(f"checkpoint {folder / str(epoch)} is damaged; going back to epoch {before}")
    return 0, None


def save(folder: Path, epoch: int, state: State) -> None:
    # Optax's state is stored as bare leaves, so that a change to its classes cannot lock a workdir.
    tree = state._replace(optimizer=jax.tree.leaves(state.optimizer))._asdict()
    partial = folder.resolve() / ".partial"
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        with _checkpointer() as checkpointer:
            checkpointer.save(partial / "new", tree)
        write_text(partial / "new" / _CHECKSUM, _checksum(tree))
        if (folder / str(epoch)).exists():
            (folder / str(epoch)).rename(partial / "same")
        (partial / "new").rename(folder / str(epoch))
        for old in saved_epochs(folder)[:-_KEPT]:
            (folder / str(old)).rename(partial / str(old))  # in one step, or a half-deleted one would look damaged
    except (ValueError, OSError) as error:  # TensorStore reports a full disk as a ValueError, at length
        cause = next((text for text in ("No space left on device", "File too large") if text in str(error)), error)
        raise InputError(f"cannot write a checkpoint in {folder}: {cause}. Earlier ones are kept") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


class BackgroundSaver:
    """Saves several seeds' states in a thread, one epoch at a time, so that the devices need not wait for the disk."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def start(self, epoch: int, states: Sequence[State]) -> None:
        def save_all() -> None:
            for folder, state in zip(self._folders, states, strict=True):
                save(folder, epoch, state)

        self._wait()
        self._writing = self._thread.submit(save_all)

    def raise_if_failed(self) -> None:
        if self._writing is not None and self._writing.done():
            self._wait()

    def close(self) -> None:
        self._thread.shutdown()
        self._wait()

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()


def shaped_like(stored: State, like: State, folder: Path) -> State:
    leaves = jax.tree.leaves(stored)
    if [leaf.shape for leaf in leaves] != [leaf.shape for leaf in jax.tree.leaves(like)]:
        raise InputError(f"the checkpoint in {folder} is of another network or optimizer than the config's")
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


@contextmanager
def _checkpointer() -> Iterator[Any]:
    """One that acts as if its process were alone, and whose failures are ours to report."""
    import orbax.checkpoint as ocp

    # Each process owns its seeds. Orbax would wait for the others, and write NumPy arrays on process 0 only.
    alone = mock.patch.multiple(jax, process_index=lambda *_: 0, process_count=lambda *_: 1)
    log = logging.getLogger("absl")
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        with alone if jax.process_count() > 1 else nullcontext(), ocp.PyTreeCheckpointer() as checkpointer:
            yield checkpointer
    finally:
        log.setLevel(level)


def _checksum(tree: Any) -> str:
    total = 0
    for leaf in jax.tree.leaves(tree):
        total = zlib.crc32(np.ascontiguousarray(leaf).data, total)
    return f"{total:08x}"


def read(folder: Path, epoch: int) -> State:
    """Its optimizer is a list of leaves."""
    path = folder.resolve() / str(epoch)
    try:
        with _checkpointer() as checkpointer:
            tree = jax.tree.map(np.asarray, checkpointer.restore(path))
        # Format 1 has no checksum.
        if (path / _CHECKSUM).exists() and (path / _CHECKSUM).read_text() != _checksum(tree):
            raise ValueError("the checksum differs")
        return State(**tree)
    except Exception as error:  # Orbax and TensorStore report damage with many types, some a bare Exception
        # Trouble with the machine must not cost a sound checkpoint.
        if isinstance(error, ImportError | MemoryError | OSError) and not isinstance(error, FileNotFoundError):
            raise
        if re.match("RESOURCE_EXHAUSTED|PERMISSION_DENIED|UNAVAILABLE", str(error)):
            raise OSError(f"cannot read checkpoint {path}: {str(error)[:200]}") from error
        raise InputError(f"checkpoint {path} is damaged; run `train` to go on from the one before") from error
