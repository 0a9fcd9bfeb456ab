"""The one door to `jax.distributed`."""

import json
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import FrameType

from latent_ood.cluster import gpus, launchers, rendezvous
from latent_ood.cluster.group import Cluster
from latent_ood.cluster.launchers import Launch
from latent_ood.errors import InputError, Stopped


@contextmanager
def joined(
    coordinator: str | None, size: int | None, rank: int | None, heartbeat: int, shared_folder: Path
) -> Iterator[Cluster]:
    """Under `srun` or `mpirun`, whatever is not given is found. Otherwise, with nothing given, this runs alone."""
    launch = launchers.detect(os.environ)
    if launch is None:
        if (coordinator, size, rank) == (None, None, None):
            yield Cluster()
            return
        if coordinator is None or size is None or rank is None:
            raise InputError("without srun or mpirun, give --coordinator, --num-processes and --process-id")
        launch = Launch(rank, size)
    launch = launch._replace(rank=launch.rank if rank is None else rank, size=launch.size if size is None else size)
    if not 0 <= launch.rank < launch.size:
        raise InputError(f"--process-id must be at least 0 and below --num-processes, {launch.size}, not {launch.rank}")
    if heartbeat < 1:
        raise InputError(f"--heartbeat must be at least 1, not {heartbeat}")
    import jax

    cluster = _connect(launch, coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS"), heartbeat, shared_folder)
    signal.signal(signal.SIGTERM, _stop)  # JAX's handler only takes note, and none would end process 0 too soon
    _take_own_gpus(cluster)
    jax.local_devices()  # opening them waits for every process, so do it before any is busy with its data
    leaving = threading.Event()
    watcher = threading.Thread(target=cluster.watch, args=(heartbeat, leaving), daemon=True)
    watcher.start()
    try:
        yield cluster
    finally:
        leaving.set()
        watcher.join()
        jax.distributed.shutdown()


def _connect(launch: Launch, coordinator: str | None, heartbeat: int, shared_folder: Path) -> Cluster:
    import jax
    from jax._src.distributed import global_state  # its store of keys has no public name

    jax.config.update("jax_cpu_collectives_implementation", None)  # nothing passes between seeds, so open no more ports
    patience = max(5 * heartbeat, 60)
    found = nullcontext(coordinator) if coordinator else rendezvous.coordinator_address(launch, shared_folder, patience)
    with found as address:
        if not address.rpartition(":")[2].isdecimal() or ":" not in address:
            raise InputError(f"the coordinator must be HOST:PORT, not {address}")
        try:
            jax.distributed.initialize(
                address,
                launch.size,
                launch.rank,
                # JAX's own needs mpi4py under Open MPI 5, and takes the GPU of the local rank, visible or not.
                cluster_detection_method="deactivate",
                coordinator_bind_address=address if address.startswith(("127.", "localhost:", "[::1]")) else None,
                initialization_timeout=patience,
                heartbeat_timeout_seconds=3 * heartbeat,
            )
        except (ValueError, RuntimeError) as error:
            raise InputError(f"cannot join the other processes: {error}") from error
    return Cluster(launch.rank, launch.size, global_state.client)


def _take_own_gpus(cluster: Cluster) -> None:
    """Must come before JAX opens its devices. A process with JAX_LOCAL_DEVICE_IDS has chosen, and takes no part."""
    import jax

    own = [] if os.environ.get("JAX_LOCAL_DEVICE_IDS") else gpus.visible()
    seen = [json.loads(text) for text in cluster.gather("gpus", json.dumps(own))]
    if not own:
        return
    jax.config.update("jax_cuda_visible_devices", ",".join(map(str, gpus.share(seen, cluster.rank))))
    rivals = gpus.rivals(seen, cluster.rank)
    if len(rivals) > len(own) and cluster.rank == rivals[0]:
        warnings.warn(f"{len(rivals)} processes see {len(own)} GPU(s), so some share one and its memory", stacklevel=1)


def _stop(number: int, frame: FrameType | None) -> None:
    raise Stopped(number)
