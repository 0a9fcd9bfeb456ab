"""A process that joins others and prints what it got: member.py WORKDIR [COORDINATOR SIZE RANK].

A stand-in for NVIDIA's driver shows it the GPUs that FAKE_GPUS names, one letter each.
"""

import ctypes
import json
import os
import socket
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
from jax._src import distributed, xla_bridge

from latent_ood import cluster


def fake_driver(names, status=0):
    """Real C function pointers, so that the arguments pass through ctypes as they would to the driver."""
    number, pointer = ctypes.c_int, ctypes.POINTER(ctypes.c_int)

    def put(target, value):
        target[0] = value
        return 0

    def uuid(target, handle):
        ctypes.memmove(target, names[handle - 100].encode().rjust(16, b"\0"), 16)
        return 0

    return SimpleNamespace(
        cuInit=ctypes.CFUNCTYPE(number, ctypes.c_uint)(lambda flags: status),
        cuDeviceGetCount=ctypes.CFUNCTYPE(number, pointer)(lambda count: put(count, len(names))),
        cuDeviceGet=ctypes.CFUNCTYPE(number, pointer, number)(lambda handle, index: put(handle, 100 + index)),
        cuDeviceGetUuid_v2=ctypes.CFUNCTYPE(number, ctypes.c_void_p, number)(uuid),
    )


def listening_hosts(port):
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        path = Path("/proc/net", table)
        for row in path.read_text().splitlines()[1:] if path.exists() else []:
            _, local, _, state, *_ = row.split()
            if state == "0A" and int(local[-4:], 16) == port:
                words = (int(local[i : i + 8], 16).to_bytes(4, sys.byteorder) for i in range(0, len(local) - 5, 8))
                yield socket.inet_ntop(family, b"".join(words)).removeprefix("::ffff:")


def main(workdir, coordinator=None, *numbers):
    opened, load = [], ctypes.CDLL
    driver = fake_driver(os.environ.get("FAKE_GPUS", ""))
    # What JAX would pass to the CUDA plugin, at the moment when it opens its devices.
    xla_bridge.register_backend_factory(
        "spy", lambda: opened.append(xla_bridge._options_from_jax_configs("cuda")), priority=-1, fail_quietly=True
    )
    with (
        mock.patch("ctypes.CDLL", lambda name, *a, **k: driver if name == "libcuda.so.1" else load(name, *a, **k)),
        cluster.joined(coordinator, *(map(int, numbers) if numbers else (None, None)), 60, Path(workdir)) as group,
    ):
        port = int(distributed.global_state.coordinator_address.rpartition(":")[2])
        found = {"rank": group.rank, "size": jax.process_count(), "gpus": opened[0].get("visible_devices")}
        sys.stdout.write(json.dumps(found | {"listening": sorted(set(listening_hosts(port)))}) + "\n")


if __name__ == "__main__":
    os.environ.pop("JAX_PLATFORMS", None)
    jax.config.update("jax_platforms", None)  # or JAX would skip the spy
    main(*sys.argv[1:])
