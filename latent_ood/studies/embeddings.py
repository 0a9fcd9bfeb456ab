"""Each seed's embeddings of a study's image sets, computed once."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from latent_ood.detectors import find_method, parse_method
from latent_ood.detectors.scoring import fit_state
from latent_ood.devices import accelerators
from latent_ood.embedding import Embedding, Head
from latent_ood.errors import InputError
from latent_ood.kernels.arrays import full_precision
from latent_ood.studies.cache import cached, digest
from latent_ood.trained.model import TrainedModel


class Images(NamedTuple):
    key: str  # changes when they do
    make: Callable[[], np.ndarray]

    @classmethod
    def of(cls, images: np.ndarray) -> "Images":
        return cls(digest(images), lambda: images)


def embed_sets(model: TrainedModel, sets: Mapping[str, Images], folder: Path) -> dict[str, Embedding]:
    def compute(images: Images) -> dict[str, np.ndarray]:
        return model.embed(images.make(), value_range=(-1, 1)).matrices()

    weights, embeddings = digest(*jax.tree.leaves(model.variables)), {}
    for name, images in sets.items():
        # A user's folder names a set, and need not suit this file system.
        stem = name if re.fullmatch(r"[a-z0-9_]{1,60}", name) else hashlib.sha256(ascii(name).encode()).hexdigest()[:16]
        arrays = cached(folder / f"{stem}.npz", f"{images.key}-{weights}", partial(compute, images))
        embeddings[name] = Embedding(arrays.pop("features"), arrays.pop("logits"), arrays, head=model.head)
    return embeddings


def for_scoring(embedding: Embedding) -> Embedding:
    """On an accelerator if there is one, so that every fit and search of it runs there, whatever its size."""
    devices = accelerators()
    return jax.device_put(embedding, devices[0]) if devices else embedding


def fitted_scores(method: str, options: dict[str, Any], reference: Embedding, *sets: Embedding) -> list[np.ndarray]:
    state = fit_state(method, reference, **options)
    with full_precision(reference.features):
        return [np.asarray(find_method(method).score(state, each)) for each in sets]


def diverged(embeddings: Iterable[Embedding], which: str, notes: list[str]) -> bool:
    """If it has, says so at once and in `notes`."""
    if all(np.isfinite(matrix).all() for each in embeddings for matrix in each.matrices().values()):
        return False
    notes.append(f"{which} diverged, and is left out of every figure.")
    tqdm.write(notes[-1])
    return True


def require_any(results: Any) -> None:
    if not results:
        raise InputError("every seed diverged; lower train.learning_rate, in a new workdir")


def rehearse(text: str, outputs: Any, count: int, head: str, parsed: tuple[str, dict[str, Any]] | None = None) -> None:
    """Fits a detector on random rows in the shapes of a network's `outputs`, to fail now and not after training."""

    def rows(shaped: Any, count: int = count) -> np.ndarray:
        return np.random.default_rng(0).random((count, shaped.shape[1]), np.float32)

    features, logits, layers = jax.tree.map(rows, tuple(outputs))
    linear = Head(rows(logits, features.shape[1]), logits[0]) if head == "linear" else None
    name, options = parsed or parse_method(text)
    try:
        fit_state(name, Embedding(features, logits, layers, np.arange(count) % logits.shape[1], head=linear), **options)
    except InputError as error:
        raise InputError(f"{text} does not suit this network: {error}") from error
