"""Running a trained network over any number of images."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from jax import Array

from latent_ood.models.layers import Outputs


@dataclass(frozen=True)
class Embedding:
    """What a network makes of some images, a row each."""

    features: np.ndarray  # the latent
    logits: np.ndarray
    layers: dict[str, np.ndarray] = field(default_factory=dict)  # each stage's output, averaged over space


@partial(jax.jit, static_argnames="model")
def _apply(model: nn.Module, variables: dict[str, Any], images: Array) -> Any:
    # A GPU's default TF32 would blur the distances between close neighbours.
    with jax.default_matmul_precision("highest"):
        return model.apply(variables, images)


def embed(model: nn.Module, variables: dict[str, Any], images: np.ndarray) -> Embedding:
    """Deals batches of one shape to all devices in turn."""
    size = 32 if jax.default_backend() == "cpu" else 512  # on a CPU, few enough to stay in cache
    copies = [jax.device_put(variables, device) for device in jax.local_devices()]
    outputs: list[Outputs] = []
    for turn, start in enumerate(range(0, max(len(images), 1), size)):
        batch = np.zeros((size, *images.shape[1:]), images.dtype)
        batch[: len(images) - start] = images[start : start + size]
        outputs.append(_apply(model, copies[turn % len(copies)], batch))
        if turn >= 2 * len(copies):  # bounds the work, and so the memory, queued on each device
            outputs[turn - 2 * len(copies)] = jax.device_get(outputs[turn - 2 * len(copies)])
    return Embedding(*jax.tree.map(lambda *parts: np.concatenate(parts)[: len(images)], *outputs))
