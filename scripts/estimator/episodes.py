"""Batches with a known accuracy, drawn from the pool in many class mixes, sizes and combinations of arguments."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from latent_ood.accuracy.baselines import cot
from latent_ood.accuracy.batch import Batch
from latent_ood.accuracy.evidence import Evidence, gather


class Rows(NamedTuple):
    logits: np.ndarray  # [seeds, n, classes]
    features: np.ndarray
    labels: np.ndarray

    def take(self, chosen: np.ndarray) -> "Rows":
        return Rows(self.logits[:, chosen], self.features[chosen], self.labels[chosen])


class Episode(NamedTuple):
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


def _fewer_classes(parts: list[Rows], rng: np.random.Generator) -> list[Rows]:
    """Half the time, as of a classifier that is cut down to some classes."""
    count = parts[0].logits.shape[2]
    order = rng.permutation(count)
    kept = np.sort(order if rng.random() < 0.5 else order[: rng.integers(max(2, count // 3), count + 1)])
    parts = [part.take(np.isin(part.labels, kept)) for part in parts]
    return [Rows(part.logits[..., kept], part.features, np.searchsorted(kept, part.labels)) for part in parts]


def _batch(sets: dict[str, Rows], name: str, mix: str, rng: np.random.Generator) -> tuple[Batch, np.ndarray]:
    source, clean, target = _fewer_classes([sets["source"], sets["none_0"], sets[name]], rng)
    count, classes = target.logits.shape[1:]
    if rng.random() < 0.12:  # only part of the batch is shifted
        unshifted = rng.random((count, 1)) < rng.uniform(0.2, 0.9)
        target = Rows(*(np.where(unshifted, a, b) for a, b in zip(clean[:2], target[:2], strict=True)), target.labels)
    # Another source each time, or the networks would learn each classifier's luck with its own.
    lent = rng.random(count) < rng.uniform(-0.2, 0.4)
    source = source.take(rng.random(len(source.labels)) < rng.uniform(0.3, 1))
    source = Rows(*map(np.concatenate, zip(source, clean.take(lent), strict=True), (1, 0, 0)))
    chances = _keep_chances(mix, classes, rng)[target.labels] * (1 if rng.random() < 0.75 else rng.uniform(0.15, 1))
    target = target.take(~lent & (rng.random(count) < chances))
    if rng.random() < 0.2 and len(target.labels) < 500:  # near copies, as of a video's frames
        logits, features, labels = target.take(np.repeat(np.arange(len(target.labels)), rng.integers(2, 6)))
        spread = rng.uniform(0, 0.2) * features.std(0) if len(labels) else 0
        target = Rows(logits, features + (spread * rng.normal(size=features.shape)).astype(np.float32), labels)
    seeds, shares = rng.choice([1, 2, 3], p=[0.45, 0.25, 0.3]), np.bincount(target.labels, minlength=classes)
    features = (target.features, source.features) if rng.random() < 0.8 else (None, None)
    told = shares / max(1, shares.sum()) if rng.random() < 0.15 else None
    return Batch(target.logits[:seeds], source.logits[:seeds], source.labels, *features, told), target.labels


def _latent_shifts(clean: Rows, rng: np.random.Generator) -> dict[str, Rows]:
    """Synthetic shifts of the clean latents themselves, which the logits follow through a least-squares head."""
    logits, features, labels = clean
    center = features.mean(0)
    head = np.linalg.pinv(features - center, 1e-3) @ (logits - logits.mean(1, keepdims=True))
    spread = features.std(0)

    def attractor() -> np.ndarray:
        return rng.choice([0, 1, 1, 1.3]) * features[np.isin(labels, rng.choice(labels, rng.integers(1, 3)))].mean(0)

    def noise(limit: float) -> np.ndarray:
        return rng.uniform(0, limit) * spread * rng.normal(size=features.shape)

    changes = {
        "contraction": lambda share: share * (attractor() - features) + noise(0.8 * share),
        "offset": lambda share: (
            1.5 * share * (attractor() - center + spread * rng.normal(size=len(center))) + noise(share)
        ),
        "jitter": lambda share: noise(4 * share) - features * (rng.random(features.shape) < rng.uniform(0, share)),
    }
    shifted = {}
    for kind, change in changes.items():
        for level in range(4):
            moved = change(rng.uniform(0.2 + 0.18 * level, 0.38 + 0.18 * level)).astype(np.float32)
            shifted[f"{kind}_{level}"] = Rows(logits + moved @ head, features + moved, labels)
    return shifted


def draw(file: Path, per_set: int) -> list[Episode]:
    with np.load(file) as stored:
        names = [name.removesuffix("/labels") for name in stored if name.endswith("/labels")]
        sets = {name: Rows(*(stored[f"{name}/{field}"] for field in Rows._fields)) for name in names}
    names.remove("source")
    rng, episodes = np.random.default_rng(list(file.name.encode())), []
    latent = [f"{kind}_{level}" for kind in ("contraction", "offset", "jitter") for level in range(4)]
    for name in [*names, *["none_0"] * 5] * per_set + latent * max(1, 2 * per_set // 3):
        if name == latent[0]:
            sets |= _latent_shifts(sets["none_0"], rng)
        mix = rng.choice(["balanced", "subset", "imbalanced"], p=[0.5, 0.35, 0.15])
        batch, labels = _batch(sets, name, mix, rng)
        if min(len(labels), len(batch.source_labels)) >= 30:
            predictions = batch.logits[0].argmax(1)
            precisions = np.array([(labels[predictions == c] == c).mean() for c in np.unique(predictions)])
            kind, complete = name.partition("_")[0], batch.features is not None and batch.known_shares is None
            episodes.append(Episode(kind, mix, complete, gather(batch), precisions, cot(batch).value))
    return episodes
