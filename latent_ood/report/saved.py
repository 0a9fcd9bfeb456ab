"""An analysis as it lies on disk: `results.csv` and `analysis.json`."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from latent_ood import plugins
from latent_ood.settings import flatten
from latent_ood.verdict.sentences import count


def _shown(value: Any) -> str:
    return plugins.label_of(value) if isinstance(value, plugins.Absent) else str(value)


class Saved:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary: dict[str, Any] = json.loads((folder / "analysis.json").read_bytes(), object_hook=plugins.absent)
        self.config: dict[str, Any] = self.summary["config"]
        text = dict.fromkeys(("dataset", "method", "threshold_rule"), str)
        self.results = pd.read_csv(folder / "results.csv", dtype=text, keep_default_na=False, na_values=[""])
        self._groups = self.results.groupby(["metric", "dataset"]).indices
        self._columns = {name: self.results[name].to_numpy() for name in self.results}

    def values(self, metric: str, dataset: str, **columns: Any) -> pd.Series:
        """Indexed by seed, and empty where the figure does not exist."""
        if (rows := self._groups.get((metric, dataset))) is None:
            return pd.Series(dtype=float)
        for column, wanted in columns.items():
            rows = rows[self._columns[column][rows] == wanted]
        return pd.Series(self._columns["value"][rows], self._columns["seed"][rows])

    def of_detector(self, metric: str, dataset: str, method: str, **columns: Any) -> pd.Series:
        """In a shift study, where kNN has several ranks. It takes the smallest."""
        rank = {"k": min(self.config["analysis"]["k"])} if method == "knn" else {}
        return self.values(metric, dataset, method=method, **rank, **columns)

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        with np.load(self.folder / f"{name}.npz") as stored:
            return dict(stored)

    def facts(self) -> dict[str, Any]:
        """Settings and versions. Reports get passed on, so local paths stay out."""
        settings = {}
        for key, value in flatten(self.config).items():
            items = [_shown(item) for item in (value if isinstance(value, tuple | list) else [value])]
            if not any(Path(item).is_absolute() for item in items):
                settings[key] = ", ".join(items)
        return settings | self.summary["environment"] | {"training data SHA-256": self.summary["fingerprint"]}

    def title(self, dataset: str) -> str:
        return self.summary["sets"][dataset]["title"]

    def title_and_size(self, dataset: str) -> str:
        return f"{self.title(dataset)} ({self.summary['sets'][dataset]['size']:,})"

    def originals(self, dataset: str) -> int:
        """Its images, where noisy copies of one count once."""
        return self.summary["sets"][dataset]["chips"]

    @property
    def detectors(self) -> list[str]:
        return self.summary["methods"]

    @property
    def training(self) -> str:
        """As in "4 seeds of a ResNet-20, 12 epochs"."""
        model = self.config["model"]
        depth = 6 * model["blocks"] + 2 if model["backbone"] == "resnet20" else model["backbone"].removeprefix("resnet")
        weights = Path(model["weights"]).name  # without a local path
        network = _shown(model["module"]) or (f"a ResNet-{depth}" if model["weights"] == "none" else weights)
        epochs = count(self.config["train"]["epochs"], "epoch")
        return f"{count(self.config['num_seeds'], 'seed')} of {network}, {epochs}"

    @property
    def threshold_rule(self) -> str:
        """A shift study's conformal rule: that from clean images, if it has two."""
        return list(self.summary["calibration"])[-1]

    @property
    def labelled_tests(self) -> list[str]:
        return [name for name in self.summary["tests"] if len(self.values("accuracy", name))]
