"""The shift study on anyone's photographs: a folder of classes to train on, and other folders to test on."""

from pathlib import PurePath

import numpy as np
from ml_collections import ConfigDict

from latent_ood.data.labelled import LabelledImages
from latent_ood.data.photos import class_key, held_out
from latent_ood.errors import InputError
from latent_ood.experiment.study import ImageSet
from latent_ood.files import spreadsheet_text
from latent_ood.io.image_sets import read_images
from latent_ood.io.images import PhotoPreprocessing, find_levels, image_digests
from latent_ood.io.listing import Listing, list_images
from latent_ood.studies.shift.sets import ShiftData


def load_folder(config: ConfigDict) -> ShiftData:
    root, seed = config.data.root, config.data.seed
    if not root:
        raise InputError(
            "data.root is not set. Give --config.data.root a folder with a subfolder of images for each class"
        )
    listing = list_images(root)
    if listing.labels is None:
        loose = min(listing.ids, key=lambda name: name.count("/"))
        raise InputError(f"{loose} in {root} is not inside a class folder")
    classes = tuple(sorted(set(listing.labels)))
    numbers = {class_key(name): number for number, name in enumerate(classes)}
    if len(classes) < 2 or len(numbers) < len(classes):
        raise InputError(f"training needs two or more classes that differ in more than case and spacing, not {classes}")
    prepare = PhotoPreprocessing(config.data.size, levels=find_levels(listing.files))

    def read(listing: Listing) -> LabelledImages:
        images = read_images(listing, prepare).pixels
        return LabelledImages.of(images, listing.labels or [""] * len(images), listing.ids)

    def labels_of(photos: LabelledImages) -> np.ndarray:
        return np.array([numbers.get(class_key(name), -1) for name in photos.names], np.int32)

    def as_set(name: str, title: str, photos: LabelledImages, prefix: str = "") -> ImageSet:
        labels = labels_of(photos)
        return ImageSet(
            name, title, photos.images, labels if labels.min() >= 0 else None, np.char.add(prefix, photos.ids)
        )

    photos = read(listing)
    kept_back = held_out(photos, config.data.test_share, [seed])
    train, others = photos[~kept_back], photos[kept_back]
    if scarce := [name for name in classes if (others.names == name).sum() < 2 or name not in train.names]:
        raise InputError(f"the class {scarce[0]} has too few distinct images to train, validate and test on")
    in_test = held_out(others, 0.5, [seed, 1])
    validation, test = as_set("validation", "Validation", others[~in_test]), as_set("test", "Held out", others[in_test])

    tests, taken = [test], {"reference", "validation", "calibration", "test"}
    notes, training = [], as_set("train", "Training", train)
    for source in config.data.tests:
        title = name = PurePath(source).name
        while (name := spreadsheet_text(name)) in taken:
            name = title = f"{title}_"
        taken |= {name, f"{name}_unknown"}
        photos = read(list_images(source))
        if (seen := np.isin(image_digests(photos.images), training.digests)).any():
            notes.append(f"{title} leaves out {seen.sum():,} of its images for being in the training set too.")
        known = labels_of(photos := photos[~seen]) >= 0
        if known.any():
            tests.append(as_set(name, title, photos[known], f"{source}/"))
        if not known.all():
            name, title = (f"{name}_unknown", f"{title}, other classes") if known.any() else (name, title)
            tests.append(as_set(name, title, photos[~known], f"{source}/"))
    notes[:0] = [
        f"Classes: {', '.join(classes)}.",
        f"The images are split into {len(train)} for training, {len(validation.ids)} for validation and "
        f"{len(test.ids)} held out as a test. The conformal threshold is cross-fitted over the last two in "
        f"{config.analysis.folds} folds, so that no image helps to set its own.",
    ]
    return ShiftData(
        classes=classes,
        preprocessing=prepare,
        train=training,
        reference=as_set("reference", "Training (reference)", train),
        validation=validation,
        calibration=as_set("calibration", "Validation and held out", others),
        tests=tests,
        source=validation,
        to_shift=test,
        notes=notes,
    )
