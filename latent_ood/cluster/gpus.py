"""Which NVIDIA GPUs a process sees, and which of them are its own."""

import ctypes
from collections.abc import Sequence


def visible() -> list[str]:
    """Their UUIDs, in the order of JAX's device numbers. Empty without a driver or a GPU.

    The driver applies CUDA_VISIBLE_DEVICES and a container's limits. Asking JAX instead would open every GPU for good.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device, uuid, uuids = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16), []
    # Each call returns 0 if it succeeds. Only the second version of the last tells the parts of a MIG card apart.
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    for number in range(count.value):
        if driver.cuDeviceGet(ctypes.byref(device), number) or driver.cuDeviceGetUuid_v2(uuid, device):
            return []
        uuids.append(uuid.raw.hex())
    return uuids


def rivals(seen: Sequence[Sequence[str]], rank: int) -> list[int]:
    """The processes that see the same GPUs as `rank`, itself included. A UUID is of one machine, so they share that."""
    return [other for other, uuids in enumerate(seen) if set(uuids) == set(seen[rank])]


def share(seen: Sequence[Sequence[str]], rank: int) -> list[int]:
    """The device numbers for `rank`, given what each process sees.

    The GPUs are dealt out to the rivals in turn, and dealt again if that leaves a process without one.
    """
    group = rivals(seen, rank)
    deck = seen[group[0]]  # each may see them in another order
    turns = range(group.index(rank), max(len(deck), len(group)), len(group))
    return sorted(seen[rank].index(deck[turn % len(deck)]) for turn in turns)
