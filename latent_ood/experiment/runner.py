"""One study in one workdir: train, embed, score, rows."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from latent_ood import plugins
from latent_ood.detectors import needs_perturbed
from latent_ood.embedding import PERTURBED, Embedding
from latent_ood.errors import InputError
from latent_ood.experiment import results, scoring
from latent_ood.experiment.cache import digest
from latent_ood.experiment.embeddings import Inputs, add_perturbed, embed_wave
from latent_ood.experiment.estimates import Estimates, estimate_correlations, with_companions
from latent_ood.experiment.recipes import build_recipe, program_digest, training_digest
from latent_ood.experiment.study import ImageSet, Method, Outcome, Scored, Study, StudyData
from latent_ood.experiment.views import Views, plain_views
from latent_ood.files import write_arrays, write_json
from latent_ood.io.images import described
from latent_ood.io.weights import load_published
from latent_ood.kernels.compiling import are_finite
from latent_ood.models.contract import Variables, infer
from latent_ood.models.initial import initial_variables
from latent_ood.models.pretrained import Pretrained
from latent_ood.settings import as_stored
from latent_ood.trained.loading import build_network, trained_variables, verified
from latent_ood.trained.model import TrainedModel
from latent_ood.training.grid import waves
from latent_ood.training.loop import train_seeds
from latent_ood.training.step import Examples, balanced_weights
from latent_ood.workdir import FORMAT_VERSION, Workdir


class NoSeedLeft(InputError):
    """Training went wrong, though the config and data are sound."""


class Experiment:
    """Making one writes nothing, and raises whatever would go wrong after training."""

    def __init__(self, study: Study, config: ConfigDict, workdir: Workdir, data: StudyData) -> None:
        self.study, self.config, self.workdir = study, config, workdir
        self.pretrained = _starting_weights(config, workdir)
        self.data, self.record = _as_trained(data, self.pretrained, workdir)
        self.notes = list(self.data.notes)
        folder = Path(config.run.cache or workdir.path / "cache" / "frozen")
        self.views = Views(self.pretrained, config.model.frozen_blocks, config.model.views, folder)
        self.estimates = Estimates(config.analysis, self.data, self.views)

        self._sample = next(self.views.once(self.data.train.images[:1]))
        methods = study.methods(config, self.data)
        # One network's accuracy is estimated: that of the method that the report shows.
        shown = next((x for x in methods if x.name == "best"), methods[0])
        self.estimated = shown.network if self.estimates.is_wanted else None
        self.untrained = {name: self._untrained(name) for name in dict.fromkeys(x.network for x in methods)}
        self.methods = {name: self._suitable([x for x in methods if x.network == name]) for name in self.untrained}
        self.code = self._code_digests()
        self._trained: dict[tuple[str, int], TrainedModel] = {}

    def check(self) -> None:
        self.workdir.check(self.config, self.record, self.code)

    def claim(self) -> None:
        """Binds the workdir to this config, data and code. Call it under the workdir's lock."""
        self.workdir.write(self.config, self.record, self.data.train.digests, self.code)
        if self.pretrained is not None and not self.workdir.pretrained.exists():
            self.pretrained.save(self.workdir.pretrained)

    def train(self, seeds: Sequence[int]) -> None:
        for name in self.methods:
            trained = train_seeds(
                build_recipe(self.config, len(self.data.classes), name, self.pretrained),
                partial(self._examples, name),
                seeds,
                partial(self.workdir.checkpoints, network=name),
                partial(self.workdir.logs, network=name),
                **{key: value for key, value in self.config.run.items() if key != "cache"},
                title=f"training {name}".strip(),
            )
            for seed, variables in trained.items():
                self._trained[name, seed] = self._model(name, seed, variables, keep=True)

    def embedded(
        self, network: str, seeds: Sequence[int], only: ImageSet | None = None
    ) -> Iterator[tuple[int, TrainedModel, dict[str, Embedding]]]:
        """Each seed's model, and its embeddings of every set or of `only` one."""
        inputs = self._inputs(network, only)
        for wave in waves(seeds, self.config.run.seeds_per_device):
            models = [self._trained.get((network, seed)) or self._model(network, seed) for seed in wave]
            folders = [self.workdir.cache(seed, network) for seed in wave]
            found = embed_wave(models, folders, inputs)
            if not only and any(needs_perturbed(each.detector) for each in self.methods[network]):
                images = {
                    name: inputs[name]._replace(views=partial(plain_views, each.images, self.config.model.views))
                    for name, each in self.data.sets.items()
                }
                add_perturbed(found, models, folders, images)
            yield from zip(wave, models, found, strict=True)

    def outcomes(self, network: str, only: ImageSet | None = None) -> Iterator[Outcome]:
        """Of the seeds that did not diverge. With `only` one set, no detector is fitted."""
        seeds = range(self.config.num_seeds)
        progress = tqdm(self.embedded(network, seeds, only), f"analysing {network}".strip(), len(seeds), unit="seed")
        for seed, model, found in progress:
            which, scored, is_whole = f"Seed {seed}" + (f" of the {network} network" if network else ""), [], True
            if not are_finite(*jax.tree.leaves(found)):
                self._note(f"{which} diverged, and is left out of every figure.")
                continue
            for each in () if only else scoring.score(self.methods[network], self.data, found, model.head):
                if isinstance(each, Scored):
                    scored.append(each)
                else:
                    is_whole &= each[0].k is None  # a study that lists ranks is built on them
                    self._note(f"{which} is left out of {each[0].name if is_whole else 'every figure'}: {each[1]}.")
            if not only and not (scored and is_whole):
                continue
            predictions = {name: np.asarray(each.logits).argmax(1) for name, each in found.items()}
            yield Outcome(seed, network, found, predictions, scored)

    def analyse(self, out: Path) -> Path:
        """Writes the results and the report, and returns the report's path."""
        config, data, rows, outcomes = self.config, self.data, list[results.Row](), list[Outcome]()
        for network in self.methods:
            each, estimating = self.outcomes(network), network == self.estimated
            for outcome, companions in with_companions(each) if estimating else ((x, []) for x in each):
                rows += self.study.seed_rows(config, data, outcome)
                rows += self.estimates.rows(outcome, companions) if estimating else []
                outcomes.append(outcome._replace(embeddings={}) if outcomes else outcome)
        self.require_any(outcomes)
        findings = self.study.conclude(config, data, outcomes, rows)

        summary = {
            "format_version": FORMAT_VERSION,
            "config": as_stored(config),
            "fingerprint": self.record["fingerprint"],
            "environment": results.environment(),
            "methods": list(dict.fromkeys(each.method.name for outcome in outcomes for each in outcome.scored)),
            "sets": {x.name: {"title": x.title, "size": len(x), "chips": len(set(x.ids))} for x in data.sets.values()},
            "notes": self.notes + self.estimates.notes,
        }
        write_json(out / "analysis.json", summary | data.summary | (findings.summary or {}))
        rows += [*findings.rows, *estimate_correlations(rows)]
        results.write_results(out / "results.csv", results.to_frame(rows))
        for name, arrays in (findings.arrays or {}).items():
            write_arrays(out / f"{name}.npz", arrays)
        return self.study.write_report(out)

    def require_any(self, outcomes: Sequence[Any]) -> None:
        if not outcomes and "diverged" in self.notes[-1]:
            raise NoSeedLeft("every seed diverged; lower train.learning_rate, in a new workdir")
        if not outcomes:
            raise NoSeedLeft(f"no seed is left to analyse. {self.notes[-1]}")

    def _note(self, text: str) -> None:
        self.notes.append(text)
        tqdm.write(text)

    def _model(self, network: str, seed: int, variables: Variables | None = None, keep: bool = False) -> TrainedModel:
        variables = variables or trained_variables(self.workdir, self.config, seed, network)
        checkpoint = self.workdir.checkpoints(seed, network) / str(self.config.train.epochs)
        return verified(replace(self.untrained[network], variables=variables), checkpoint, keep)

    def _examples(self, network: str) -> Examples:
        labels, outliers = np.asarray(self.data.train.labels), self._outliers(network)
        examples = Examples(self.views.to_train_on(self.data.train), labels, balanced_weights(labels))
        return examples._replace(outliers=self.views.to_train_on(outliers)) if outliers else examples

    def _outliers(self, network: str) -> ImageSet | None:
        """Among the open-set study's networks, one alone trains on them."""
        return self.data.outliers if network in ("", "dpn") else None

    def _inputs(self, network: str, only: ImageSet | None) -> dict[str, Inputs]:
        estimating = not only and network == self.estimated
        sets = [only] if only else [*self.data.sets.values(), *[self.data.source] * estimating]
        inputs = {each.name: Inputs(digest(each.digests), partial(self.views.of_set, each)) for each in sets}
        inputs |= self.estimates.inputs if estimating else {}
        if self.config.model.module == "":
            return inputs
        # The user may have changed what the module returns, and not how it trains.
        model = self.untrained[network]
        code = program_digest(partial(infer, model.network), model.variables, self._sample.inputs)
        return {name: each._replace(key=f"{each.key}-{code}") for name, each in inputs.items()}

    def _untrained(self, name: str) -> TrainedModel:
        network = build_network(self.config, len(self.data.classes), name, self.pretrained)
        variables = initial_variables(network, jax.random.key(0), jax.eval_shape(lambda: self._sample.inputs))
        variables = jax.device_get(variables)  # as trained ones are, so that a device compiles nothing twice
        return TrainedModel(network, variables, self.data.classes, self.data.preprocessing, pretrained=self.pretrained)

    def _suitable(self, methods: list[Method]) -> list[Method]:
        model = self.untrained[methods[0].network]
        sample = model.finish([self._sample])
        if any(needs_perturbed(each.detector) for each in methods):
            perturbing, image = model.perturbing, self.data.train.images[:1]
            try:  # a user's module may have no gradient
                with plugins.blamed("the gradient of model.module"):
                    jax.eval_shape(partial(infer, perturbing.network), perturbing.variables, image)
                sample.layers[PERTURBED] = sample.features
            except InputError as error:
                self.notes.append(f"There are no perturbed features: {error}.")
        return scoring.suitable(methods, self.data, sample, model.head, self.notes)

    def _code_digests(self) -> dict[str, str]:
        """Of each network's training, if the user's code has a part in it. They compare only under one environment."""
        own = [x for x in (self.config.model.module, *self.config.train.values()) if not plugins.is_plain(x)]
        if not own or any(isinstance(each, plugins.Absent) for each in own):
            return {}
        environment, digests = " ".join([jax.default_backend(), *results.versions().values()]), {}
        one = self._sample.inputs[:, None] if self.config.model.frozen_blocks else self._sample.inputs
        inputs = np.broadcast_to(one, (len(self.data.train), *one.shape[1:]))
        for name in self.methods:
            recipe = build_recipe(self.config, len(self.data.classes), name, self.pretrained)
            digests[f"{environment} {name}".strip()] = training_digest(recipe, inputs, bool(self._outliers(name)))
        return digests


def _starting_weights(config: ConfigDict, workdir: Workdir) -> Pretrained | None:
    if config.model.weights == "none":
        return None
    # The workdir's own copy needs no network, and cannot change under the seeds that are already trained.
    stored = workdir.pretrained.exists()
    pretrained = Pretrained.open(workdir.pretrained) if stored else load_published(config.model.weights).pretrained
    if config.model.frozen_blocks >= sum(pretrained.whole.depths):
        raise InputError(f"model.frozen_blocks must leave one of the {sum(pretrained.whole.depths)} blocks to train")
    return pretrained


def _as_trained(data: StudyData, pretrained: Pretrained | None, workdir: Workdir) -> tuple[StudyData, dict[str, Any]]:
    """With its record. A workdir that was trained on an earlier reading of the files keeps that."""
    record = training_record(data, pretrained)
    with suppress(InputError):  # no workdir yet, or other data, which its own check names
        if data.earlier and (stored := workdir.read()[1]) != record:
            earlier = data.earlier()
            return (earlier, stored) if training_record(earlier, pretrained) == stored else (data, record)
    return data, record


def training_record(data: StudyData, pretrained: Pretrained | None = None) -> dict[str, Any]:
    """What a workdir keeps of all that it was trained on: images, labels and weights enter as a fingerprint."""
    outliers = None if data.outliers is None else data.outliers.images
    arrays = data.train.images, data.train.labels, outliers, pretrained and pretrained.variables
    # In float16, so that another machine's last bit of rounding does not count as other data.
    rounded = (x.astype("<f2" if x.dtype.kind == "f" else "<i4", copy=False) for x in jax.tree.leaves(arrays))
    preprocessing = json.loads(json.dumps(described(data.preprocessing)))
    return {"classes": list(data.classes), "preprocessing": preprocessing, "fingerprint": digest(*rounded)}
