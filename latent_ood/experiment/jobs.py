"""`train` and `evaluate`: an experiment's steps in order, without ever touching another run's files."""

import json
from contextlib import ExitStack
from pathlib import Path

from ml_collections import ConfigDict

from latent_ood import plugins
from latent_ood.cluster import Cluster
from latent_ood.errors import InputError
from latent_ood.experiment.runner import Experiment
from latent_ood.experiment.study import Study
from latent_ood.files import require_ours
from latent_ood.report.page import as_text, mean_table
from latent_ood.report.saved import Saved
from latent_ood.settings import training_keys
from latent_ood.trained.loading import require_trained
from latent_ood.training.stopping import also_when
from latent_ood.workdir import Workdir


def train(study: Study, config: ConfigDict, workdir: Workdir, cluster: Cluster) -> Path | None:
    """Runs whatever is left of the study. The leading process writes the report, and returns its path."""
    seeds, report = cluster.share(config.num_seeds), None
    with ExitStack() as held:
        with cluster.together("prepared"):
            experiment = Experiment(study, config, workdir, study.load_data(config))
        with cluster.together("begun"):
            if cluster.leads:
                held.enter_context(workdir.lock())
                experiment.claim()
        with cluster.together("trained"), also_when(cluster.others_failed):
            if workdir.read()[0].num_seeds != config.num_seeds:
                raise InputError("the processes were given different values of num_seeds")
            experiment.check()
            experiment.train(seeds)
            for network in experiment.methods if cluster.size > 1 else ():
                for _ in experiment.embedded(network, seeds):  # into the cache, for the leader
                    pass
        with cluster.together("analysed"):
            if cluster.leads:
                report = experiment.analyse(workdir.path)
    return report


def evaluate(study: Study, config: ConfigDict, workdir: Workdir, out: Path) -> Path:
    """Repeats the analysis of trained seeds, into the workdir or another folder."""
    in_place = out.resolve() == workdir.path.resolve()
    if not in_place:
        require_own_analysis(out, config, workdir.read()[1]["fingerprint"])
    experiment = Experiment(study, config, workdir, study.load_data(config))
    experiment.check()
    for network in experiment.methods:
        for seed in range(config.num_seeds):
            require_trained(workdir, config, seed, network)
    with Workdir(out).lock():
        report = experiment.analyse(out)
        if in_place:
            experiment.claim()
    return report


def require_own_analysis(out: Path, config: ConfigDict, fingerprint: str) -> None:
    if (out / "config.json").exists():
        raise InputError(f"{out} is another run's workdir; choose another --out")
    require_ours(out, "analysis.json")
    if not (out / "analysis.json").exists():
        return
    try:
        earlier = json.loads((out / "analysis.json").read_bytes(), object_hook=plugins.absent)
        identity = earlier["fingerprint"], training_keys(earlier["config"])
    except (ValueError, KeyError, TypeError, AttributeError):
        identity = None
    if identity != (fingerprint, training_keys(config)):
        raise InputError(f"{out} holds the analysis of another run; choose another --out")


def summary(study: Study, report: Path) -> str:
    """The headline results, and where the rest is."""
    saved = Saved(report.parent)
    return as_text(mean_table(study.headline(saved)), [saved.summary.get("caveat", "")], report)
