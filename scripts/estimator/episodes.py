"""Batches with a known accuracy, drawn from a classifier in many class mixes, sizes and combinations of arguments."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from support.inputs import Inputs

from estimator.changes import moved_latents
from estimator.pool import HOME, Classifier, Group, Outputs, seeded
from latent_ood.accuracy.baselines import confidence
from latent_ood.accuracy.batch import sampled
from latent_ood.accuracy.evidence import Evidence, gather
from latent_ood.accuracy.sides import prepared
from latent_ood.io.accuracy_input import FEWEST_ROWS, as_accuracy_batch
from latent_ood.kernels.rows import sampled_rows


class Episode(NamedTuple):
    kind: str  # of shift
    mix: str  # of classes
    arguments: dict[str, object]  # of `estimate_accuracy`
    labels: np.ndarray


class Measured(NamedTuple):
    evidence: Evidence
    precisions: np.ndarray  # of each predicted class
    facts: dict[str, object]  # for the table of results


def _joined(first: Outputs, second: Outputs) -> Outputs:
    return Outputs(*map(np.concatenate, zip(first, second, strict=True), (1, 0, 0, 0)))


def _with_classes(outputs: Outputs, kept: np.ndarray) -> Outputs:
    """As of a classifier that is cut down to these classes."""
    outputs = outputs.take(np.isin(outputs.labels, kept))
    return outputs._replace(logits=outputs.logits[..., kept], labels=np.searchsorted(kept, outputs.labels))


def _part_way(start: Outputs, end: Outputs, share: float) -> Outputs:
    """A milder shift: like many a natural one, it moves every row and spoils few."""
    logits, features = (own + share * (other - own) for own, other in zip(start[:2], end[:2], strict=True))
    return end._replace(logits=logits, features=features)


def _keep_chances(mix: str, classes: int, rng: np.random.Generator) -> np.ndarray:
    if mix == "subset":
        return rng.permutation(np.arange(classes) < np.clip(round(classes * rng.uniform(0.05, 0.7)), 1, classes - 1))
    least = rng.uniform(0.02, 0.4) if mix == "imbalanced" else min(1, rng.uniform(0.5, 1.5))
    return rng.permutation(np.geomspace(1, least, classes))


def _source_and_batch(home: Outputs, target: Outputs, mix: str, rng: np.random.Generator) -> tuple[Outputs, Outputs]:
    """They share no row, nor a row and its shifted copy."""
    count = home.logits.shape[2]
    if rng.random() < 0.35:
        kept = np.sort(rng.permutation(count)[: rng.integers(max(2, count // 4), count + 1)])
        home, target, count = _with_classes(home, kept), _with_classes(target, kept), len(kept)
    is_source = rng.random(len(home.ids)) < rng.uniform(0.25, 0.6)
    source, rest = home.take(is_source), home.take(~is_source)
    batch = target.take(~np.isin(target.ids, source.ids))
    if rng.random() < 0.12:  # only part of the batch is shifted
        batch = batch.take(rng.random(len(batch.ids)) < rng.uniform(0.05, 0.8))
        batch = _joined(batch, rest.take(~np.isin(rest.ids, batch.ids)))
    chances = _keep_chances(mix, count, rng)[batch.labels] * (1 if rng.random() < 0.8 else rng.uniform(0.15, 1))
    batch = batch.take(rng.random(len(chances)) < chances)
    if (draw := rng.random()) < 0.08 and count > 2:  # the source lacks some classes
        source = source.take(~np.isin(source.labels, rng.permutation(count)[: rng.integers(1, 1 + count // 3)]))
    elif draw < 0.2:  # or has few of some
        source = source.take(rng.random(len(source.ids)) < _keep_chances("imbalanced", count, rng)[source.labels])
    if rng.random() < 0.1 and 0 < len(batch.ids) < 400:  # near copies, as of a video's frames
        batch = batch.take(np.repeat(np.arange(len(batch.ids)), rng.integers(2, 5)))
        noise = rng.uniform(0, 0.2) * batch.features.std(0) * rng.standard_normal(batch.features.shape, np.float32)
        batch = batch._replace(features=batch.features + noise)
    return source, batch


def draw(classifier: Classifier, name: str, count: int) -> Iterator[Episode]:
    """Up to `count` episodes. A sixth are unshifted, and in a tenth the latents themselves are shifted."""
    rng, home = seeded(name), classifier.domains[HOME]
    shifted = [domain for domain in classifier.domains if domain != HOME]
    # The logits follow shifted latents through a least-squares head.
    centered, logits = home.features - home.features.mean(0), home.logits - home.logits.mean(2, keepdims=True)
    gram = (centered.T @ centered).astype(np.float64)
    head = np.linalg.solve(gram + 1e-4 * gram.diagonal().mean() * np.eye(len(gram)), centered.T @ logits)
    for where in rng.choice(["home", "latent", "shifted"], count, p=[1 / 6, 0.1, 0.9 - 1 / 6]):
        domain = rng.choice(shifted) if where == "shifted" else HOME
        kind, target = domain.partition("_")[0], classifier.domains[domain]
        if where == "latent":
            kind, features = moved_latents(home.features, home.labels, rng)
            moved = (features - home.features) @ head.astype(np.float32)
            target = home._replace(logits=logits + moved, features=features)
        elif classifier.family != "table" and np.isin(target.ids, home.ids).all() and rng.random() < 0.3:
            target = _part_way(home.take(np.searchsorted(home.ids, target.ids)), target, rng.uniform(0.3, 0.9))
        mix = str(rng.choice(["all", "imbalanced", "subset"], p=[0.5, 0.16, 0.34]))
        source, batch = _source_and_batch(home, target, mix, rng)
        seeds, has_features, has_shares = 1 + (rng.random() < 0.3), rng.random() < 0.82, rng.random() < 0.12
        if min(len(source.ids), len(batch.ids)) >= FEWEST_ROWS:
            classes = batch.logits.shape[2]
            arguments = {
                "logits": batch.logits[:seeds],
                "source_logits": source.logits[:seeds],
                "source_labels": source.labels,
                "features": batch.features if has_features else None,
                "source_features": source.features if has_features else None,
                "class_shares": np.bincount(batch.labels, minlength=classes) if has_shares else None,
            }
            yield Episode(kind, mix, arguments, batch.labels)


def measured(inputs: Inputs, group: Group) -> list[Measured]:
    """Every episode of a group of classifiers."""
    found = []
    for number, classifier in enumerate(group.classifiers(inputs)):
        for episode in draw(classifier, f"{group.name} {number}", 12 if inputs.small else group.episodes):
            batch = sampled(as_accuracy_batch(**episode.arguments))
            labels, predictions = (
                episode.labels[sampled_rows(len(episode.labels), batch.logits.shape[1])],
                batch.logits[0].argmax(1),
            )
            precisions = np.array([np.mean(labels[predictions == each] == each) for each in np.unique(predictions)])
            facts = {"fold": group.fold, "family": classifier.family, "kind": episode.kind, "mix": episode.mix}
            facts |= {"source": np.mean(batch.source_logits[0].argmax(1) == batch.source_labels)}
            facts |= {"truth": np.mean(labels == predictions), "confidence": confidence(batch).value}
            found.append(Measured(gather(prepared(batch)), precisions, facts))
    return found
