"""The one door to `jax.distributed`: finding the other processes, sharing out the GPUs, and noticing a lost one."""

import os
import re
import signal
import socket
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import NoReturn

from latent_ood.cluster import gpus, launchers
from latent_ood.cluster.group import Cluster
from latent_ood.cluster.launchers import Launch
from latent_ood.cluster.notes import Note, Notes
from latent_ood.errors import InputError, Stopped

_BEATS = 10  # in the time for which a process may be silent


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
    if (address := coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")) and not re.fullmatch(r".*:\d+", address):
        raise InputError(f"the coordinator must be HOST:PORT, not {address}")
    import jax

    # Processes may know the coordinator's host by different names, but its port is the same for all.
    job, patience = launch.job + (address or "").rpartition(":")[2], max(5 * heartbeat, 60)
    with closing(Notes(shared_folder, job, launch.rank, launch.size)) as notes:
        # Each replaces any earlier run's note before it joins, so from then on every note is this run's.
        notes.post(gpus=[] if os.environ.get("JAX_LOCAL_DEVICE_IDS") else gpus.visible())
        address = address or coordinator_address(launch, notes, patience)
        with _repeating(notes.post, 0.1):
            _connect(launch, address, heartbeat, patience)
        signal.signal(signal.SIGTERM, _stop)  # JAX's handler only takes note, and none would end process 0 too soon
        _take_own_gpus([note["gpus"] for note in notes.roll_call(patience)], launch.rank)
        jax.local_devices()  # opening them waits for every process, so do it before any is busy with its data
        try:
            with _repeating(_watchdog(notes, address), heartbeat / _BEATS):
                yield Cluster(launch.rank, launch.size, notes)
        finally:
            jax.distributed.shutdown()


def coordinator_address(launch: Launch, notes: Notes, patience: float) -> str:
    """HOST:PORT. Process 0 chooses and posts it, and the others believe it once they see its note's beat change."""
    if launch.rank == 0:
        host = "127.0.0.1" if launch.on_one_machine else socket.gethostname()
        notes.post(address=f"{host}:{os.environ.get('JAX_COORDINATOR_PORT') or _free_port()}")
        return notes.own["address"]
    first = notes.wait_for(lambda found: "address" in found[0], patience)[0]  # perhaps a killed run's

    def is_alive(found: list[Note]) -> bool:
        return "address" in found[0] and found[0] != first

    return notes.wait_for(is_alive, patience)[0]["address"]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))  # free on every interface; nothing listens
        return probe.getsockname()[1]


def _connect(launch: Launch, address: str, heartbeat: int, patience: int) -> None:
    import jax

    jax.config.update("jax_cpu_collectives_implementation", None)  # nothing passes between seeds, so open no more ports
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


def _take_own_gpus(seen: list[list[str]], rank: int) -> None:
    """Must come before JAX opens its devices. A process with JAX_LOCAL_DEVICE_IDS has chosen, and lists none."""
    import jax

    if not (own := seen[rank]):
        return
    jax.config.update("jax_cuda_visible_devices", ",".join(map(str, gpus.share(seen, rank))))
    rivals = gpus.rivals(seen, rank)
    if len(rivals) > len(own) and rank == rivals[0]:
        warnings.warn(f"{len(rivals)} processes see {len(own)} GPU(s), so some share one and its memory", stacklevel=1)


def _watchdog(notes: Notes, coordinator: str) -> Callable[[], None]:
    """To call at each beat. It ends this process when another has fallen silent, or the coordinator's port is shut."""
    host, _, port = coordinator.rpartition(":")
    last_heard, missed = dict[int, Note](), Counter[int]()

    def beat() -> None:
        with suppress(OSError):  # a process that cannot write must still notice a lost one
            notes.post()
        for rank, note in enumerate(notes.read(by_anyone=True)):  # a second job's notes hide ours, and show no loss
            missed[rank] += 1
            if note and note != last_heard.get(rank):
                last_heard[rank], missed[rank] = note, 0
            if missed[rank] > _BEATS:
                _leave_without(rank)
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=1).close()
        except ConnectionRefusedError:
            _leave_without(0)

    return beat


@contextmanager
def _repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    """Calls `action` from a thread, at that interval, until the block ends."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            with suppress(OSError):  # a passing fault of the disk or the network costs one turn
                action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _leave_without(rank: int) -> NoReturn:
    """At once, before JAX ends this process with a stack dump."""
    print(f"\nerror: process {rank} was lost; run the same command to go on", file=sys.stderr, flush=True)
    os._exit(2)


def _stop(number: int, frame: FrameType | None) -> None:
    raise Stopped(number)
