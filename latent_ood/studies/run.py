"""What every study does alike: train or resume, then analyse, without ever touching another run's files."""

import importlib
import json
from pathlib import Path
from typing import Any, Protocol

from ml_collections import ConfigDict

from latent_ood.errors import InputError
from latent_ood.workdir import Workdir, require_ours, training_keys


class Study(Protocol):
    """The functions of a study's `study.py`. Its data has a `record()` for the workdir to keep."""

    def prepare(self, config: ConfigDict, workdir: Workdir) -> Any:
        """Reads the data, and raises now whatever would go wrong after training. It writes nothing."""

    def train(self, config: ConfigDict, data: Any, workdir: Workdir) -> None: ...

    def require_finished(self, config: ConfigDict, workdir: Workdir) -> None: ...

    def analyse(self, config: ConfigDict, data: Any, workdir: Workdir, out: Path) -> Path: ...


def _study(config: ConfigDict) -> Study:
    return importlib.import_module(f"{__package__}.{config.study}.study")  # type: ignore[return-value]


def train(config: ConfigDict, workdir: Workdir) -> Path:
    """Runs whatever is left of the study, and returns the report's path."""
    study = _study(config)
    data = study.prepare(config, workdir)
    with workdir.lock():
        workdir.write(config, data.record())
        study.train(config, data, workdir)
        return study.analyse(config, data, workdir, workdir.path)


def evaluate(config: ConfigDict, workdir: Workdir, out: Path) -> Path:
    """Repeats the analysis of trained seeds, into the workdir or another folder."""
    study, in_place = _study(config), out.resolve() == workdir.path.resolve()
    if not in_place:
        _require_own_analysis(out, config, workdir)
    study.require_finished(config, workdir)
    data = study.prepare(config, workdir)
    workdir.check(config, data.record())
    with Workdir(out).lock():
        report = study.analyse(config, data, workdir, out)
        if in_place:
            workdir.write(config, data.record())
    return report


def _require_own_analysis(out: Path, config: ConfigDict, workdir: Workdir) -> None:
    if (out / "config.json").exists():
        raise InputError(f"{out} is another run's workdir; choose another --out")
    require_ours(out, "analysis.json")
    if not (out / "analysis.json").exists():
        return
    try:
        earlier = json.loads((out / "analysis.json").read_bytes())
        identity = earlier["fingerprint"], training_keys(earlier["config"])
    except (ValueError, KeyError, TypeError):
        identity = None
    if identity != (workdir.read()[1]["fingerprint"], training_keys(config)):
        raise InputError(f"{out} holds the analysis of another run; choose another --out")
