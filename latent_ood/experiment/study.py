"""What a study gives the runner, and what it gets back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from ml_collections import ConfigDict

from latent_ood.embedding import Embedding
from latent_ood.experiment.results import Row
from latent_ood.io.images import image_digests
from latent_ood.report.page import Headline
from latent_ood.report.saved import Saved
from latent_ood.trained.model import Preprocessing


@dataclass(frozen=True)
class ImageSet:
    name: str  # `dataset` in results.csv
    title: str
    images: np.ndarray  # [n, size, size, channels], in [-1, 1]
    labels: np.ndarray | None  # None where no class is shared with training
    ids: np.ndarray  # noisy copies of one image share theirs
    noisy: bool = False
    parts: np.ndarray | None = None  # rows that other runs may hold too, and so share the frozen stages' output of

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: np.ndarray | slice) -> "ImageSet":
        arrays: dict[str, Any] = {name: x[rows] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        digests = arrays.pop("digests", None)
        chosen = replace(self, **arrays)
        if digests is not None:
            vars(chosen)["digests"] = digests
        return chosen

    @cached_property
    def digests(self) -> np.ndarray:
        return image_digests(self.images)


@dataclass(frozen=True, kw_only=True)
class StudyData:
    """A study's image sets, by the part that each plays."""

    classes: tuple[str, ...]
    preprocessing: Preprocessing
    train: ImageSet
    outliers: ImageSet | None = None  # of no known class, for a loss that trains on such images
    reference: ImageSet  # detectors are fitted on it
    calibration: ImageSet  # and take their thresholds from it
    tests: Sequence[ImageSet]
    source: ImageSet  # labelled and held out: accuracy is estimated from it
    to_shift: ImageSet  # what the suite of shifts is applied to
    notes: Sequence[str] = ()
    summary: dict[str, Any] = field(default_factory=dict)  # for the report
    earlier: Callable[[], "StudyData"] | None = None  # as an earlier release read the same files, for its workdirs

    @property
    def sets(self) -> dict[str, ImageSet]:
        """Those that are embedded and scored."""
        return {each.name: each for each in (self.reference, *self.tests, self.calibration)}

    @property
    def estimated(self) -> Sequence[ImageSet]:
        """Those whose accuracy is estimated without their labels."""
        return ()


class Method(NamedTuple):
    """A detector on one of a study's networks."""

    name: str
    detector: Any  # what `fit_detector` takes
    options: dict[str, Any]
    network: str = ""
    k: int | None = None  # if the study lists it once for each neighbour rank
    optional: bool = False  # whether it is left out, and no error, where it does not suit the network


class Scored(NamedTuple):
    method: Method
    threshold: float
    scores: dict[str, np.ndarray]  # by set, but for the reference


class Outcome(NamedTuple):
    """One seed of one network."""

    seed: int
    network: str
    embeddings: dict[str, Embedding]  # by set, where they were computed
    predictions: dict[str, np.ndarray]
    scored: list[Scored]


class Findings(NamedTuple):
    """What a study makes of all seeds together."""

    rows: Iterable[Row] = ()
    summary: dict[str, Any] | None = None
    arrays: dict[str, dict[str, np.ndarray]] | None = None  # by the name of their file


class Study(Protocol):
    """A module with these names."""

    DATA_KEYS: tuple[str, ...]  # how the keys begin that `load_data` reads

    def load_data(self, config: ConfigDict) -> Any:
        """Reads every set as `StudyData`, so that a bad file stops the run before it trains."""

    def methods(self, config: ConfigDict, data: Any) -> list[Method]:
        """Raises now what the study's own analysis would raise after training."""

    def seed_rows(self, config: ConfigDict, data: Any, outcome: Outcome) -> Iterable[Row]: ...

    def conclude(self, config: ConfigDict, data: Any, outcomes: list[Outcome], rows: list[Row]) -> Findings:
        """Only the first outcome still has its embeddings."""

    def headline(self, saved: Saved) -> Headline:
        """The main figures, which `train` prints and a sweep compares."""

    def write_report(self, folder: Path) -> Path: ...
