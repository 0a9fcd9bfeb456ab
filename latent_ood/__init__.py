"""Out-of-distribution detection in a classifier's latent space."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from latent_ood.api.accuracy import estimate_accuracy as estimate_accuracy
    from latent_ood.api.comparison_table import Comparison as Comparison
    from latent_ood.api.detector import Detector as Detector
    from latent_ood.api.detector import load_detector as load_detector
    from latent_ood.api.distances import henze_penrose as henze_penrose
    from latent_ood.api.distances import kth_neighbor_distance as kth_neighbor_distance
    from latent_ood.api.fitting import fit_detector as fit_detector
    from latent_ood.api.metrics import compare_detectors as compare_detectors
    from latent_ood.api.metrics import ood_metrics as ood_metrics
    from latent_ood.embedding import Embedding as Embedding
    from latent_ood.errors import InputError as InputError
    from latent_ood.trained.loading import load_model as load_model
    from latent_ood.verdict.record import Verdict as Verdict

__version__ = "0.6.0"

# Resolved on first use, so that a command's `--help` does not wait for JAX.
_HOMES = {
    "Comparison": "api.comparison_table",
    "Detector": "api.detector",
    "Embedding": "embedding",
    "InputError": "errors",
    "Verdict": "verdict.record",
    "compare_detectors": "api.metrics",
    "estimate_accuracy": "api.accuracy",
    "fit_detector": "api.fitting",
    "henze_penrose": "api.distances",
    "kth_neighbor_distance": "api.distances",
    "load_detector": "api.detector",
    "load_model": "trained.loading",
    "ood_metrics": "api.metrics",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
