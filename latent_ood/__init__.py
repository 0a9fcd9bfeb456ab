"""Out-of-distribution detection in a classifier's latent space."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from latent_ood.detectors.detector import fit_detector
    from latent_ood.errors import InputError
    from latent_ood.kernels.knn import kth_neighbor_distance
    from latent_ood.metrics import henze_penrose
    from latent_ood.trained import load_model

__version__ = "0.1.0"
__all__ = ["InputError", "fit_detector", "henze_penrose", "kth_neighbor_distance", "load_model"]

# Resolved on first use, so that a command's `--help` does not wait for JAX.
_HOMES = {
    "InputError": "errors",
    "fit_detector": "detectors.detector",
    "henze_penrose": "metrics",
    "kth_neighbor_distance": "kernels.knn",
    "load_model": "trained",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
