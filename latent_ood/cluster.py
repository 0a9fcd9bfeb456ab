"""The one door to `jax.distributed`. Processes share a file system, and each trains seeds of its own."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from latent_ood.errors import InputError

_FOREVER_MS = 365 * 24 * 3600 * 1000  # JAX's heartbeat ends the wait if a process is lost
_SUCCESS = "."


class Cluster(NamedTuple):
    index_here: int = 0
    size: int = 1
    client: Any = None

    @property
    def leads(self) -> bool:
        return self.index_here == 0

    def share(self, count: int) -> range:
        return range(self.index_here, count, self.size)

    @contextmanager
    def together(self, stage: str) -> Iterator[None]:
        """No process goes past the end until all have reached it. An error in one is then raised in all."""
        if self.client is None:
            yield
            return
        try:
            yield
        except (InputError, OSError, KeyboardInterrupt) as error:
            self.client.key_value_set(f"latent_ood/failed/{self.index_here}", _SUCCESS)
            self._meet(stage, str(error) or "interrupted")
            raise
        if failures := [(index, text) for index, text in enumerate(self._meet(stage, _SUCCESS)) if text != _SUCCESS]:
            raise InputError("process {} stopped: {}".format(*failures[0]))

    def others_failed(self) -> bool:
        return self.client is not None and bool(self.client.key_value_dir_get("latent_ood/failed"))

    def _meet(self, stage: str, outcome: str) -> list[str]:
        self.client.key_value_set(f"latent_ood/{stage}/{self.index_here}", outcome)
        return [self.client.blocking_key_value_get(f"latent_ood/{stage}/{i}", _FOREVER_MS) for i in range(self.size)]


def join(coordinator: str | None, size: int | None, index: int | None, timeout: int) -> Cluster:
    """Under `srun` or `mpirun`, JAX finds whatever is not given. Otherwise, with no coordinator, this runs alone."""
    launched = max(int(os.environ.get(name, 1)) for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")) > 1
    if not launched and (coordinator, size, index) == (None, None, None):
        return Cluster()
    if not launched and (coordinator is None or size is None or index is None or not 0 <= index < size):
        raise InputError("without srun or mpirun, give --coordinator, --num-processes and a --process-id below that")
    import jax
    from jax._src.distributed import global_state  # its store of keys has no public name

    jax.config.update("jax_cpu_collectives_implementation", None)  # nothing passes between seeds, so open no more ports
    local = coordinator is not None and coordinator.startswith(("127.", "localhost:", "[::1]"))
    try:
        jax.distributed.initialize(
            coordinator,
            size,
            index,
            cluster_detection_method=None if launched else "deactivate",
            coordinator_bind_address=coordinator if local else None,
            initialization_timeout=max(5 * timeout, 60),
            heartbeat_timeout_seconds=timeout,
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(f"cannot join the other processes: {error}") from error
    return Cluster(jax.process_index(), jax.process_count(), global_state.client)
