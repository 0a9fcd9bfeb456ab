"""The shift study's sets on radar chips: SAMPLE as in the paper, MSTAR, or synthetic ones."""

import zlib
from dataclasses import dataclass, replace

import jax
import numpy as np
from ml_collections import ConfigDict
from scipy import ndimage

from latent_ood.data import mstar, sample
from latent_ood.data.labelled import LabelledImages, balanced_copies, stratified_split
from latent_ood.data.sar import match_clutter, rayleigh_noise, vehicle_labels
from latent_ood.data.synthetic import synthetic_chips
from latent_ood.errors import InputError
from latent_ood.experiment.study import ImageSet
from latent_ood.studies.shift import sources
from latent_ood.studies.shift.sets import ShiftData
from latent_ood.training.augment import clipped_noise

# Of MSTAR's 17° chips: training, validation, calibration, and the fresh check.
_MSTAR_SHARES = (0.6, 0.1, 0.15, 0.15)
_CALIBRATION_COPIES = 4


def add_noise(images: np.ndarray, sigma: float, seed: int) -> np.ndarray:
    """The training noise, drawn once."""
    keys = jax.random.split(jax.random.key(seed), len(images))
    return np.asarray(jax.jit(jax.vmap(clipped_noise, (0, 0, None)))(keys, images, sigma))


@dataclass(frozen=True)
class _Maker:
    """Makes sets. Each draws from a stream of its own name, so that none depends on which others exist."""

    config: ConfigDict
    classes: tuple[str, ...]

    def rng(self, name: str) -> np.random.RandomState:
        return np.random.RandomState([self.config.data.seed, zlib.crc32(name.encode())])

    def clean(self, name: str, title: str, chips: LabelledImages) -> ImageSet:
        labels = vehicle_labels(chips.names, self.classes)
        if not len(chips):
            raise InputError(f"the data has no chips for the set '{title}'")
        if (labels < 0).any():
            raise InputError(f"'{title}' has the class {chips.names[labels.argmin()]}, which training lacks")
        return ImageSet(name, title, chips.images, labels, chips.ids)

    def noisy(self, name: str, title: str, chips: LabelledImages, sigma: float | None = None) -> ImageSet:
        clean, sigma = self.clean(name, title, chips), sigma or self.config.train.noise_sigma
        return replace(clean, images=add_noise(clean.images, sigma, self.rng(name).randint(2**31)), noisy=True)

    def balanced_noisy(self, name: str, title: str, chips: LabelledImages) -> ImageSet:
        self.clean(name, title, chips)
        return self.noisy(name, title, balanced_copies(chips, self.config.analysis.copies_per_class, self.rng(name)))

    def foreign(self, notes: list[str]) -> list[ImageSet]:
        noise = rayleigh_noise(self.config.analysis.rayleigh_count, self.config.data.size, self.rng("rayleigh"))
        coil = sources.optional_coil(self.config, notes)
        return [
            ImageSet(name, title, images, None, np.char.add(name, np.arange(len(images)).astype(str)))
            for name, title, images in (
                ("coil", "COIL-100, grey", coil),
                ("rayleigh", "Rayleigh noise (synthetic)", noise),
            )
            if images is not None
        ]


def load_radar(config: ConfigDict) -> ShiftData:
    return {"sample": _sample, "mstar": _mstar, "synthetic": _synthetic}[config.data.name](config)


def _classes(chips: LabelledImages) -> tuple[str, ...]:
    classes = tuple(np.unique(chips.names).tolist())
    if len(classes) < 2:
        raise InputError(f"training needs chips of at least two classes, and has {list(classes)}")
    if vehicle_labels(classes, classes).tolist() != list(range(len(classes))):
        raise InputError(f"two of the classes {list(classes)} differ only in case or punctuation")
    return classes


def _sample(config: ConfigDict) -> ShiftData:
    simulated, measured = sources.required_sample(config)
    counts = [len(chips.between(*span)) for chips in (simulated, measured) for span in ((13.5, 16.5), (16.5, 17.5))]
    notes = [] if counts == [806, 539] * 2 else [f"The SAMPLE sets hold {counts} chips, not the published 806 and 539."]
    steep = sources.optional_mstar30(config, _classes(simulated), notes)
    if steep is not None and np.isnan(steep.elevations).all():  # 8-bit images, each at a gain of its own
        steep = replace(steep, images=match_clutter(steep.images, measured.images))
    return _paired(config, simulated, measured, steep, ("SAMPLE simulated", "MSTAR measured"), notes)


def _synthetic(config: ConfigDict) -> ShiftData:
    size, seed = config.data.size, config.data.seed
    clean, cluttered = (
        synthetic_chips(10, 15, (14, 15, 16, 17), domain, size, seed) for domain in ("clean", "cluttered")
    )
    steep = synthetic_chips(2, 57, (30,), "cluttered", size, seed)
    return _paired(config, clean, cluttered, steep, ("Synthetic clean", "Synthetic cluttered"), [])


def _paired(
    config: ConfigDict,
    source: LabelledImages,
    target: LabelledImages,
    steep: LabelledImages | None,
    titles: tuple[str, str],
    notes: list[str],
) -> ShiftData:
    """The paper's design: train on the source domain's low elevations, and test on both domains."""
    source, target = source.between(13.5, 17.5), target.between(13.5, 17.5)
    train, held_out = source.between(13.5, 16.5), source.between(16.5, 17.5)
    make = _Maker(config, _classes(train))
    test_noisy = make.balanced_noisy("test_noisy", f"{titles[0]} 17°, noisy", held_out)
    tests = [
        test_noisy,
        make.clean("source_clean", f"{titles[0]} 14° to 17°", source),
        make.clean("target_clean", f"{titles[1]} 14° to 17°", target),
        *([] if steep is None else [make.clean("elevation_30", f"{titles[1]} 30°", steep)]),
        *make.foreign(notes),
    ]
    notes.append(
        f"As in the paper, the validation chips ({titles[1]}, 17°) are also part of that domain's test set, "
        "and the training chips are part of their domain's."
    )
    notes.append(
        f"The conformal thresholds are cross-fitted over the {len(held_out)} held-out chips ({titles[0]}, 17°) "
        f"in {config.analysis.folds} folds: those chips get the threshold of the other folds, and all other "
        "images the threshold of all folds. Their own rate is thus near or below α by construction."
    )
    clean = make.clean("calibration_clean", f"{titles[0]} 17°", held_out)
    paired = np.array_equal(source.names, target.names) and np.array_equal(source.elevations, target.elevations)
    return ShiftData(
        classes=make.classes,
        preprocessing=sample.preprocessing(config.data.format, config.data.size),
        train=make.clean("train", f"{titles[0]} 14° to 16°", train),
        reference=make.balanced_noisy("reference", f"{titles[0]} 14° to 16°, noisy (reference)", train),
        calibration=test_noisy,
        clean_calibration=clean,
        tests=tests,
        validation=make.clean("validation", f"{titles[1]} 17° (validation)", target.between(16.5, 17.5)),
        source=clean,
        to_shift=tests[2],
        twins=target.between(13.5, 16.5).images if paired else None,
        notes=notes,
    )


def _mstar(config: ConfigDict) -> ShiftData:
    chips, test = sources.required_mstar(config)
    make = _Maker(config, _classes(chips))
    train, validation, calibration, fresh = stratified_split(chips, _MSTAR_SHARES, make.rng("split"))
    notes = [
        f"The 17° chips are split into {len(train)} for training, {len(validation)} for validation, "
        f"{len(calibration)} for calibration and {len(fresh)} for a fresh check. No chip is in two parts."
    ]

    def copies(part: LabelledImages) -> LabelledImages:
        return part[np.repeat(np.arange(len(part)), _CALIBRATION_COPIES)]

    def shifted(name: str, title: str, images: np.ndarray) -> ImageSet:
        return make.clean(f"test_{name}", f"MSTAR 15°, {title}", replace(test, images=images))

    def like_training(name: str, title: str, other: LabelledImages) -> ImageSet:
        known = other[vehicle_labels(other.names, make.classes) >= 0]
        return make.clean(name, title, replace(known, images=match_clutter(known.images, train.images)))

    heavy, clean = config.train.noise_sigma + 0.4, make.clean("calibration_clean", "MSTAR 17° calibration", calibration)
    tests = [
        make.noisy("fresh", "MSTAR 17° fresh, noisy", copies(fresh)),
        make.clean("fresh_clean", "MSTAR 17° fresh", fresh),
        make.balanced_noisy("test_noisy", "MSTAR 15°, noisy", test),
        make.clean("test_clean", "MSTAR 15°", test),
        shifted("translated", "moved 6 pixels", ndimage.shift(test.images, (0, 6, 6, 0), order=0, mode="mirror")),
        shifted("blurred", "blurred (1 pixel)", ndimage.gaussian_filter(test.images, (0, 1, 1, 0))),
        shifted("gamma", "gamma 2", 2 * np.square((test.images + 1) / 2) - 1),
        make.noisy("test_heavy_noise", f"MSTAR 15°, noise {heavy:g}", test, heavy),
    ]
    if (measured := sources.optional_measured_sample(config, notes)) is not None:
        # Its 17° chips are the same collects as MSTAR's, and so may be training images.
        tests.append(like_training("sample_measured", "SAMPLE measured 14° to 16°", measured.between(13.5, 16.5)))
    if (steep := sources.optional_mstar30(config, make.classes, notes)) is not None:
        tests.append(like_training("elevation_30", "MSTAR 30°", steep))
    return ShiftData(
        classes=make.classes,
        preprocessing=mstar.preprocessing(config.data.size),
        train=make.clean("train", "MSTAR 17° training", train),
        reference=make.balanced_noisy("reference", "MSTAR 17° training, noisy (reference)", train),
        validation=make.clean("validation", "MSTAR 17° validation", validation),
        calibration=make.noisy("calibration", "MSTAR 17° calibration, noisy", copies(calibration)),
        clean_calibration=clean,
        tests=[*tests, *make.foreign(notes)],
        source=clean,
        to_shift=tests[3],
        notes=notes,
    )
