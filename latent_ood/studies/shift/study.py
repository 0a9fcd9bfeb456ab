"""The shift study as `studies/run.py` drives it."""

from functools import partial
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from latent_ood.embedding import Embedding
from latent_ood.errors import InputError
from latent_ood.files import write_arrays, write_json
from latent_ood.report.shift import write_report
from latent_ood.studies.cache import cached, digest
from latent_ood.studies.results import Row, provenance, write_results
from latent_ood.studies.shift import analysis
from latent_ood.studies.shift.sets import ShiftData, add_noise, load_data
from latent_ood.trained import TrainedModel, build_network, load_model, require_trained
from latent_ood.training.augment import augment_chip
from latent_ood.training.loop import train_seeds
from latent_ood.training.losses import cross_entropy
from latent_ood.training.step import Examples, Recipe, balanced_weights
from latent_ood.workdir import Workdir


def prepare(config: ConfigDict, workdir: Workdir) -> ShiftData:
    data = load_data(config)
    analysis.check_feasible(data, config.analysis)
    return data


def train(config: ConfigDict, data: ShiftData, workdir: Workdir) -> None:
    options = config.train.to_dict()
    augment_keys = ("max_shift", "max_contrast", "noise_sigma", "noise_probability")
    recipe = Recipe(
        model=build_network(config, len(data.classes), dtype=options.pop("dtype")),
        loss=partial(cross_entropy, smoothing=options.pop("label_smoothing")),
        augment=partial(augment_chip, **{key: options.pop(key) for key in augment_keys}),
        **options,
    )
    labels = np.asarray(data.train.labels)
    examples = Examples(data.train.images, labels, balanced_weights(labels))
    train_seeds(recipe, examples, range(config.num_seeds), workdir.checkpoints, workdir.logs, **config.run)


def require_finished(config: ConfigDict, workdir: Workdir) -> None:
    for seed in range(config.num_seeds):
        require_trained(workdir, config, seed)


def analyse(config: ConfigDict, data: ShiftData, workdir: Workdir, out: Path) -> Path:
    rows: list[Row] = []
    diverged = []
    digests = {each.name: digest(each.images) for each in data.analysed}
    total = config.num_seeds * sum(len(each.ids) for each in data.analysed)
    with tqdm(desc="analysing", total=total, unit="img", unit_scale=True, smoothing=0) as progress:
        for seed in range(config.num_seeds):
            model, embeddings = load_model(workdir.path, seed), {}
            for each in data.analysed:
                path = workdir.cache(seed) / f"{each.name}.npz"
                embeddings[each.name] = _cached_embedding(path, model, each.images, digests[each.name])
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
    summary = provenance(config, data.record()) | {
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
    write_arrays(out / "examples.npz", _examples(data, config.train.noise_sigma))
    return write_report(out)


def _cached_embedding(path: Path, model: TrainedModel, images: np.ndarray, images_digest: str) -> Embedding:
    def compute() -> dict[str, np.ndarray]:
        embedding = model.embed(images)
        return {"features": embedding.features, "logits": embedding.logits}

    arrays = cached(path, images_digest + digest(*jax.tree.leaves(model.variables)), compute)
    return Embedding(arrays["features"], arrays["logits"])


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
