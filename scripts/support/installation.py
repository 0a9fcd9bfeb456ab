"""What is installed, found without importing any of it."""

from collections.abc import Iterable
from importlib import metadata
from importlib.util import find_spec

# Where a package is not imported by its own name.
_MODULES = {"faiss-cpu": "faiss", "orbax-checkpoint": "orbax", "pillow": "PIL", "scikit-learn": "sklearn"}


def missing(packages: Iterable[str]) -> list[str]:
    return [name for name in packages if find_spec(_MODULES.get(name, name.replace("-", "_"))) is None]


def versions(packages: Iterable[str]) -> dict[str, str]:
    """Of those that are installed."""
    return {name: found.version for name in packages for found in metadata.distributions(name=name)}


def require_one_cudnn() -> None:
    """Both write the same files, so one of JAX and PyTorch would load a cuDNN for the wrong CUDA."""
    if len(found := versions(("nvidia-cudnn-cu12", "nvidia-cudnn-cu13"))) > 1:
        raise SystemExit(
            f"{' and '.join(found)} are installed over one another. Make a new environment, with:\n"
            '    pip install ".[cuda13,benchmark]" torch timm "pytorch-ood==0.4.*"'
        )
