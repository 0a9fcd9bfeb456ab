"""The images of a benchmark: in-distribution sets, named OOD sets, and perhaps outliers to train on."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from latent_ood.data.photos import class_key
from latent_ood.errors import InputError, named_as
from latent_ood.experiment.study import ImageSet, StudyData
from latent_ood.io.batches import Batch
from latent_ood.io.image_sets import is_present, levels_of, open_images, read_images
from latent_ood.io.images import PhotoPreprocessing

GROUPS = ("near", "far")

_OWN_SETS = ("train", "validation", "test", "outliers")
_VALIDATION_SHARE = 0.1  # of the test set, as in OpenOOD
_FEWEST_VALIDATION = 100  # which an alpha of 1% needs


def load_data(config: ConfigDict) -> StudyData:
    data, groups, notes = config.data, _groups(config), list[str]()
    opened = {
        key: _opened(config, key, notes) for key in (*_OWN_SETS, *(f"{x}.{name}" for x in GROUPS for name in groups[x]))
    }
    present = {key.rpartition(".")[2]: batch for key, batch in opened.items() if batch is not None}
    if "train" not in present:
        raise InputError(f"no training images: data.train is {data.train!r}, and data.root is {data.root}")
    if not (foreign := [name for names in groups.values() for name in names if name in present]):
        raise InputError(f"none of the OOD sets in data.near and data.far is there, and data.root is {data.root}")
    if "outliers" in present and config.train.loss == "":
        raise InputError("data.outliers needs a train.loss of your own, which gets them with the label -1")
    if "outliers" not in present and not _is_unset(data.outliers):
        raise InputError(f"none of the places in data.outliers is there, and data.root is {data.root}")
    present |= _named_as_in_training(present)
    classes = _classes(present["train"])
    prepare = PhotoPreprocessing(data.size, levels=levels_of(present["train"]), center_crop=data.center_crop)
    sets = {
        name: _read(name, batch, prepare, () if name in (*foreign, "outliers") else classes)
        for name, batch in present.items()
    }

    rng = np.random.RandomState(data.seed)
    if "test" not in sets:
        sets["test"], sets["train"] = _split_off("test", sets["train"], data.test_share * len(sets["train"]), rng)
        notes.append(f"The test set is {data.test_share:.0%} of the training images, kept back.")
    if "validation" not in sets:
        count = max(_VALIDATION_SHARE * len(sets["test"]), _FEWEST_VALIDATION)
        sets["validation"], sets["test"] = _split_off("validation", sets["test"], count, rng)
        notes.append(f"{len(sets['validation']):,} test images are kept apart as the validation set.")
    _leave_out_seen_images(sets, foreign, notes)

    if "outliers" in sets:
        notes.append(f"The loss also trains on {len(sets['outliers']):,} outliers.")
    summary = {group: {name: name in sets for name in names} for group, names in groups.items() if names}
    return StudyData(
        classes=classes,
        preprocessing=prepare,
        train=sets["train"],
        outliers=sets.get("outliers"),
        reference=sets["train"],
        calibration=sets["validation"],
        tests=[sets[name] for name in ("test", *foreign)],
        source=sets["validation"],
        to_shift=sets["test"],
        notes=notes,
        summary={"groups": summary},
    )


def _groups(config: ConfigDict) -> dict[str, list[str]]:
    """A set with an empty value is none of the study's, unless the protocol has it."""
    expected = config.analysis.protocol_sizes
    groups = {
        group: [name for name, source in config.data[group].items() if name in expected or not _is_unset(source)]
        for group in GROUPS
    }
    names = [*_OWN_SETS, *GROUPS, *groups["near"], *groups["far"]]
    if bad := [name for name in names if names.count(name) > 1 or not re.fullmatch(r"\w[\w -]*", name)]:
        raise InputError(f"an OOD set cannot be called {bad[0]!r}: give it a word that no other set or group has")
    return groups


def _is_unset(source: Any) -> bool:
    return isinstance(source, str) and not source


def _opened(config: ConfigDict, key: str, notes: list[str]) -> Batch | None:
    """A source may be a function that returns one. Of several places, the first that is there counts, or none."""

    def placed(text: str) -> str:
        return text if text.startswith("tfds:") else str(Path(config.data.root, Path(text).expanduser()))

    with named_as(f"data.{key}"):
        source = config.data[key]() if callable(config.data[key]) else config.data[key]
        if isinstance(source, tuple) and all(isinstance(each, str) for each in source):
            source = next((each for each in source if is_present(placed(each))), "")
            if source and not Path(source).is_absolute():  # reports get passed on, so local paths stay out
                notes.append(f"data.{key} is read from {source}.")
        if _is_unset(source):
            return None
        batch = open_images(placed(str(source)) if isinstance(source, str | Path) else source)
        if len(batch.items) < 2:
            raise InputError("it has one image. Several paths are places to look, not a set: give their folder")
        return batch


def _named_as_in_training(sets: dict[str, Batch]) -> dict[str, Batch]:
    """Image lists share their numbers, whatever their folders are called."""
    names = dict(zip(sets["train"].numbers or (), sets["train"].labels or (), strict=False))
    return {
        name: batch._replace(labels=[names.get(number, str(number)) for number in batch.numbers])
        for name, batch in sets.items()
        if names and batch.numbers
    }


def _identity(name: str) -> int | str:
    return int(name) if name.removeprefix("-").isdecimal() else class_key(name)


def _classes(train: Batch) -> tuple[str, ...]:
    """In the order of the logits. Numbers keep theirs."""
    names = sorted(set(train.labels or ()))
    if len(names) < 2 or len(set(map(_identity, names))) < len(names):
        raise InputError(f"data.train needs labels of two or more classes that differ in more than case, not {names}")
    if {"-1", "0"} <= set(names):
        raise InputError("data.train has the label -1, which marks no class; give those images as data.outliers")
    return tuple(sorted(names, key=_identity) if all(isinstance(_identity(x), int) for x in names) else names)


def _read(name: str, batch: Batch, prepare: PhotoPreprocessing, classes: tuple[str, ...]) -> ImageSet:
    """In an order that depends on the images alone, so that every form of a dataset gives the same results."""
    numbers = {_identity(each): number for number, each in enumerate(classes)}
    if classes and batch.labels is None:
        raise InputError(f"data.{name} needs labels")
    if classes and (strange := [x for x in set(batch.labels or ()) if _identity(x) not in numbers]):
        raise InputError(f"data.{name} has the class {min(strange)}, and training has {', '.join(classes)}")
    with named_as(f"data.{name}"):
        pixels, _, ids = read_images(batch, prepare)
    labels = np.array([numbers[_identity(each)] for each in batch.labels or ()], np.int32) if classes else None
    images = ImageSet(name, name, pixels, labels, np.char.add(f"{name}/", ids))
    return images[np.lexsort([images.digests] if labels is None else [images.digests, labels])]


def _split_off(name: str, images: ImageSet, count: float, rng: np.random.RandomState) -> tuple[ImageSet, ImageSet]:
    """That many images, but at most half, and the rest."""
    chosen = rng.permutation(len(images)) < min(round(count), len(images) // 2)
    return replace(images[chosen], name=name, title=name), images[~chosen]


def _leave_out_seen_images(sets: dict[str, ImageSet], foreign: list[str], notes: list[str]) -> None:
    """No image is tested that was trained or calibrated on, and none is both in and out of distribution."""
    seen: list[str] = [name for name in ("train", "outliers") if name in sets]
    for name in ("validation", "test", *foreign):
        for other in seen:
            repeated = np.isin(sets[name].digests, sets[other].digests)
            if repeated.all():
                raise InputError(f"the set {name} has no image that is not also in {other}")
            if repeated.any():
                notes.append(f"{name} leaves out {repeated.sum():,} of its images for being in {other} too.")
                sets[name] = sets[name][~repeated]
        seen += [name] * (name not in foreign)
