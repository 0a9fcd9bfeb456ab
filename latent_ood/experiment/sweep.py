"""One study at several values of its config's keys, with a workdir each and one table of them all."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import pandas as pd
from ml_collections import ConfigDict

from latent_ood.experiment.jobs import require_own_analysis
from latent_ood.experiment.results import accuracy_rows, to_frame, write_results
from latent_ood.experiment.runner import Experiment, NoSeedLeft
from latent_ood.experiment.study import Study, StudyData
from latent_ood.files import require_ours, spreadsheet_text, write_json
from latent_ood.report.saved import Saved
from latent_ood.report.sweep import plot_sigma_search, write_sweep
from latent_ood.settings import finalize
from latent_ood.workdir import Workdir


class Point(NamedTuple):
    values: dict[str, Any]  # of the swept keys
    config: ConfigDict
    workdir: Workdir

    @property
    def title(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.values.items())


def sweep(
    study: Study, config: ConfigDict, overrides: Mapping[str, str], grid: Mapping[str, Sequence[str]], folder: Path
) -> str:
    """Every combination in `grid`. Returns the headline results and the report's path, as text."""
    require_ours(folder, "sweep.json")
    points = []
    for combination in itertools.product(*grid.values()):
        values = dict(zip(grid, combination, strict=True))
        # Points that differ only in their analysis share their trained seeds.
        trained = {key: x for key, x in values.items() if not key.startswith(("analysis.", "methods"))}
        points.append(Point(values, finalize(config, {**overrides, **values}), Workdir(folder / _name(trained))))

    headlines, frames, notes = [], [], []
    for point, experiment in _trained(study, points, folder / "sweep.json", {"grid": dict(grid)}):
        if (out := folder / _name(point.values)) != point.workdir.path:
            require_own_analysis(out, point.config, experiment.record["fingerprint"])
        try:
            saved = Saved(experiment.analyse(out).parent)
        except NoSeedLeft as error:
            notes.append(f"{point.title} has no results: {error}.")
            continue
        headlines.append((point.values, study.headline(saved)))
        frames.append(saved.results.assign(**{key: spreadsheet_text(x) for key, x in point.values.items()}))
    experiment.require_any(frames)
    write_results(folder / "results.csv", pd.concat(frames).astype({"seed": "Int64", "k": "Int64"}))
    return write_sweep(folder, headlines, notes, saved)


def search_sigma(study: Study, config: ConfigDict, sigmas: Sequence[float], folder: Path) -> pd.Series:
    """A sweep of the noise level that sees the validation set alone. Returns its mean accuracy by σ."""
    require_ours(folder, "search.json")
    # Levels from earlier commands stay in the search.
    earlier = [Workdir(file.parent).read()[0].train.noise_sigma for file in folder.glob("sigma_*/config.json")]
    levels = sorted({*sigmas, *earlier})
    points = [
        Point({"sigma": x}, finalize(config, {"train.noise_sigma": x}), Workdir(folder / f"sigma_{x}")) for x in levels
    ]
    frames = []
    for point, experiment in _trained(study, points, folder / "search.json", {"sigmas": levels}):
        validation = experiment.data.sets["validation"]
        for outcome in experiment.outcomes("", only=validation):
            rows = accuracy_rows(outcome.seed, validation.name, outcome.predictions[validation.name], validation.labels)
            frames.append(to_frame(rows).assign(**point.values))
    experiment.require_any(frames)
    write_results(folder / "results.csv", results := pd.concat(frames))
    accuracies = results[results.metric == "mean_class_accuracy"].set_index("sigma").value
    plot_sigma_search(folder, accuracies, validation.title)
    return accuracies.groupby("sigma").mean()


def _name(values: Mapping[str, str]) -> str:
    """A folder's, whatever the values hold."""
    return ",".join(f"{key}={quote(value, safe='')}" for key, value in sorted(values.items())) or "trained"


def _trained(
    study: Study, points: Sequence[Point], marker: Path, description: dict[str, Any]
) -> Iterator[tuple[Point, Experiment]]:
    """Each point in turn, with its workdir locked, once all of them are seen to be sound."""
    last_read: dict[tuple[Any, ...], StudyData] = {}

    def prepared(point: Point) -> Experiment:
        point.workdir.check(point.config)
        if (wanted := tuple(x for key, x in point.values.items() if key.startswith(study.DATA_KEYS))) not in last_read:
            last_read.clear()
            last_read[wanted] = study.load_data(point.config)
        return Experiment(study, point.config, point.workdir, last_read[wanted])

    for point in points:
        prepared(point).check()
    with Workdir(marker.parent).lock():
        write_json(marker, description)
        for point in points:
            print(point.title, flush=True)
            experiment = prepared(point)
            with point.workdir.lock():
                experiment.claim()
                experiment.train(range(point.config.num_seeds))
                yield point, experiment
