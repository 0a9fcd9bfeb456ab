"""Running a network over any number of images."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from jax import Array

from latent_ood.devices import is_traced, use_jax
from latent_ood.kernels.compiling import Program
from latent_ood.kernels.rows import zero_padded
from latent_ood.models.contract import Variables, infer
from latent_ood.models.layers import with_transformed_kernels
from latent_ood.models.resnet20 import ResNet20
from latent_ood.parallel import in_parallel, usable_cores

_apply = Program(infer, ("network",))
_ON_A_CORE = {
    # With a batch on every core, sharing out each of its loops as well only makes the cores wait for one another.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_prefer_vector_width": 512,  # where the processor has it
}
_GROUP_PIXELS = 2**13  # of ResNet-20's images whose activations stay near one core


@partial(jax.jit, static_argnames="network", compiler_options=_ON_A_CORE)
def _apply_on_a_core(network: nn.Module, variables: Variables, inputs: Array) -> Any:
    # Larger networks would lose more by reading their weights again. In a loop, XLA is also slow at gradients.
    if not isinstance(network, ResNet20):
        return infer(network, variables, inputs)
    count, height, width, channels = inputs.shape
    group = math.gcd(count, max(1, _GROUP_PIXELS // (height * width)))
    outputs = jax.lax.map(partial(infer, network, variables), inputs.reshape(-1, group, height, width, channels))
    return jax.tree.map(lambda x: x.reshape(count, -1), outputs)


def _is_cpu() -> bool:
    return use_jax().default_backend() == "cpu"


def batch_size(pixels: int) -> int:
    size = int(np.clip(2**17 // pixels, 8, 64))  # repays a call and the reading of the weights, and stays in cache
    return size if _is_cpu() else 16 * size


def round_size(pixels: int) -> int:
    """How many images of that many pixels give every core, or every accelerator, one batch."""
    return batch_size(pixels) * (usable_cores() if _is_cpu() else jax.local_device_count())


class Runner:
    """A network with its variables, which are made ready at the first call and kept for the next."""

    def __init__(self, network: nn.Module, variables: Variables) -> None:
        self._network, self._variables = network, variables
        self._ready: dict[Any, Variables] = {}  # by device

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self._network, self._variables)  # what lies on a device is made again

    def __call__(self, inputs: Any) -> Any:
        """Runs batches of one shape side by side, and joins their outputs. Traced inputs are one batch."""
        use_jax()
        if is_traced(inputs):
            return _apply(self._network, self._variables, inputs)
        size = batch_size(inputs.shape[1] * inputs.shape[2]) if len(inputs) != 1 else 1
        batches = [inputs[start : start + size] for start in range(0, max(len(inputs), 1), size)]
        with jax.core.eval_context():  # or an outer `jit` would trace it
            outputs = (self._on_cores if _is_cpu() else self._on_accelerators)(batches, size)
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(inputs)], *outputs)

    def _on_cores(self, batches: list[Any], size: int) -> list[Any]:
        """Threads share one device, and so one program and one copy of the weights."""
        if (device := jax.local_devices()[0]) not in self._ready:
            self._ready[device] = jax.device_put(with_transformed_kernels(self._variables), device)

        def run(batch: Any) -> Any:
            return jax.tree.map(np.asarray, _apply_on_a_core(self._network, self._ready[device], _padded(batch, size)))

        return in_parallel(run, batches)

    def _on_accelerators(self, batches: list[Any], size: int) -> list[Any]:
        devices, outputs = jax.local_devices(), list[Any]()
        for turn, batch in enumerate(batches):
            if (device := devices[turn % len(devices)]) not in self._ready:
                self._ready[device] = jax.device_put(self._variables, device)
            outputs.append(_apply(self._network, self._ready[device], _padded(batch, size)))
            if (old := turn - 2 * len(devices)) >= 0:  # bounds the work, and so the memory, queued on each device
                outputs[old] = jax.device_get(outputs[old])
        return outputs


def _padded(batch: Any, size: int) -> np.ndarray:
    return np.asarray(batch) if len(batch) == size else zero_padded(batch, size, batch.dtype)
