"""The open-set study, as `studies/run.py` drives it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from latent_ood.embedding import Embedding
from latent_ood.errors import InputError
from latent_ood.files import write_arrays, write_json
from latent_ood.io.weights import load_pretrained
from latent_ood.models.pretrained import Pretrained
from latent_ood.report.open_set import write_report
from latent_ood.studies import estimates
from latent_ood.studies.embeddings import (
    Images,
    diverged,
    embed_sets,
    fitted_scores,
    for_scoring,
    rehearse,
    require_any,
)
from latent_ood.studies.open_set import analysis
from latent_ood.studies.open_set.methods import LOSSES, methods_of, networks
from latent_ood.studies.open_set.sets import FrozenViews, OpenSetData, load_data
from latent_ood.studies.results import Row, provenance, write_results
from latent_ood.trained.loading import OPEN_SET_HEADS, build_network, load_seed, require_trained
from latent_ood.training.augment import crop_and_flip, random_view
from latent_ood.training.checkpoints import newest
from latent_ood.training.loop import train_seeds
from latent_ood.training.optimizers import build_optimizer
from latent_ood.training.step import Examples, Recipe, balanced_weights
from latent_ood.workdir import Workdir

Outcomes = dict[str, dict[int, analysis.Outcome]]  # by method and seed

_LOGITS_ALONE = ("msp", "max_logit", "energy", "gen")  # these learn nothing from the training images


@dataclass(frozen=True)
class Prepared:
    data: OpenSetData
    frozen: FrozenViews
    suite: estimates.Suite  # of every other known test image; the rest are the estimates' source

    @cached_property
    def record(self) -> dict[str, Any]:
        return self.data.record()

    @property
    def training_images(self) -> np.ndarray:
        return self.data.pixels("train")


def prepare(config: ConfigDict, workdir: Workdir) -> Prepared:
    if "dpn" in networks(config) and not config.data.outliers:
        raise InputError("dpn trains on the classes of data.outliers: name some, or leave dpn out of methods")
    data = load_data(config)
    if config.model.weights != "none":
        # The workdir's own copy needs no network, and cannot change under the seeds that are already trained.
        stored = workdir.pretrained.exists()
        pretrained = Pretrained.open(workdir.pretrained) if stored else load_pretrained(config.model.weights)
        if config.model.frozen_blocks >= sum(pretrained.depths):
            raise InputError(f"model.frozen_blocks must leave one of the {sum(pretrained.depths)} blocks to train")
        data = replace(data, pretrained=pretrained)
    data = _as_trained(data, config, workdir)
    _rehearse_methods(config, data)
    shifts = config.analysis.shifts, config.analysis.shift_size
    suite = estimates.Suite(data.pixels("test")[::2], data.labels("test")[::2], *shifts)
    return Prepared(data, FrozenViews(config, data, workdir.path / "cache" / "frozen"), suite)


def _as_trained(data: OpenSetData, config: ConfigDict, workdir: Workdir) -> OpenSetData:
    """A workdir that was trained without the images in its classes' subfolders keeps its split."""
    with suppress(InputError):  # no workdir yet, or other data, which its own check names
        if (record := workdir.read()[1]) != data.record():
            earlier = replace(load_data(config, by_parent=True), pretrained=data.pretrained)
            return earlier if earlier.record() == record else data
    return data


def _rehearse_methods(config: ConfigDict, data: OpenSetData) -> None:
    def outputs_of(network: Any, inputs: Any) -> Any:
        return jax.eval_shape(network.init_with_output, jax.random.key(0), inputs)[0]

    inputs, frozen = data.images.images[:1], {}
    if data.pretrained is not None:
        at_cut, frozen = outputs_of(data.pretrained.frozen_stages(config.model.frozen_blocks), inputs)
        inputs = inputs if at_cut is None else at_cut
    outputs = outputs_of(build_network(config, len(data.classes), "softmax", data.pretrained), inputs)
    outputs = outputs._replace(layers=frozen | outputs.layers)
    for name, method in methods_of(config).items():
        rehearse(name, outputs, len(data.rows["train"]), OPEN_SET_HEADS[method.network], method[1:])


def train(config: ConfigDict, prepared: Prepared, workdir: Workdir, seeds: Sequence[int]) -> None:
    data, frozen, options = prepared.data, prepared.frozen, config.train.to_dict()
    if data.pretrained is not None and not workdir.pretrained.exists():
        data.pretrained.save(workdir.pretrained)
    crop, dtype, labels = options.pop("crop"), options.pop("dtype"), data.labels("train")
    rate = {key: options.pop(key) for key in ("learning_rate", "schedule")}
    for name in networks(config):
        if all(newest(workdir.checkpoints(seed, name))[0] == config.train.epochs for seed in seeds):
            continue
        recipe = Recipe(
            model=build_network(config, len(data.classes), name, data.pretrained, dtype),
            augment=random_view if config.model.frozen_blocks else partial(crop_and_flip, share=crop),
            loss=LOSSES[name],
            pretrained=data.pretrained.backbone(OPEN_SET_HEADS[name]) if data.pretrained else None,
            optimizer=partial(build_optimizer, **rate),
            **options,
        )
        outliers = frozen.inputs("outliers") if name == "dpn" else None
        train_seeds(
            recipe,
            Examples(frozen.inputs("train"), labels, balanced_weights(labels), outliers),
            seeds,
            partial(workdir.checkpoints, network=name),
            partial(workdir.logs, network=name),
            **{key: value for key, value in config.run.items() if key != "cache"},
            title=f"training {name}",
        )


def fill_cache(config: ConfigDict, prepared: Prepared, workdir: Workdir, seeds: Sequence[int]) -> None:
    """What is cached here belongs to no seed."""


def require_finished(config: ConfigDict, workdir: Workdir) -> None:
    for name in networks(config):
        for seed in range(config.num_seeds):
            require_trained(workdir, config, seed, name)


def analyse(config: ConfigDict, prepared: Prepared, workdir: Workdir, out: Path) -> Path:
    data, notes, labels = prepared.data, list[str](), prepared.data.labels("test")
    outcomes, mapped, arrays = _score(config, prepared, workdir, notes)
    notes += estimates.too_few_note(len(labels[1::2])) if prepared.suite.images else []
    shown = "best" if "best" in outcomes else next(iter(outcomes))
    for name, seeds in outcomes.items():
        arrays |= {
            f"{name}/{part}": np.stack([getattr(x, part) for x in seeds.values()]) for part in ("known", "unknown")
        }
    summary = {
        "methods": list(outcomes),
        "sizes": {part: len(rows) for part, rows in data.rows.items()},
        "lossy": data.lossy,
        "mapped": mapped,
        "shown": shown,
        "notes": notes,
    }
    rows = [row for each in outcomes.items() for row in analysis.method_rows(*each, labels, config.analysis.resamples)]
    rows += _under_shifts(prepared, workdir, methods_of(config)[shown].network, list(outcomes[shown]))
    write_json(out / "analysis.json", provenance(config, prepared.record) | summary)
    write_arrays(out / "scores.npz", arrays | analysis.worst_images(data, outcomes[shown]) | {"labels": labels})
    write_results(out / "results.csv", rows)
    return write_report(out)


def _score(
    config: ConfigDict, prepared: Prepared, workdir: Workdir, notes: list[str]
) -> tuple[Outcomes, str, dict[str, np.ndarray]]:
    """Also names the first network, and maps its latent space."""
    methods, data, mapped, latent_map = methods_of(config), prepared.data, "", {}
    outcomes: Outcomes = {name: {} for name in methods}
    runs = [(network, seed) for network in networks(config) for seed in range(config.num_seeds)]
    for network, seed in tqdm(runs, "analysing", unit="network"):
        users = {name: method for name, method in methods.items() if method.network == network}
        fits = not mapped or any(method.detector not in _LOGITS_ALONE for method in users.values())
        model = load_seed(workdir, seed, network, data.pretrained)
        parts = {part: model.finish(prepared.frozen.views(part)) for part in ("test", "unknown", "train")[: 2 + fits]}
        if diverged(parts.values(), f"Seed {seed} of the {network} network", notes):
            continue
        parts["train"] = replace(parts["train"], labels=data.labels("train")) if fits else parts["test"][:0]
        placed = [for_scoring(parts[part]) for part in ("train", "test", "unknown")]
        for name, method in users.items():
            known, unknown = fitted_scores(method.detector, method.options, *placed)
            outcomes[name][seed] = analysis.Outcome(known, unknown, parts["test"].logits.argmax(1))
        if not mapped:
            mapped, latent_map = f"seed {seed} of the {network} network", analysis.latent_map(parts)
    require_any(mapped)
    return {name: seeds for name, seeds in outcomes.items() if seeds}, mapped, latent_map


def _under_shifts(prepared: Prepared, workdir: Workdir, network: str, seeds: list[int]) -> list[Row]:
    if not prepared.suite.images:
        return []
    data, embeddings = prepared.data, dict[int, dict[str, Embedding]]()
    sets = prepared.suite.images | {"source": Images.of(data.pixels("test")[1::2])}
    for seed in tqdm(seeds, "shifts", unit="seed"):
        embeddings[seed] = embed_sets(load_seed(workdir, seed, network, data.pretrained), sets, workdir.cache(seed))
    logits = {seed: {name: each.logits for name, each in own.items()} for seed, own in embeddings.items()}
    source = "source", data.labels("test")[1::2]
    rows = [
        row
        for seed, own in embeddings.items()
        for row in prepared.suite.rows(seed, own, *source, estimates.companions(seed, logits))
    ]
    return rows + estimates.estimate_correlations(rows)
