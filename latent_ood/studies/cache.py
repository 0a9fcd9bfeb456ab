"""Embeddings kept on disk, so that another analysis of the same seeds takes seconds."""

import hashlib
import zipfile
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np

from latent_ood.files import replacing
from latent_ood.models.embedding import Embedding
from latent_ood.trained import TrainedModel


def digest(*arrays: np.ndarray) -> str:
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(np.ascontiguousarray(array).data)
    return hasher.hexdigest()


def cached_embedding(path: Path, model: TrainedModel, images: np.ndarray, images_digest: str) -> Embedding:
    """Features and logits. An entry counts only for the very weights and pixels that made it."""
    key = images_digest + digest(*jax.tree.leaves(model.variables))
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(path) as stored:
        if stored["key"] == key:
            return Embedding(stored["features"], stored["logits"])
    embedding = model.embed(images)
    # A workdir that is read-only or full can still be analysed into another folder.
    with suppress(OSError), replacing(path) as partial:
        np.savez(partial, key=key, features=embedding.features, logits=embedding.logits)
    return embedding
