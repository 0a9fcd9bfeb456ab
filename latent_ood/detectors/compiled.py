"""A method's `fit` as one JAX program. Taken step by step, a GPU would compile each of its hundred operations alone."""

import pickle
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from latent_ood.detectors import find_method
from latent_ood.detectors.common import State
from latent_ood.embedding import Embedding, Head
from latent_ood.kernels.arrays import Array
from latent_ood.kernels.compiling import Program


def compiled_fit(method: str, reference: Embedding, options: dict[str, Any]) -> State:
    """Labels decide shapes, so a reference with others compiles again."""
    if choose := getattr(find_method(method), "chosen_by_values", None):
        options = options | choose(reference, options)
    rows = {"labels": reference.labels, "unlabelled": reference.unlabelled}
    program = _program(method, pickle.dumps((rows, list(reference.layers), options)))  # bytes compare by value
    return program(reference.features, reference.logits, list(reference.layers.values()), reference.head)


@lru_cache(64)
def _program(method: str, static: bytes) -> Callable[..., State]:
    rows, layer_names, options = pickle.loads(static)

    def fit(features: Array, logits: Array, layers: list[Array], head: Head | None) -> State:
        reference = Embedding(features, logits, dict(zip(layer_names, layers, strict=True)), head=head, **rows)
        return find_method(method).fit(reference, **options)

    return Program(fit)
