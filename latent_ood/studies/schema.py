"""The keys of each study's config, and the values that they may take. It imports nothing slow."""

import os
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from latent_ood import settings
from latent_ood.errors import InputError
from latent_ood.settings import ANYTHING, FRACTION, FRACTION_OR_ZERO, POSITIVE, Rule, at_least, one_of

Schema = dict[str, tuple[type, Rule]]

_SHARE: Rule = (lambda share: 0 < share <= 1), "above 0 and at most 1"
_SAMPLE_FORMAT = one_of("qpm", "mat", "decibel")

_COMMON: Schema = {
    "study": (str, ANYTHING),
    "num_seeds": (int, at_least(1)),
    "data.root": (str, ANYTHING),
    "data.size": (int, (lambda size: 16 <= size <= 512 and size % 8 == 0, "a multiple of 8 from 16 to 512")),
    "data.seed": (int, (lambda seed: 0 <= seed < 2**31, "from 0 to 2147483647")),
    "train.epochs": (int, at_least(1)),
    "train.batch_size": (int, at_least(1)),
    "train.learning_rate": (float, POSITIVE),
    "train.schedule": (str, one_of("constant", "cosine")),
    "train.l2": (float, at_least(0)),
    "train.bn_momentum": (float, FRACTION_OR_ZERO),
    "train.dtype": (str, one_of("float32", "bfloat16")),
    "run.seeds_per_device": (int, at_least(1)),
    "run.checkpoint_seconds": (float, at_least(0)),
    "run.stream": (str, one_of("auto", "always", "never")),
    "data.test_share": (float, FRACTION),
    "analysis.shifts": (tuple[str, ...], ANYTHING),
    "analysis.shift_size": (int, at_least(1)),
}

_SHIFT: Schema = {
    "data.name": (str, one_of("sample", "mstar", "synthetic", "folder")),
    "data.tests": (tuple[str, ...], ANYTHING),
    "data.format": (str, _SAMPLE_FORMAT),
    "model.width": (int, at_least(1)),
    "model.blocks": (int, at_least(1)),
    "model.head": (str, one_of("linear", "cosine")),
    "train.noise_sigma": (float, at_least(0)),
    "train.noise_probability": (float, _SHARE),
    "train.max_shift": (int, at_least(0)),
    "train.max_contrast": (float, FRACTION_OR_ZERO),
    "train.symmetries": (int, (lambda count: count in (1, 2, 4, 8), "1, 2, 4 or 8")),
    "train.label_smoothing": (float, FRACTION_OR_ZERO),
    "optional.coil": (str, ANYTHING),
    "optional.mstar30": (str, ANYTHING),
    "optional.sample": (str, ANYTHING),
    "optional.sample_format": (str, _SAMPLE_FORMAT),
    "analysis.k": (tuple[int, ...], at_least(1)),
    "analysis.detectors": (tuple[str, ...], ANYTHING),
    "analysis.alpha": (float, FRACTION),
    "analysis.copies_per_class": (int, at_least(1)),
    "analysis.rayleigh_count": (int, at_least(1)),
    "analysis.folds": (int, at_least(2)),
    "analysis.divergence_size": (int, at_least(2)),
}

_OPEN_SET: Schema = {
    "methods": (tuple[str, ...], (bool, "names of methods")),
    "data.known": (tuple[str, ...], ANYTHING),
    "data.outliers": (tuple[str, ...], ANYTHING),
    "data.unknown": (tuple[str, ...], ANYTHING),
    "data.part": (str, one_of("all", "development")),
    "model.backbone": (str, one_of("resnet50", "resnet20")),
    "model.weights": (str, (bool, 'a hub name, a folder or "none"')),
    "model.frozen_blocks": (int, at_least(0)),
    "model.views": (int, (lambda views: 1 <= views <= 8, "from 1 to 8")),
    "train.crop": (float, (lambda share: 0.1 <= share <= 1, "from 0.1 to 1")),
    "run.cache": (str, ANYTHING),
    "analysis.layers": (tuple[str, ...], (bool, "layer names")),
    "analysis.weights": (tuple[float, ...], POSITIVE),
    "analysis.k": (int, at_least(1)),
    "analysis.resamples": (int, at_least(100)),
}


def finalize(config: ConfigDict, overrides: dict[str, str]) -> ConfigDict:
    """Overridden and checked, with absolute paths, so that the stored copy works from any folder."""
    config = settings.with_values(config, overrides)
    if config.get("study") not in ("shift", "open_set"):
        raise InputError(f"study must be shift or open_set, not {config.get('study')!r}")
    settings.check(config, _COMMON | (_SHIFT if config.study == "shift" else _OPEN_SET))
    if config.study == "shift" and config.train.max_shift >= config.data.size // 2:
        raise InputError(f"train.max_shift must be below half of data.size, not {config.train.max_shift}")
    if config.study == "open_set":
        _check_open_set(config)

    flat = settings.flatten(config)
    keys = ("data.root", "run.cache", "optional.coil", "optional.mstar30", "optional.sample")
    paths = {key: flat[key] for key in keys if flat.get(key, "") not in ("", "auto", "none")}
    if flat.get("model.weights", "none") != "none" and Path(config.model.weights).expanduser().exists():
        paths["model.weights"] = config.model.weights
    absolute: dict[str, Any] = {key: _absolute(path) for key, path in paths.items()}
    if flat.get("data.tests"):
        if config.data.name != "folder":
            raise InputError(f"data.tests needs data.name=folder, not {config.data.name}")
        absolute["data.tests"] = tuple(map(_absolute, config.data.tests))
    return settings.with_values(config, absolute)


def _absolute(path: str) -> str:
    # Links are not followed: optional sets are sought beside the root as it was named.
    return path if path.startswith("tfds:") else os.path.abspath(Path(path).expanduser())  # noqa: PTH100


def _check_open_set(config: ConfigDict) -> None:
    data, model = config.data, config.model
    if len(data.known) < 2 or not data.unknown:
        raise InputError("data.known needs at least two classes, and data.unknown at least one")
    if len(config.analysis.weights) != len(config.analysis.layers):
        raise InputError(f"analysis.weights needs one value for each of analysis.layers, {config.analysis.layers}")
    if model.backbone == "resnet20" and model.weights != "none":
        raise InputError("model.weights must be none for resnet20, which has no published weights")
    if model.frozen_blocks and config.train.crop < 1:
        raise InputError("train.crop must be 1 with frozen blocks, whose output is computed once for each view")
    if model.frozen_blocks and model.weights == "none":
        raise InputError("model.frozen_blocks must be 0 without model.weights: random layers are not worth freezing")
