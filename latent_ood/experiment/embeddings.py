"""Every seed's embeddings of a study's image sets, by the mapping that trained the seeds."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import linen as nn

from latent_ood.devices import accelerators
from latent_ood.embedding import PERTURBED, Embedding
from latent_ood.experiment import cache
from latent_ood.kernels.rows import zero_padded
from latent_ood.models.contract import Outputs, Variables, infer
from latent_ood.models.inference import batch_size, run_batches
from latent_ood.trained.model import TrainedModel, View
from latent_ood.training.grid import SeedGrid


class Inputs(NamedTuple):
    key: str  # changes when they do
    views: Callable[[], Iterable[View]]


def embed_wave(
    models: Sequence[TrainedModel], folders: Sequence[Path], sets: Mapping[str, Inputs]
) -> list[dict[str, Embedding]]:
    """For seeds of one network, each with its cache folder. On an accelerator, a seed's arrays lie on its device."""
    grid, apply = _mapped(models[0].network, len(models))
    weights = [cache.digest(*jax.tree.leaves(model.variables)) for model in models]

    @lru_cache(1)
    def variables() -> Variables:
        """They go to the devices only if some set is not in the cache."""
        return grid.stack([model.variables for model in models])

    def run(inputs: np.ndarray) -> list[Outputs]:
        if len(models) == 1 and not accelerators():  # a lone seed takes every core
            return [run_batches(models[0].network, models[0].variables, inputs)]
        return _run_seeds(grid, partial(apply, variables()), inputs)

    def compute(inputs: Inputs) -> list[cache.Arrays]:
        views = [(view.frozen_layers, run(view.inputs)) for view in inputs.views()]
        return [
            model.averaged([(frozen, outputs[place]) for frozen, outputs in views]).matrices()
            for place, model in enumerate(models)
        ]

    found: list[dict[str, Embedding]] = [{} for _ in models]
    for name, inputs in sets.items():
        entries = [(folder / _file_name(name), f"{inputs.key}-{x}") for folder, x in zip(folders, weights, strict=True)]
        stored: list[Any] = [cache.load(*entry) for entry in entries]
        if None in stored:
            stored = [cache.store(*entry, arrays) for entry, arrays in zip(entries, compute(inputs), strict=True)]
        for place, arrays in enumerate(stored):
            arrays = jax.device_put(arrays, grid.device_of(place)) if accelerators() else arrays
            found[place][name] = Embedding(arrays.pop("features"), arrays.pop("logits"), arrays)
    return found


def add_perturbed(
    found: Sequence[Mapping[str, Embedding]],
    models: Sequence[TrainedModel],
    folders: Sequence[Path],
    sets: Mapping[str, Inputs],
) -> None:
    """Gives each seed's records their layer `PERTURBED`. These views are of the images themselves, with no cut."""
    perturbed = embed_wave([model.perturbing for model in models], [folder / PERTURBED for folder in folders], sets)
    for records, others in zip(found, perturbed, strict=True):
        for name, other in others.items():
            records[name].layers[PERTURBED] = other.features


@lru_cache(2)  # a full wave, and the last
def _mapped(network: nn.Module, count: int) -> tuple[SeedGrid, Callable[..., Outputs]]:
    grid = SeedGrid(count)
    return grid, grid.map(partial(infer, network))


def _run_seeds(grid: SeedGrid, apply: Callable[[np.ndarray], Outputs], inputs: np.ndarray) -> list[Outputs]:
    size, batches = max(8, batch_size(inputs.shape[1] * inputs.shape[2]) // grid.per_device), list[Outputs]()
    for start in range(0, len(inputs), size):
        batches.append(apply(grid.to_each(zero_padded(inputs[start : start + size], size, inputs.dtype))))
        batches[-3:-2] = jax.device_get(batches[-3:-2])  # bounds the work, and so the memory, queued on each device
    return grid.unstack(jax.tree.map(lambda *parts: np.concatenate(parts, axis=2)[:, :, : len(inputs)], *batches))


def _file_name(name: str) -> str:
    """A user's folder names a set, and need not suit this file system."""
    stem = name if re.fullmatch(r"[a-z0-9_]{1,60}", name) else hashlib.sha256(ascii(name).encode()).hexdigest()[:16]
    return f"{stem}.npz"
