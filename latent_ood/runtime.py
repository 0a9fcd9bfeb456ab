"""Process-wide JAX settings. Commands apply them; importing the library never does."""

import ctypes
import os
import platform

import platformdirs

# Each seed in training holds about 1 GB of activations.
_MAX_CPU_DEVICES = 8


def configure() -> None:
    """Turns on the compilation cache and makes a JAX device of each core. Call before any computation.

    JAX's own environment variables take precedence.
    """
    reuse_freed_memory()
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("latent_ood") / "xla"))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # A seed a core is faster than all cores on one seed: these convolutions are too small to share out.
    if jax.config.values["jax_num_cpu_devices"] < 0 and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        jax.config.update("jax_num_cpu_devices", min(usable_cores(), _MAX_CPU_DEVICES))


def reuse_freed_memory() -> None:
    """Stops glibc from returning large blocks to the system, which would zero them again at every CPU step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # from malloc.h
        for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
