"""What this machine has and can do. Packages are found without importing them."""

import math
import platform
import re
import sys
import timeit
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

# Where a package is not imported by its own name.
_MODULES = {"faiss-cpu": "faiss", "orbax-checkpoint": "orbax", "pillow": "PIL", "scikit-learn": "sklearn"}
_REPORTED = ("jax", "numpy", "faiss-cpu", "torch", "pytorch-ood", "keras", "tensorflow")


def missing(packages: Iterable[str]) -> list[str]:
    return [name for name in packages if find_spec(_MODULES.get(name, name.replace("-", "_"))) is None]


def _versions(packages: Iterable[str]) -> dict[str, str]:
    """Of those that are installed."""
    return {name: found.version for name in packages for found in metadata.distributions(name=name)}


def require_one_cudnn() -> None:
    """Both write the same files, so one of JAX and PyTorch would load a cuDNN for the wrong CUDA."""
    if len(found := _versions(("nvidia-cudnn-cu12", "nvidia-cudnn-cu13"))) > 1:
        raise SystemExit(
            f"{' and '.join(found)} are installed over one another. Make a new environment, with:\n"
            '    pip install ".[cuda13,benchmark]" torch timm "pytorch-ood==0.4.*"'
        )


def product_gflops(xp: ModuleType, size: int, dtype: str, **options: str) -> int:
    """The limit: the best of a few large matrix products, by NumPy or `jax.numpy`."""
    left, right = (xp.ones((size, size), dtype) for _ in range(2))
    seconds = timeit.repeat(lambda: float(xp.matmul(left, right, **options)[0, 0]), repeat=6, number=1)
    return math.ceil(2 * size**3 / min(seconds) / 1e9)


def host(small: bool) -> dict[str, str | int]:
    import numpy as np

    from latent_ood.parallel import usable_cores

    facts = {"processor": platform.machine(), "cores": usable_cores(), "python": platform.python_version()}
    with suppress(OSError, TypeError):
        facts["processor"] = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    return facts | _versions(_REPORTED) | {"gflops": product_gflops(np, 256 if small else 3072, "float32")}


def memory_mb(field: str, process: int | str = "self") -> float:
    """A field of a live process's status in Linux's /proc; otherwise NaN."""
    with suppress(OSError, TypeError):
        return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1]) / 1024
    return math.nan


def card_peak_mb() -> float:
    """The most that this process has held on a GPU, inputs included; 0 if it used none."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**20
    if jax := sys.modules.get("jax"):
        return sum((x.memory_stats() or {}).get("peak_bytes_in_use", 0) for x in jax.local_devices()) / 2**20
    return 0
