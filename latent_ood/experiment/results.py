"""Rows of `results.csv`, and the facts that say where they came from."""

import platform
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy import stats

import latent_ood
from latent_ood.devices import accelerators
from latent_ood.files import write_text
from latent_ood.metrics import mean_class_accuracy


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


def write_results(path: Path, frame: pd.DataFrame) -> None:
    write_text(path, frame.to_csv(index=False, lineterminator="\n"))


def accuracy_rows(seed: int, dataset: str, predictions: np.ndarray, labels: np.ndarray | None) -> Iterator[Row]:
    if labels is not None:
        yield Row("accuracy", (predictions == labels).mean(), seed, dataset)
        yield Row("mean_class_accuracy", mean_class_accuracy(predictions, labels), seed, dataset)


def correlation_rows(rows: Sequence[Row], metric: str, truth: str, sign: int = 1) -> Iterator[Row]:
    """Pearson's r over seeds between `sign` times a metric and a kind of accuracy, wherever it is defined."""
    frame, keys = to_frame(rows), ["dataset", "method", "k", "alpha", "threshold_rule"]
    accuracies = frame[frame.metric == truth][["seed", "dataset", "value"]]
    pairs = frame[frame.metric == metric].merge(accuracies, on=["seed", "dataset"], suffixes=("", "_accuracy"))
    for key, group in pairs.groupby(keys, sort=False, dropna=False):
        if len(group) >= 3 and min(np.ptp(group.value), np.ptp(group.value_accuracy)) > 1e-9:
            result = stats.pearsonr(sign * group.value, group.value_accuracy)
            yield Row("pearson_r", result.statistic, None, *key)
            yield Row("pearson_p", result.pvalue, None, *key)


def versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("jax", "flax", "optax", "numpy")}
    return {"python": platform.python_version(), **libraries, "latent_ood": latent_ood.__version__}


def environment() -> dict[str, str]:
    return versions() | {
        "devices": f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}",
        "scoring": "JAX, on the devices" if accelerators() else "NumPy, on the host",
    }
