"""What every study does alike: train or resume, then analyse, without ever touching another run's files."""

import importlib
import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

from ml_collections import ConfigDict

from latent_ood.cluster import Cluster
from latent_ood.errors import InputError
from latent_ood.files import require_ours
from latent_ood.io.images import image_digests
from latent_ood.training.stopping import also_when
from latent_ood.workdir import Workdir, training_keys


class Study(Protocol):
    """The functions of a study's `study.py`. Its data has a `record` and `training_images` for the workdir to keep."""

    def prepare(self, config: ConfigDict, workdir: Workdir) -> Any:
        """Reads the data, and raises now whatever would go wrong after training. It writes nothing."""

    def train(self, config: ConfigDict, data: Any, workdir: Workdir, seeds: Sequence[int]) -> None: ...

    def fill_cache(self, config: ConfigDict, data: Any, workdir: Workdir, seeds: Sequence[int]) -> None:
        """Does the part of these seeds' analysis that another process can do ahead of it."""

    def require_finished(self, config: ConfigDict, workdir: Workdir) -> None: ...

    def analyse(self, config: ConfigDict, data: Any, workdir: Workdir, out: Path) -> Path: ...


def _study(config: ConfigDict) -> Study:
    return importlib.import_module(f"{__package__}.{config.study}.study")  # type: ignore[return-value]


def train(config: ConfigDict, workdir: Workdir, cluster: Cluster) -> Path | None:
    """Runs whatever is left of the study. The leading process writes the report, and returns its path."""
    study, seeds, report = _study(config), cluster.share(config.num_seeds), None
    with ExitStack() as held:
        with cluster.together("prepared"):
            data = study.prepare(config, workdir)
        with cluster.together("begun"):
            if cluster.leads:
                held.enter_context(workdir.lock())
                workdir.write(config, data.record, image_digests(data.training_images))
        with cluster.together("trained"), also_when(cluster.others_failed):
            if workdir.read()[0].num_seeds != config.num_seeds:
                raise InputError("the processes were given different values of num_seeds")
            workdir.check(config, data.record)
            study.train(config, data, workdir, seeds)
            if cluster.size > 1:
                study.fill_cache(config, data, workdir, seeds)
        with cluster.together("analysed"):
            if cluster.leads:
                report = study.analyse(config, data, workdir, workdir.path)
    return report


def evaluate(config: ConfigDict, workdir: Workdir, out: Path) -> Path:
    """Repeats the analysis of trained seeds, into the workdir or another folder."""
    study, in_place = _study(config), out.resolve() == workdir.path.resolve()
    if not in_place:
        _require_own_analysis(out, config, workdir)
    study.require_finished(config, workdir)
    data = study.prepare(config, workdir)
    workdir.check(config, data.record)
    with Workdir(out).lock():
        report = study.analyse(config, data, workdir, out)
        if in_place:
            workdir.write(config, data.record, image_digests(data.training_images))
    return report


def _require_own_analysis(out: Path, config: ConfigDict, workdir: Workdir) -> None:
    if (out / "config.json").exists():
        raise InputError(f"{out} is another run's workdir; choose another --out")
    require_ours(out, "analysis.json")
    if not (out / "analysis.json").exists():
        return
    try:
        earlier = json.loads((out / "analysis.json").read_bytes())
        identity = earlier["fingerprint"], training_keys(ConfigDict(earlier["config"]))
    except (ValueError, KeyError, TypeError):
        identity = None
    if identity != (workdir.read()[1]["fingerprint"], training_keys(config)):
        raise InputError(f"{out} holds the analysis of another run; choose another --out")
