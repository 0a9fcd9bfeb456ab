"""Rows of `results.csv`, and the facts that say where they came from."""

import platform
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax
import pandas as pd

from latent_ood.files import write_text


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


def environment() -> dict[str, Any]:
    installed = {each.name.lower().replace("_", "-"): each.version for each in metadata.distributions()}
    return {
        "python": platform.python_version(),
        **{name: installed[name] for name in ("latent-ood", "jax", "flax", "optax", "numpy") if name in installed},
        "devices": f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}",
    }
