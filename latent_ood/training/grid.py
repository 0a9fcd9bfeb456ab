"""The seed axis: `pmap` over devices, and `vmap` over the seeds that share one."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from latent_ood.kernels.compiling import WITH_CUBLAS

Tree = TypeVar("Tree")

# A step is hundreds of short kernels. As one CUDA graph they start without the host, and independent ones overlap.
CUDA_GRAPH = WITH_CUBLAS | {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONVOLUTION",
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
}
CPU_STEP = {
    "xla_cpu_prefer_vector_width": 512,
    # XLA would end the process when one device of a pair waits a minute, as it does after Ctrl-Z.
    "xla_cpu_collective_call_terminate_timeout_seconds": 2**30,
    "xla_cpu_collective_call_warn_stuck_seconds": 2**29,
}
# To share a loop among threads only costs time where no core is free, or the loop is as short as a tile's.
UNSHARED_LOOPS = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


def waves(seeds: Sequence[int], seeds_per_device: int) -> list[list[int]]:
    """Splits seeds into the groups that run at the same time."""
    size = jax.local_device_count() * seeds_per_device
    return [list(seeds[start : start + size]) for start in range(0, len(seeds), size)]


class SeedGrid:
    """Places for `count` seeds side by side. A stacked tree has the leading axes [devices, seeds on each].

    With `copies`, each seed has that many places in a row.
    """

    def __init__(self, count: int, copies: int = 1) -> None:
        self.count, self.copies, self.per_device = count, copies, math.ceil(count * copies / jax.local_device_count())
        self.devices = jax.local_devices()[: math.ceil(count * copies / self.per_device)]

    def stack(self, trees: Sequence[Tree]) -> Tree:
        shape = len(self.devices), self.per_device
        # Spare places repeat the last seed, and are dropped on the way back.
        filled = [trees[min(place // self.copies, len(trees) - 1)] for place in range(math.prod(shape))]
        return self.place(jax.tree.map(lambda *xs: np.stack(xs).reshape(*shape, *xs[0].shape), *filled))

    def unstack(self, stacked: Tree) -> list[Tree]:
        """Each seed's part, on the host."""
        flat = jax.tree.map(lambda x: x.reshape(math.prod(x.shape[:2]), *x.shape[2:]), jax.device_get(stacked))
        # Copies: a view of a CPU device's buffer would keep that from being donated.
        return [jax.tree.map(lambda x, i=i: np.array(x[i * self.copies]), flat) for i in range(self.count)]

    def to_each(self, tree: Tree) -> Tree:
        """What a device's seeds share."""
        return jax.tree.map(lambda x: np.broadcast_to(x, (len(self.devices), *np.shape(x))), tree)

    def place(self, tree: Tree) -> Tree:
        return jax.pmap(lambda tree: tree, devices=self.devices)(tree)

    def map(
        self, function: Callable[..., Any], donate: Sequence[int] = (), axis: str | None = None
    ) -> Callable[..., Any]:
        """Maps a one-seed function over the grid. Its last argument is shared by a device's seeds."""

        def on_device(*args: Any) -> Any:
            *per_seed, shared = args
            if self.per_device > 1:
                return jax.vmap(lambda *own: function(*own, shared))(*per_seed)
            # Even a vmap of one would turn every convolution into a slower, grouped one.
            return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], per_seed), shared))

        return jax.pmap(on_device, axis, devices=self.devices, donate_argnums=donate)


def with_options(options: Mapping[str, Any], mapped: Any) -> Callable[..., Any]:
    """For a function from `SeedGrid.map` whose arguments keep their shapes. `options` are XLA's."""
    compiled = None

    def call(*args: Any) -> Any:
        nonlocal compiled
        compiled = compiled or mapped.lower(*args).compile(options)
        return compiled(*args)

    return call
