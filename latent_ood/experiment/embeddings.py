"""Every seed's embeddings of a study's image sets."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from latent_ood.devices import accelerators
from latent_ood.embedding import PERTURBED, Embedding
from latent_ood.experiment import cache
from latent_ood.models.inference import Runner
from latent_ood.trained.model import TrainedModel, View


class Inputs(NamedTuple):
    key: str  # changes when they do
    views: Callable[[], Iterable[View]]


def embed_wave(
    models: Sequence[TrainedModel], folders: Sequence[Path], sets: Mapping[str, Inputs]
) -> list[dict[str, Embedding]]:
    """For seeds of one network, each with its cache folder. With accelerators, each seed's arrays lie on one."""
    weights, devices = [cache.digest(*jax.tree.leaves(model.variables)) for model in models], accelerators()
    runners = [Runner(model.network, model.variables) for model in models]  # a model's own would outlive the wave

    def compute(inputs: Inputs) -> list[cache.Arrays]:
        views = [(view.frozen_layers, [run(view.inputs) for run in runners]) for view in inputs.views()]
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
            arrays = jax.device_put(arrays, devices[place % len(devices)]) if devices else arrays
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


def _file_name(name: str) -> str:
    """A user's folder names a set, and need not suit this file system."""
    stem = name if re.fullmatch(r"[a-z0-9_]{1,60}", name) else hashlib.sha256(ascii(name).encode()).hexdigest()[:16]
    return f"{stem}.npz"
