"""The shift study as `studies/run.py` drives it."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from latent_ood.embedding import Embedding
from latent_ood.files import write_arrays, write_json
from latent_ood.report.shift import write_report
from latent_ood.studies import estimates
from latent_ood.studies.embeddings import Images, diverged, embed_sets, rehearse, require_any
from latent_ood.studies.results import Row, provenance, write_results
from latent_ood.studies.shift import analysis
from latent_ood.studies.shift.folder import load_folder
from latent_ood.studies.shift.radar import add_noise, load_radar
from latent_ood.studies.shift.sets import ShiftData
from latent_ood.trained.loading import build_network, load_seed, require_trained
from latent_ood.training.augment import jitter
from latent_ood.training.loop import train_seeds
from latent_ood.training.losses import cross_entropy
from latent_ood.training.optimizers import build_optimizer
from latent_ood.training.step import Examples, Recipe, balanced_weights
from latent_ood.workdir import Workdir


def load_data(config: ConfigDict) -> ShiftData:
    """Reads and prepares every set, so that a bad file stops the run before it trains."""
    return load_folder(config) if config.data.name == "folder" else load_radar(config)


def prepare(config: ConfigDict, workdir: Workdir) -> ShiftData:
    data = load_data(config)
    analysis.check_feasible(data, config.analysis)
    _suite(config, data)
    network = build_network(config, len(data.classes))
    outputs, _ = jax.eval_shape(network.init_with_output, jax.random.key(0), data.train.images[:1])
    for text in config.analysis.detectors:
        rehearse(text, outputs, len(data.reference.ids), network.head)
    return data


def train(config: ConfigDict, data: ShiftData, workdir: Workdir, seeds: Sequence[int]) -> None:
    options = config.train.to_dict()
    augment_keys = ("max_shift", "max_contrast", "noise_sigma", "noise_probability", "symmetries")
    recipe = Recipe(
        model=build_network(config, len(data.classes), dtype=options.pop("dtype")),
        loss=partial(cross_entropy, smoothing=options.pop("label_smoothing")),
        augment=partial(jitter, **{key: options.pop(key) for key in augment_keys}),
        optimizer=partial(
            build_optimizer, learning_rate=options.pop("learning_rate"), schedule=options.pop("schedule")
        ),
        **options,
    )
    labels = np.asarray(data.train.labels)
    examples = Examples(data.train.images, labels, balanced_weights(labels))
    train_seeds(recipe, examples, seeds, workdir.checkpoints, workdir.logs, **config.run)


def require_finished(config: ConfigDict, workdir: Workdir) -> None:
    for seed in range(config.num_seeds):
        require_trained(workdir, config, seed)


def _suite(config: ConfigDict, data: ShiftData) -> estimates.Suite:
    images, labels = data.to_shift.images, np.asarray(data.to_shift.labels)
    return estimates.Suite(images, labels, config.analysis.shifts, config.analysis.shift_size)


class _Embedder:
    def __init__(self, config: ConfigDict, data: ShiftData, workdir: Workdir) -> None:
        self.suite, self._workdir = _suite(config, data), workdir
        self._sets = {each.name: Images.of(each.images) for each in data.analysed} | self.suite.images

    def __call__(self, seed: int) -> dict[str, Embedding]:
        return embed_sets(load_seed(self._workdir, seed), self._sets, self._workdir.cache(seed))


def fill_cache(config: ConfigDict, data: ShiftData, workdir: Workdir, seeds: Sequence[int]) -> None:
    embed = _Embedder(config, data, workdir)
    for seed in seeds:
        embed(seed)


def analyse(config: ConfigDict, data: ShiftData, workdir: Workdir, out: Path) -> Path:
    embed, notes, logits = _Embedder(config, data, workdir), list(data.notes), {}
    for seed in tqdm(range(config.num_seeds), "embedding", unit="seed"):
        if not diverged((embeddings := embed(seed)).values(), f"Seed {seed}", notes):
            logits[seed] = {name: each.logits for name, each in embeddings.items()}
    require_any(logits)
    notes += estimates.too_few_note(len(data.source.ids))

    rows: list[Row] = []
    curves = []
    for seed in tqdm(logits, "analysing", unit="seed"):
        embeddings = embed(seed)
        scores = analysis.all_scores(data, embeddings, config.analysis)
        rows += analysis.seed_rows(seed, data, embeddings, scores, config.analysis)
        curves.append(analysis.risk_curves(data, embeddings, scores))
        source = data.source.name, np.asarray(data.source.labels), estimates.companions(seed, logits)
        for test in data.tests:
            rows += estimates.estimate_rows(seed, embeddings, test.name, *source)
        rows += embed.suite.rows(seed, embeddings, *source)
    paper_rows = [row for row in rows if row.method in (None, "knn")]
    rows += estimates.correlation_rows(paper_rows, "outlier_rate", "mean_class_accuracy", sign=-1)

    write_json(out / "analysis.json", provenance(config, data.record) | _summary(data, rows) | {"notes": notes})
    write_results(out / "results.csv", rows + estimates.estimate_correlations(rows))
    mean_curves = jax.tree.map(lambda *seeds: np.mean(seeds, 0), *curves)
    write_arrays(out / "examples.npz", _examples(data, config.train.noise_sigma) | mean_curves)
    return write_report(out)


def _summary(data: ShiftData, rows: Sequence[Row]) -> dict[str, object]:
    validation = {
        row.seed: row.value
        for row in rows
        if row.seed is not None and (row.dataset, row.metric) == (data.validation.name, "mean_class_accuracy")
    }
    return {
        "instances": analysis.choose_instances(validation),
        "sets": {
            each.name: {"title": each.title, "size": len(each.ids), "chips": len(np.unique(each.ids))}
            for each in data.analysed
        },
        "training_title": data.train.title,
        "tests": [test.name for test in data.tests],
        "calibration": {rule: each.name for rule, each in data.calibration.items()},
        "source": data.source.name,
    }


def _examples(data: ShiftData, sigma: float) -> dict[str, np.ndarray]:
    """The few images that the report shows: up to ten of each clean set, and four training chips with noise."""

    def spread(count: int, wanted: int) -> np.ndarray:
        return np.unique(((np.arange(wanted) + 0.5) * count / wanted).astype(int))

    examples = {f"set/{test.name}": test.images[spread(len(test.ids), 10)] for test in data.tests if not test.noisy}
    rows = spread(len(data.train.ids), 4)
    chips = data.train.images[rows].astype(np.float32)
    columns = [chips, add_noise(chips, sigma, 0), add_noise(chips, sigma, 1)]
    twins = [] if data.twins is None else [data.twins[rows]]
    return examples | {"augmentation": np.stack(columns + twins, 1)}
