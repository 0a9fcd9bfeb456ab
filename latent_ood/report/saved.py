"""An analysis as it lies on disk: `results.csv` and `analysis.json`."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from latent_ood.settings import flatten


class Saved:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary: dict[str, Any] = json.loads((folder / "analysis.json").read_bytes())
        self.config: dict[str, Any] = self.summary["config"]
        self._groups = dict(iter(pd.read_csv(folder / "results.csv").groupby(["metric", "dataset"])))

    def values(self, metric: str, dataset: str, **columns: Any) -> pd.Series:
        """Indexed by seed, and empty where the figure does not exist."""
        if (rows := self._groups.get((metric, dataset))) is None:
            return pd.Series(dtype=float)
        for column, wanted in columns.items():
            rows = rows[rows[column] == wanted]
        return rows.set_index("seed").value

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        with np.load(self.folder / f"{name}.npz") as stored:
            return dict(stored)

    def facts(self) -> dict[str, Any]:
        """Settings and versions. Reports get passed on, so local paths stay out."""
        settings = {
            key: x for key, x in flatten(self.config).items() if not (isinstance(x, str) and Path(x).is_absolute())
        }
        return settings | self.summary["environment"] | {"training data SHA-256": self.summary["fingerprint"]}

    def title(self, dataset: str) -> str:
        return self.summary["sets"][dataset]["title"]

    def title_and_size(self, dataset: str) -> str:
        return f"{self.title(dataset)} ({self.summary['sets'][dataset]['size']:,})"

    @property
    def labelled_tests(self) -> list[str]:
        return [name for name in self.summary["tests"] if len(self.values("accuracy", name))]
