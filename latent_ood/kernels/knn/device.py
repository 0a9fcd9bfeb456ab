"""Shortlists on JAX devices. The reference is dealt to them in blocks, and stays there only if it fits."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from latent_ood.kernels.knn.proof import Shortlist
from latent_ood.kernels.knn.select import largest, merged
from latent_ood.kernels.rows import is_mapped, squared_norms, zero_padded

_QUERIES = 4096  # in one product


@partial(jax.jit, static_argnames="precision")
def add_block(
    best: tuple[Array, Array], queries: Array, block: Array, origin: Array, start: int, total: int, precision: Any
) -> tuple[Array, Array]:
    """Merges into a shortlist the block that holds rows from `start` of `total`, and then padding."""
    rows, count = block - origin, best[0].shape[1]
    half_norms = jnp.where(start + jnp.arange(len(rows)) < total, jnp.square(rows).sum(1) / 2, jnp.inf)
    scores, columns = largest(jnp.matmul(queries, rows.T, precision=precision) - half_norms, count)
    return merged(best, (scores, start + columns), count)


def _padded_size(count: int, most: int) -> int:
    """Sizes are rounded up, so that similar counts share compiled code."""
    size = -(-count // -(-count // most))
    step = max(64, 1 << max(0, size.bit_length() - 3))
    return min(most, -(-size // step) * step)


class DeviceReference:
    # The proof holds for full float32. A GPU's default, TF32, is a thousand times coarser.
    precision: Any = lax.Precision.HIGHEST

    def __init__(self, reference: np.ndarray, devices: Sequence[Any], block_size: int) -> None:
        self._reference, self._devices = reference, devices
        self._size = _padded_size(len(reference), block_size)
        self.origin = reference[:: max(1, len(reference) // 256)].mean(0)  # any central point will do
        limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in devices]
        fits = 4 * reference.size < min(limits) * len(devices) / 2 if all(limits) else not is_mapped(reference)
        self._kept = list(self._blocks()) if fits else None

    def _blocks(self) -> Iterator[tuple[Array, Array]]:
        for turn, start in enumerate(range(0, len(self._reference), self._size)):
            block, origin = self._reference[start : start + self._size], self.origin
            if block.dtype != np.float32:  # its digits must not be lost before the subtraction
                block, origin = block - origin, np.zeros(len(origin), np.float32)
            if block.dtype != np.float32 or len(block) < self._size:
                block = zero_padded(block, self._size)
            yield jax.device_put((block, origin), self._devices[turn % len(self._devices)])

    def shortlist(self, queries: np.ndarray, count: int) -> Shortlist:
        points, size = (queries - self.origin).astype(np.float32), _padded_size(len(queries), _QUERIES)
        batches = [zero_padded(points[start : start + size], size) for start in range(0, len(points), size)]
        nothing = np.full((size, count), -np.inf, np.float32), np.zeros((size, count), np.int32)
        devices = self._devices[: -(-len(self._reference) // self._size)]
        inputs = [jax.device_put(batches, device) for device in devices]
        bests = [[jax.device_put(nothing, device)] * len(batches) for device in devices]
        for turn, (block, origin) in enumerate(self._kept or self._blocks()):
            at, start = turn % len(devices), turn * self._size
            jax.block_until_ready(bests[at])  # so that a device holds two streamed blocks at most
            bests[at] = [
                add_block(best, batch, block, origin, start, len(self._reference), self.precision)
                for best, batch in zip(bests[at], inputs[at], strict=True)
            ]
        found = [[np.concatenate(part)[: len(points)] for part in zip(*best, strict=True)] for best in bests]
        best = found[0][0], found[0][1]
        for scores, rows in found[1:]:
            best = merged(best, (scores, rows), count)
        return Shortlist(*best, squared_norms(points))
