"""Running a network over any number of images."""

from typing import Any

import jax
import numpy as np
from flax import linen as nn

from latent_ood.devices import is_traced, use_jax
from latent_ood.kernels.rows import zero_padded
from latent_ood.models.contract import Variables, infer

_apply = jax.jit(infer, static_argnames="network")


def batch_size(pixels: int) -> int:
    size = int(np.clip(2**17 // pixels, 8, 64))  # stays in a CPU's cache
    return size if use_jax().default_backend() == "cpu" else 16 * size


def round_size(pixels: int) -> int:
    """How many images of that many pixels give every device one batch."""
    return batch_size(pixels) * jax.local_device_count()


def run_batches(network: nn.Module, variables: Variables, inputs: Any) -> Any:
    """Deals batches of one shape to all devices in turn, and joins their outputs. Traced inputs are one batch."""
    use_jax()
    if is_traced(inputs):
        return _apply(network, variables, inputs)
    size = batch_size(inputs.shape[1] * inputs.shape[2]) if len(inputs) != 1 else 1
    starts = range(0, max(len(inputs), 1), size)
    copies = [jax.device_put(variables, device) for device in jax.local_devices()[: len(starts)]]
    outputs: list[Any] = []
    for turn, start in enumerate(starts):
        batch = zero_padded(inputs[start : start + size], size, inputs.dtype)
        outputs.append(_apply(network, copies[turn % len(copies)], batch))
        if turn >= 2 * len(copies):  # bounds the work, and so the memory, queued on each device
            outputs[turn - 2 * len(copies)] = jax.device_get(outputs[turn - 2 * len(copies)])
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(inputs)], *outputs)
