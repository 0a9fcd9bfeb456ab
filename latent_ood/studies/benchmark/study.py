"""The benchmark's detectors and rows."""

from collections.abc import Iterator

import numpy as np
from ml_collections import ConfigDict

from latent_ood.errors import InputError
from latent_ood.experiment.results import Row, accuracy_rows
from latent_ood.experiment.scoring import listed_methods
from latent_ood.experiment.study import Findings, Method, Outcome, StudyData
from latent_ood.metrics import METRICS, figures
from latent_ood.report.benchmark import headline as headline
from latent_ood.report.benchmark import write_report as write_report
from latent_ood.studies.benchmark.sets import load_data as load_data

DATA_KEYS = ("data.", "train.loss")


def methods(config: ConfigDict, data: StudyData) -> list[Method]:
    if not config.analysis.detectors:
        raise InputError('analysis.detectors must name a detector, or be "all"')
    return listed_methods(config.analysis.detectors, config.analysis.alpha)


def seed_rows(config: ConfigDict, data: StudyData, outcome: Outcome) -> Iterator[Row]:
    seed = outcome.seed
    for name in ("validation", "test"):
        yield from accuracy_rows(seed, name, outcome.predictions[name], data.sets[name].labels)
    for method, threshold, scores in outcome.scored:
        flagged = Row("threshold", threshold, seed, "validation", method.name, None, config.analysis.alpha, "conformal")
        yield flagged
        for test in data.tests:
            yield flagged._replace(
                metric="outlier_rate", value=(scores[test.name] > threshold).mean(), dataset=test.name
            )
        for group, members in data.summary["groups"].items():
            found = {name: figures(scores["test"], scores[name]) for name, present in members.items() if present}
            if found:
                found[group] = {metric: float(np.mean([own[metric] for own in found.values()])) for metric in METRICS}
            yield from (Row(metric, x[metric], seed, name, method.name) for name, x in found.items() for metric in x)


def conclude(config: ConfigDict, data: StudyData, outcomes: list[Outcome], rows: list[Row]) -> Findings:
    """Says which sets are absent, and where the others differ from the protocol's."""
    protocol, sentences = config.analysis.protocol, []
    if absent := [name for members in data.summary["groups"].values() for name in members if not members[name]]:
        sentences.append(f"Absent, and in no mean: {', '.join(absent)}.")
    sizes = {name: len(each) for name, each in data.sets.items()}
    expected = config.analysis.protocol_sizes.items()
    if other := [f"{name} has {sizes[name]:,} images, not {n:,}" for name, n in expected if sizes.get(name, n) != n]:
        sentences.append(f"Unlike in {protocol or 'the protocol'}, {'; '.join(other)}.")
    if protocol:
        sentences.append(f"These are this run's figures, not those of {protocol}'s leaderboard.")
    return Findings(summary={"caveat": " ".join(sentences)})
