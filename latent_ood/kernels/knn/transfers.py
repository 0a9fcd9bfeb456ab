"""Bringing arrays to the devices that search them. Every device gets the reference, and a share of the queries."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from latent_ood.devices import is_jax, is_traced, placed_like
from latent_ood.kernels.knn import device
from latent_ood.kernels.knn.products import plan_for
from latent_ood.kernels.knn.select import merged
from latent_ood.kernels.rows import blocks, is_mapped

_MOST_MAPPED_BYTES = 2**26  # on each device that states no limit, as a CPU


def _on_each(devices: Sequence[Any]) -> Any:
    return jax.NamedSharding(jax.sharding.Mesh(np.array(devices), "queries"), jax.P())


def search_device_arrays(
    queries: Any, rows: Any, ranks: int | tuple[int, ...], block_size: int | None, devices: Sequence[Any], checks: bool
) -> tuple[Array, Array]:
    """For arguments of which one at least is JAX's. With no `devices`, it runs where they are."""
    program = device.checked_distances if checks else device.search
    homes = {each for x in (queries, rows) if is_jax(x) and not is_traced(x) for each in x.devices()}
    plan = plan_for(next(iter(devices or homes or jax.local_devices())), rows.shape, block_size)
    if not devices or (len(homes) == 1 and homes == set(devices)):
        return program(queries, rows, ranks, plan)
    found, home = program(*jax.device_put((queries, rows), _on_each(devices)), ranks, plan), is_jax(queries)
    return jax.tree.map(lambda x: placed_like(x, queries if home else rows, by_rows=home and x.ndim > 0), found)


class HostRowsOnDevices:
    """A reference in the host's memory. It stays on the devices if it fits, and otherwise passes through in parts."""

    def __init__(self, rows: np.ndarray, block_size: int | None, devices: Sequence[Any]) -> None:
        self._rows, self._plan, self._place = rows, plan_for(devices[0], rows.shape, block_size), _on_each(devices)
        limit = min((each.memory_stats() or {}).get("bytes_limit", 0) for each in devices)
        room = limit // 2 or (_MOST_MAPPED_BYTES if is_mapped(rows) else rows.nbytes)
        self._parts, self._kept = blocks(len(rows), max(1, room // rows[0].nbytes)), None

    def __call__(self, queries: np.ndarray, ranks: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        padded = np.pad(queries, ((0, _rounded_up(len(queries)) - len(queries)), (0, 0)), "edge")
        # Products are in float32 in any case, but rows must not lose digits before they are subtracted.
        with jax.enable_x64(np.result_type(queries, self._rows) == np.float64), jax.core.eval_context():
            points = jax.device_put(padded, self._place)
            if len(self._parts) > 1:
                found = self._search_in_parts(points, ranks)
            else:
                self._kept = jax.device_put(self._rows, self._place) if self._kept is None else self._kept
                found = device.search(points, self._kept, ranks, self._plan)
        distances, nearest = (np.asarray(x)[: len(queries)] for x in found)
        return distances, nearest

    def _search_in_parts(self, points: Array, ranks: tuple[int, ...]) -> tuple[Array, Array]:
        best: Any = None
        for part in self._parts:
            every_rank = tuple(range(1, min(max(ranks), part.stop - part.start) + 1))
            rows = jax.device_put(self._rows[part], self._place)
            distances, nearest = device.search(points, rows, every_rank, self._plan)
            own = -distances, nearest + part.start
            best = jax.block_until_ready(own if best is None else merged([best, own], max(ranks)))
            del rows  # so that a device holds one part at a time
        return -best[0][:, np.array(ranks) - 1], best[1][:, np.array(ranks) - 1]


def _rounded_up(count: int) -> int:
    """So that similar counts share compiled code."""
    step = max(64, 1 << max(0, count.bit_length() - 3))
    return -(-count // step) * step
