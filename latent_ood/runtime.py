"""Process-wide settings. Commands apply them; importing the library never does."""

import atexit
import ctypes
import gc
import os
import platform
from pathlib import Path

import platformdirs

from latent_ood.devices import share_accelerators
from latent_ood.parallel import usable_cores

# Each seed in training holds about 1 GB of activations.
_MAX_CPU_DEVICES = 8


def configure() -> None:
    """Turns on the compilation cache and makes a JAX device of each core. Call before JAX is imported.

    It goes through JAX's own environment variables, so a user's take precedence and nothing waits for the import.
    """
    reuse_freed_memory()
    share_accelerators()
    atexit.register(_skip_last_collection)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and (cache := cache_folder("xla")):  # or JAX warns at each program
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache)
    # JAX would keep XLA's autotuning results there too, and XLA fails the compilation when it cannot write one.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES", "none")
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    # A seed a core is faster than all cores on one seed: these convolutions are too small to share out.
    if "device_count" not in os.environ.get("XLA_FLAGS", ""):
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(min(usable_cores(), _MAX_CPU_DEVICES)))


def _skip_last_collection() -> None:
    """Python ends by searching every object for cycles, which takes 0.2 s after JAX. Our files are closed by then."""
    gc.freeze()


def collect_at_exit() -> None:
    """After all, since a user's code may leave a file open in a cycle, and lose what it has not flushed."""
    atexit.unregister(_skip_last_collection)


def collect_rarely() -> None:
    """For a short command that leaves no arrays in cycles. Imports make many objects, and nearly all of them last."""
    gc.set_threshold(50_000)


def cache_folder(name: str) -> Path | None:
    """One of ours in the user's cache, if it can be written."""
    folder = platformdirs.user_cache_path("latent_ood") / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK) else None


def reuse_freed_memory() -> None:
    """Stops glibc from returning large blocks to the system, which would zero them again at every CPU step.

    Call before any thread starts. One that has run leaves a second heap, whose large blocks are returned all the same.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # from malloc.h
        for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
