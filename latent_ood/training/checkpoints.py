"""One seed's Orbax checkpoints: a folder each, named by the number of finished epochs."""

import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np

from latent_ood.errors import InputError
from latent_ood.training.step import State

_KEPT = 2


def saved_epochs(folder: Path) -> list[int]:
    """Ascending. Orbax renames a checkpoint into place when it is whole, so a partial one is never listed."""
    finished = (marker.parent.name for marker in folder.glob("*/_METADATA"))
    return sorted(int(name) for name in finished if name.isdigit())


def save(folder: Path, epoch: int, state: State) -> None:
    import orbax.checkpoint as ocp

    # Optax's state is stored as bare leaves, so that a change to its classes cannot lock a workdir.
    tree = state._replace(optimizer=jax.tree.leaves(state.optimizer))._asdict()
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(folder.resolve() / str(epoch), tree, force=True)
    for old in saved_epochs(folder)[:-_KEPT]:
        shutil.rmtree(folder / str(old))


def restore(folder: Path, epoch: int, like: State) -> State:
    """`like` gives the structure and shapes to expect."""
    state = State(**_read(folder, epoch))
    leaves, expected = jax.tree.leaves(state), jax.tree.leaves(like)
    if [leaf.shape for leaf in leaves] != [leaf.shape for leaf in expected]:
        raise InputError(f"checkpoint {folder / str(epoch)} is of another network than this workdir's")
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def restore_variables(folder: Path, epoch: int) -> dict[str, Any]:
    return _read(folder, epoch)["variables"]


def _read(folder: Path, epoch: int) -> dict[str, Any]:
    import orbax.checkpoint as ocp

    path = folder.resolve() / str(epoch)
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            return jax.tree.map(np.asarray, checkpointer.restore(path))
    except Exception as error:  # Orbax and TensorStore report damage with many types, some a bare Exception
        raise InputError(f"checkpoint {path} is damaged; delete it and run `train` again") from error
