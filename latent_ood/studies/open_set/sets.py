"""The images of an open-set study: known classes in two parts, unknown ones, and outliers to train on."""

import os
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
from ml_collections import ConfigDict

from latent_ood.data import photos
from latent_ood.data.downloads import download_command
from latent_ood.errors import InputError
from latent_ood.experiment.study import ImageSet, StudyData
from latent_ood.io.images import PhotoPreprocessing


def load_data(config: ConfigDict, by_parent: bool = False) -> StudyData:
    """`by_parent` is how earlier releases read a folder: they did not see the images in a class's subfolders."""
    data = config.data
    if len(data.known) < 2 or not data.unknown:
        raise InputError("data.known needs at least two classes, and data.unknown at least one")
    if not data.root.startswith("tfds:") and not (data.root and os.path.lexists(data.root)):
        lack = f"{data.root} does not exist" if data.root else "data.root is not set"
        command = download_command("ucmerced", data.root or "DATA/ucmerced")
        raise InputError(f"{lack}. Get UC Merced with `{command}`, and give that folder as --config.data.root")
    names = (*data.known, *data.unknown, *data.outliers)
    [(name, count)] = Counter(map(photos.class_key, names)).most_common(1)
    if count > 1:
        raise InputError(f"the class {name} is named twice among data.known, data.unknown and data.outliers")
    files = photos.files_by_class(data.root, by_parent)
    if not files.keys() >= (wanted := set(map(photos.class_key, names))):  # they may lie in groups, or beside others
        files = max(files, photos.files_by_class(data.root, by_parent=True), key=lambda each: len(wanted & each.keys()))
    for key in ("known", "unknown", "outliers"):
        if missing := [name for name in data[key] if photos.class_key(name) not in files]:
            present = ", ".join(sorted(files)) or "no images"
            raise InputError(f"data.{key}: the data has no class {missing[0]!r}; it has {present}")
    images = photos.load_classes(files, names, data.size)

    used, test = np.ones(len(images), bool), photos.held_out(images, data.test_share, [data.seed])
    sides = np.char.add(images.names, test.astype(str))  # the same in every setting that has the class
    if data.part == "development":  # the same design, within the side of every class that is never a known-class test
        used, test = ~test, np.zeros_like(test)
        test[used] = photos.held_out(images[used], data.test_share, [data.seed, 1])
    for name in data.known:
        if len(set(test[used & (images.names == name)])) < 2:
            raise InputError(f"the class {name} has too few distinct images to both train and test")

    def as_set(name: str, classes: tuple[str, ...], among: np.ndarray) -> ImageSet:
        rows = among & np.isin(images.names, classes)
        labels = np.array(list(map(classes.index, images.names[rows])), np.int32) if classes == data.known else None
        return ImageSet(name, name, images.images[rows], labels, images.ids[rows], parts=sides[rows])

    train, known = as_set("train", data.known, used & ~test), as_set("test", data.known, test)
    unknown, outliers = as_set("unknown", data.unknown, used), as_set("outliers", data.outliers, used)
    lossy = any(file.name.lower().endswith((".jpg", ".jpeg")) for key in wanted for _, file in files[key])
    return StudyData(
        classes=data.known,
        preprocessing=PhotoPreprocessing(data.size),
        train=train,
        outliers=outliers,
        reference=train,
        calibration=known,
        tests=[known, unknown],
        source=replace(known[1::2], name="source"),
        to_shift=known[::2],
        summary={"sizes": {each.name: len(each) for each in (train, known, unknown, outliers)}, "lossy": lossy},
        earlier=partial(load_data, config, by_parent=True),
    )
