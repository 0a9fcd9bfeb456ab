"""Studies: each is its image sets, its detectors and its rows. `experiment/` runs them, and `report/` shows them."""

import importlib
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from latent_ood.experiment.study import Study


def find_study(name: str) -> "Study":
    """By a checked config's `study`. It is imported only now, as it needs JAX."""
    return cast("Study", importlib.import_module(f"{__name__}.{name}.study"))
