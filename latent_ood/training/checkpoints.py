"""One seed's Orbax checkpoints: a folder each, named by the number of finished epochs.

Orbax's `CheckpointManager` is no quicker, and is not used: it deletes an old checkpoint in place, skips an epoch that
exists without a word, and holds up training while it begins each seed's save.
"""

import logging
import re
import shutil
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import host_local_array_to_global_array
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
    """Writes a checkpoint with its checksum, and drops all but the newest two."""
    # Optax's state is stored as bare leaves, so that a change to its classes cannot lock a workdir.
    tree = jax.tree.map(np.asarray, state._replace(optimizer=jax.tree.leaves(state.optimizer))._asdict())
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

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def start(self, folders: Sequence[Path], epoch: int, states: Sequence[State]) -> None:
        def save_all() -> None:
            for folder, state in zip(folders, states, strict=True):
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
    """What `read` gave, in the structure of `like`, which must have the same shapes."""
    leaves = jax.tree.leaves(stored)
    if [leaf.shape for leaf in leaves] != [leaf.shape for leaf in jax.tree.leaves(like)]:
        raise InputError(f"the checkpoint in {folder} is of another network or optimizer than the config's")
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


@contextmanager
def _checkpointer() -> Iterator[Any]:
    """One that waits for no other process, as each owns its seeds, and whose failures are ours to report."""
    import orbax.checkpoint as ocp

    class OnAnyProcess(ocp.type_handlers.NumpyHandler):
        """Orbax writes NumPy's arrays on process 0 only, but on any process its own replica of JAX's."""

        async def serialize(self, values: Sequence[np.ndarray], *args: Any, **options: Any) -> Any:
            if jax.process_index() == 0:
                return await super().serialize(values, *args, **options)
            one_each = jax.sharding.Mesh([jax.local_devices(rank)[0] for rank in range(jax.process_count())], "rank")
            replicas = host_local_array_to_global_array(values, one_each, jax.P())
            writer = ocp.type_handlers.ArrayHandler(primary_host=None, replica_id=None, use_replica_parallel=False)
            return await writer.serialize(replicas, *args, **options)

    log = logging.getLogger("absl")
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        alone = ocp.options.MultiprocessingOptions(jax.process_index(), active_processes={jax.process_index()})
        registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, OnAnyProcess()))
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, type_handler_registry=registry)
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            yield checkpointer
    finally:
        log.setLevel(level)


def _checksum(tree: Any) -> str:
    total = 0
    for leaf in jax.tree.leaves(tree):
        total = zlib.crc32(leaf.tobytes(), total)
    return f"{total:08x}"


def read(folder: Path, epoch: int) -> State:
    """The state after that epoch, with its optimizer as a list of leaves. A damaged one is an `InputError`."""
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
