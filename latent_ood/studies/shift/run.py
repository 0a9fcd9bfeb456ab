"""The shift study from end to end: train or resume, analyse, report."""

import json
from functools import partial
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from latent_ood.errors import InputError
from latent_ood.files import replacing, write_json
from latent_ood.report.shift import write_report
from latent_ood.studies.cache import cached_embedding, digest
from latent_ood.studies.results import Row, environment, write_results
from latent_ood.studies.shift import analysis
from latent_ood.studies.shift.sets import ShiftData, add_noise, load_data
from latent_ood.trained import build_network, load_model, require_trained
from latent_ood.training.augment import shift_and_noise
from latent_ood.training.loop import train_seeds
from latent_ood.training.step import Examples, Recipe, balanced_weights
from latent_ood.workdir import FORMAT_VERSION, Workdir, require_ours, training_keys


def train(config: ConfigDict, workdir: Workdir) -> Path:
    """Runs whatever is left of the study, and returns the report's path."""
    data = load_data(config)
    analysis.check_feasible(data, config.analysis)
    with workdir.lock():
        train_all_seeds(config, data, workdir)
        return _analyse(config, data, workdir, workdir.path)


def evaluate(config: ConfigDict, workdir: Workdir, out: Path) -> Path:
    """Repeats the analysis of trained seeds, into the workdir or another folder."""
    in_place = out.resolve() == workdir.path.resolve()
    if not in_place:
        _require_own_analysis(out, config, workdir)
    for seed in range(config.num_seeds):
        require_trained(workdir, config, seed)
    data = load_data(config)
    workdir.check(config, data.record())
    analysis.check_feasible(data, config.analysis)
    with Workdir(out).lock():
        report = _analyse(config, data, workdir, out)
        if in_place:
            workdir.write(config, data.record())
    return report


def train_all_seeds(config: ConfigDict, data: ShiftData, workdir: Workdir) -> None:
    workdir.write(config, data.record())
    options = config.train.to_dict()
    recipe = Recipe(
        model=build_network(config, len(data.classes), options.pop("dtype")),
        augment=partial(
            shift_and_noise,
            max_shift=options.pop("max_shift"),
            sigma=options.pop("noise_sigma"),
            probability=options.pop("noise_probability"),
        ),
        **options,
    )
    labels = np.asarray(data.train.labels)
    examples = Examples(data.train.images, labels, balanced_weights(labels))
    train_seeds(recipe, examples, range(config.num_seeds), workdir.checkpoints, workdir.logs, **config.run)


def _require_own_analysis(out: Path, config: ConfigDict, workdir: Workdir) -> None:
    if (out / "config.json").exists():
        raise InputError(f"{out} is another run's workdir; choose another --out")
    require_ours(out, "analysis.json")
    if (out / "analysis.json").exists():
        earlier = json.loads((out / "analysis.json").read_bytes())
        same_data = earlier["fingerprint"] == workdir.read()[1]["fingerprint"]
        if not same_data or training_keys(earlier["config"]) != training_keys(config):
            raise InputError(f"{out} holds the analysis of another run; choose another --out")


def _analyse(config: ConfigDict, data: ShiftData, workdir: Workdir, out: Path) -> Path:
    rows: list[Row] = []
    diverged = []
    digests = {each.name: digest(each.images) for each in data.analysed}
    total = config.num_seeds * sum(len(each.ids) for each in data.analysed)
    with tqdm(desc="analysing", total=total, unit="img", unit_scale=True, smoothing=0) as progress:
        for seed in range(config.num_seeds):
            model, embeddings = load_model(workdir.path, seed), {}
            for each in data.analysed:
                path = workdir.cache(seed) / f"{each.name}.npz"
                embeddings[each.name] = cached_embedding(path, model, each.images, digests[each.name])
                progress.update(len(each.ids))
            if all(np.isfinite(each.logits).all() for each in embeddings.values()):
                rows += analysis.seed_rows(seed, data, embeddings, config.analysis)
            else:
                diverged.append(seed)
                progress.write(f"seed {seed} diverged, and is left out")
    if not rows:
        raise InputError("every seed diverged; lower train.learning_rate, in a new workdir")

    validation = {
        row.seed: row.value
        for row in rows
        if row.seed is not None and (row.dataset, row.metric) == (data.validation.name, "mean_class_accuracy")
    }
    summary = {
        "format_version": FORMAT_VERSION,
        "config": config.to_dict(),
        "fingerprint": data.record()["fingerprint"],
        "environment": environment(),
        "instances": analysis.choose_instances(validation),
        "sets": {
            each.name: {"title": each.title, "size": len(each.ids), "chips": len(np.unique(each.ids))}
            for each in data.analysed
        },
        "training_title": data.train.title,
        "tests": [test.name for test in data.tests],
        "calibration": {rule: each.name for rule, each in data.calibration.items()},
        "notes": data.notes + [f"Seed {seed} diverged, and is left out of every figure." for seed in diverged],
    }
    write_json(out / "analysis.json", summary)
    write_results(out / "results.csv", [*rows, *analysis.correlation_rows(rows)])
    with replacing(out / "examples.npz") as partial_file:
        np.savez_compressed(partial_file, allow_pickle=False, **_examples(data, config.train.noise_sigma))
    return write_report(out)


def _examples(data: ShiftData, sigma: float) -> dict[str, np.ndarray]:
    """The few images that the report shows: ten of each clean set, and four training chips with noise."""

    def spread(count: int, wanted: int) -> np.ndarray:
        return ((np.arange(wanted) + 0.5) * count / wanted).astype(int)

    examples = {test.name: test.images[spread(len(test.ids), 10)] for test in data.tests if not test.noisy}
    rows = spread(len(data.train.ids), 4)
    chips = data.train.images[rows]
    columns = [chips, add_noise(chips, sigma, 0), add_noise(chips, sigma, 1)]
    twins = [] if data.twins is None else [data.twins[rows]]
    return examples | {"augmentation": np.stack(columns + twins, 1)}
