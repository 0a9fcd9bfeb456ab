"""The open-set study, as `studies/run.py` drives it."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from latent_ood import detectors
from latent_ood.errors import InputError
from latent_ood.files import write_arrays, write_json
from latent_ood.kernels.knn import checked_ranks
from latent_ood.models.pretrained import Pretrained, load_pretrained
from latent_ood.report.open_set import write_report
from latent_ood.studies.open_set import analysis
from latent_ood.studies.open_set.methods import LOSSES, METHODS, networks
from latent_ood.studies.open_set.sets import FrozenViews, OpenSetData, load_data
from latent_ood.studies.results import provenance, write_results
from latent_ood.trained import OPEN_SET_HEADS, build_network, load_model, require_trained
from latent_ood.training.augment import crop_and_flip, random_view
from latent_ood.training.loop import train_seeds
from latent_ood.training.step import Examples, Recipe, balanced_weights
from latent_ood.workdir import Workdir


@dataclass(frozen=True)
class Prepared:
    data: OpenSetData
    frozen: FrozenViews

    def record(self) -> dict[str, Any]:
        return self.data.record()


def prepare(config: ConfigDict, workdir: Workdir) -> Prepared:
    data = load_data(config)
    if config.model.weights != "none":
        # The workdir's own copy needs no network, and cannot change under the seeds that are already trained.
        stored = workdir.pretrained.exists()
        pretrained = Pretrained.open(workdir.pretrained) if stored else load_pretrained(config.model.weights)
        if config.model.frozen_blocks >= sum(pretrained.depths):
            raise InputError(f"model.frozen_blocks must leave one of the {sum(pretrained.depths)} blocks to train")
        data = replace(data, pretrained=pretrained)
    if "best" in config.methods:
        checked_ranks(config.analysis.k, len(data.rows["train"]))
        _require_layers(config, data)
    return Prepared(data, FrozenViews(config, data, workdir.path / "cache" / "frozen"))


def _require_layers(config: ConfigDict, data: OpenSetData) -> None:
    def layers_of(network: Any, inputs: Any) -> Any:
        return jax.eval_shape(network.init_with_output, jax.random.key(0), inputs)[0]

    inputs, frozen = data.images.images[:1], {}
    if data.pretrained is not None:
        at_cut, frozen = layers_of(data.pretrained.frozen_stages(config.model.frozen_blocks), inputs)
        inputs = inputs if at_cut is None else at_cut
    own = layers_of(build_network(config, len(data.classes), METHODS["best"].network, data.pretrained), inputs).layers
    present = ["features", *frozen, *own]
    if missing := [name for name in config.analysis.layers if name not in present]:
        raise InputError(f"analysis.layers names {missing[0]}, and this model has {', '.join(present)}")


def train(config: ConfigDict, prepared: Prepared, workdir: Workdir) -> None:
    data, frozen, options = prepared.data, prepared.frozen, config.train.to_dict()
    if data.pretrained is not None and not workdir.pretrained.exists():
        data.pretrained.save(workdir.pretrained)
    crop, dtype, labels = options.pop("crop"), options.pop("dtype"), data.labels("train")
    for name in networks(config.methods):
        recipe = Recipe(
            model=build_network(config, len(data.classes), name, data.pretrained, dtype),
            augment=random_view if config.model.frozen_blocks else partial(crop_and_flip, share=crop),
            loss=LOSSES[name],
            pretrained=data.pretrained.backbone(OPEN_SET_HEADS[name]) if data.pretrained else None,
            **options,
        )
        outliers = frozen.inputs("outliers") if name == "dpn" else None
        train_seeds(
            recipe,
            Examples(frozen.inputs("train"), labels, balanced_weights(labels), outliers),
            range(config.num_seeds),
            partial(workdir.checkpoints, network=name),
            partial(workdir.logs, network=name),
            config.run.seeds_per_device,
            config.run.checkpoint_seconds,
            f"training {name}",
        )


def require_finished(config: ConfigDict, workdir: Workdir) -> None:
    for name in networks(config.methods):
        for seed in range(config.num_seeds):
            require_trained(workdir, config, seed, name)


def analyse(config: ConfigDict, prepared: Prepared, workdir: Workdir, out: Path) -> Path:
    data, notes = prepared.data, []
    outcomes: dict[str, dict[int, analysis.Outcome]] = {name: {} for name in config.methods}
    arrays: dict[str, np.ndarray] = {}
    mapped, layers = "", dict(zip(config.analysis.layers, config.analysis.weights, strict=True))
    runs = [(network, seed) for network in networks(config.methods) for seed in range(config.num_seeds)]
    for network, seed in tqdm(runs, "analysing", unit="network"):
        model, users = load_model(workdir.path, seed, network), [m for m in outcomes if METHODS[m].network == network]
        # The largest probability has nothing to learn from the training images.
        fits = not mapped or any(METHODS[name].detector != "msp" for name in users)
        parts = {part: model.finish(prepared.frozen.views(part)) for part in ("test", "unknown", "train")[: 2 + fits]}
        if not all(np.isfinite(part.logits).all() for part in parts.values()):
            notes.append(f"Seed {seed} of the {network} network diverged, and is left out of every figure.")
            tqdm.write(notes[-1])
            continue
        parts["train"] = replace(parts["train"], labels=data.labels("train")) if fits else parts["test"][:0]
        for name in users:
            detector = detectors.METHODS[METHODS[name].detector]
            options = {"layers": layers, "k": config.analysis.k} if name == "best" else {}
            state = detector.fit(parts["train"], **options)
            known, unknown = (detector.score(state, parts[part]) for part in ("test", "unknown"))
            outcomes[name][seed] = analysis.Outcome(known, unknown, parts["test"].logits.argmax(1))
        if not mapped:
            arrays, mapped = analysis.latent_map(parts), f"seed {seed} of the {network} network"
    outcomes = {name: seeds for name, seeds in outcomes.items() if seeds}
    if not outcomes:
        raise InputError("every seed diverged; lower train.learning_rate, in a new workdir")

    labels, shown = data.labels("test"), "best" if "best" in outcomes else next(iter(outcomes))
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
    write_json(out / "analysis.json", provenance(config, data.record()) | summary)
    write_arrays(out / "scores.npz", arrays | analysis.worst_images(data, outcomes[shown]) | {"labels": labels})
    rows = (analysis.method_rows(name, seeds, labels, config.analysis.resamples) for name, seeds in outcomes.items())
    write_results(out / "results.csv", [row for method_rows in rows for row in method_rows])
    return write_report(out)
