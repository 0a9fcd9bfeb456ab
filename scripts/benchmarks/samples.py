"""Synthetic rows and images for the features and the commands, each made once for the cache."""

from pathlib import Path

import numpy as np
import trees
from support.inputs import Arrays, Inputs

from benchmarks import latents
from latent_ood.data.synthetic import magnitude_chip

DINOV2 = "facebook/dinov2-small"


def rows(*counts: int) -> list[Arrays]:
    """Sets of one distribution: features that are 256 wide, logits, and labels of which a tenth are random."""
    found, rng = latents.synthetic(sum(counts), 0, 256, spread=1.0), np.random.default_rng(0)
    labels = np.where(rng.random(sum(counts)) < 0.1, rng.permutation(found["labels"]), found["labels"])
    whole = {"features": found["reference"], "logits": found["reference"] @ found["weights"], "labels": labels}
    ends = np.cumsum(counts)
    return [{name: x[end - count : end] for name, x in whole.items()} for count, end in zip(counts, ends, strict=True)]


def drifted(known: Arrays) -> Arrays:
    """With no labels, and a third of the rows made unfamiliar, so that a verdict takes every step that it has."""
    features, third = known["features"].copy(), len(known["features"]) // 3
    features[:third] = np.roll(features[:third], 1, axis=1)
    return {"features": features, "logits": known["logits"]}


def chips(inputs: Inputs, count: int, scene: str = "clean") -> Path:
    """A folder for each class of radar chips, like the demo's if they are clean, and unfamiliar if cluttered."""
    folder, rng = inputs.cache / "features" / f"{scene}_{count}", np.random.RandomState(count)
    for number in range(count * (len(list(folder.glob("*/*.png"))) < count)):
        chip = magnitude_chip(number % 10, rng.uniform(10, 80), 16, scene, 32, rng)
        trees.write_image(folder / f"synthetic{number % 10}" / f"{number}.png", np.sqrt(chip))
    return folder


def demo(inputs: Inputs) -> Path:
    """A workdir with one seed of the demo's small network."""
    return inputs.trained("demo", "features/demo1", {"num_seeds": 1})


def sizes(inputs: Inputs, count: int) -> tuple[int, ...]:
    """That size and ten times it. A rehearsal takes a tenth."""
    return (count // 10,) if inputs.small else (count, 10 * count)
