"""Batches with a known accuracy, drawn from the pool in many class mixes, sizes and combinations of arguments."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from latent_ood.accuracy.baselines import cot
from latent_ood.accuracy.batch import Batch
from latent_ood.accuracy.evidence import Evidence, gather


class Episode(NamedTuple):
    classifier: str
    kind: str  # of shift
    mix: str
    complete: bool  # it has features, and is not told the shares
    evidence: Evidence
    precisions: np.ndarray  # of each predicted class
    cot: float

    @property
    def accuracy(self) -> float:
        return float(self.evidence.shares @ self.precisions)


def _keep_chances(mix: str, classes: int, rng: np.random.Generator) -> np.ndarray:
    if mix == "subset":
        return rng.permutation(np.arange(classes) < np.clip(round(classes * rng.uniform(0.08, 0.75)), 1, classes - 1))
    return rng.permutation(np.geomspace(1, rng.uniform(0.02, 0.3) if mix == "imbalanced" else 1, classes))


def draw(file: Path, per_set: int) -> list[Episode]:
    with np.load(file) as stored:
        arrays = dict(stored)
    rng, episodes = np.random.default_rng(list(file.name.encode())), []
    names = [name.partition("/")[0] for name in arrays if name.endswith("/labels") and name != "source/labels"]
    labels, classes = arrays["none_0/labels"], arrays["none_0/logits"].shape[2]
    for name in [*names, "none_0", "none_0"] * per_set:
        mix = rng.choice(["balanced", "subset", "imbalanced"], p=[0.5, 0.35, 0.15])
        chances = _keep_chances(mix, classes, rng)[labels] * (1 if rng.random() < 0.75 else rng.uniform(0.15, 1))
        rows = np.flatnonzero(rng.random(len(labels)) < chances)
        source = np.flatnonzero(rng.random(len(arrays["source/labels"])) < rng.choice([1, 1, 1, 0.4]))
        if min(len(rows), len(source)) < 30:
            continue
        logits, features = arrays[f"{name}/logits"], arrays[f"{name}/features"]
        if rng.random() < 0.12:  # only part of the batch is shifted
            clean = rng.random(len(labels))[:, None] < rng.uniform(0.2, 0.9)
            logits, features = (
                np.where(clean, arrays["none_0/logits"], logits),
                np.where(clean, arrays["none_0/features"], features),
            )
        seeds, with_features, told = rng.choice([1, 2, 3], p=[0.45, 0.25, 0.3]), rng.random() < 0.8, rng.random() < 0.15
        batch = Batch(
            logits[:seeds, rows],
            arrays["source/logits"][:seeds, source],
            arrays["source/labels"][source],
            *((features[rows], arrays["source/features"][source]) if with_features else (None, None)),
            np.bincount(labels[rows], minlength=classes) / len(rows) if told else None,
        )
        predictions = batch.logits[0].argmax(1)
        precisions = np.array([(labels[rows][predictions == c] == c).mean() for c in np.unique(predictions)])
        kind = name.partition("_")[0]
        episodes.append(
            Episode(file.stem, kind, mix, with_features and not told, gather(batch), precisions, cot(batch).value)
        )
    return episodes
