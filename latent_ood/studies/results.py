"""Rows of `results.csv`, and the facts that say where they came from."""

import json
import platform
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from ml_collections import ConfigDict

import latent_ood
from latent_ood.devices import accelerators
from latent_ood.files import write_text
from latent_ood.io.images import described
from latent_ood.studies.cache import digest
from latent_ood.workdir import FORMAT_VERSION


class Row(NamedTuple):
    """One figure. None marks a column that does not apply."""

    metric: str
    value: float
    seed: int | None = None
    dataset: str | None = None
    method: str | None = None
    k: int | None = None
    alpha: float | None = None
    threshold_rule: str | None = None


def to_frame(rows: Iterable[Row]) -> pd.DataFrame:
    frame = pd.DataFrame(rows, columns=Row._fields).astype({"seed": "Int64", "k": "Int64", "value": float})
    return frame[[*Row._fields[2:], "metric", "value"]].dropna(subset="value")


def write_results(path: Path, rows: Iterable[Row]) -> None:
    write_text(path, to_frame(rows).to_csv(index=False, lineterminator="\n"))


def provenance(config: ConfigDict, record: dict[str, Any]) -> dict[str, Any]:
    """The part of `analysis.json` that every study writes."""
    environment = {
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in ("jax", "flax", "optax", "numpy")},
        "latent_ood": latent_ood.__version__,
        "devices": f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}",
        "scoring": "JAX, on the devices" if accelerators() else "NumPy, on the host",
    }
    return {
        "format_version": FORMAT_VERSION,
        "config": config.to_dict(),
        "fingerprint": record["fingerprint"],
        "environment": environment,
    }


def training_record(classes: Iterable[str], preprocessing: Any, *arrays: np.ndarray) -> dict[str, Any]:
    """What a workdir keeps of the data that it was trained on: images and labels enter as a fingerprint."""
    # In float16, so that another machine's last bit of rounding does not count as other data.
    fingerprint = digest(*(array.astype("<f2" if array.dtype.kind == "f" else "<i4", copy=False) for array in arrays))
    as_stored = json.loads(json.dumps(described(preprocessing)))
    return {"classes": list(classes), "preprocessing": as_stored, "fingerprint": fingerprint}
