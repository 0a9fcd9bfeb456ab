"""The open-set study of Saha et al. on UC Merced, fine-tuning the whole ResNet-50. It is meant for a GPU.

    latent-ood download ucmerced --out=DATA/ucmerced
    latent-ood train --config=ucm:1 --config.data.root=DATA/ucmerced --workdir=runs/ucm1

The argument is 1 or 2 for the paper's settings; `devN` for a random class split within the development part of the
images, to choose recipes on; or `freshN` for another random split on all images. The paper gives no recipe: this one
follows the same group's DPN code, but with ten times its learning rate, because these weights are large and learn
slowly. The recipe is untuned, and does worse than `ucm_cpu`'s: `docs/results/open-set.md` has the figures.
"""

import re

import numpy as np
from ml_collections import ConfigDict

from latent_ood.data.ucmerced import SETTINGS
from latent_ood.errors import InputError


def class_split(name: str) -> dict[str, tuple[str, ...]]:
    if name in SETTINGS:
        return {part: tuple(classes.split()) for part, classes in SETTINGS[name].items()}
    if (match := re.fullmatch(r"(dev|fresh)(\d{1,6})", name)) is None:
        raise InputError("this config needs a setting after a colon: 1, 2, devN or freshN, as in ucm:1")
    rng = np.random.RandomState([match[1] == "fresh", int(match[2])])
    thirds = rng.permutation(sorted(" ".join(SETTINGS["1"].values()).split())).reshape(3, 7).tolist()
    return {part: tuple(sorted(classes)) for part, classes in zip(SETTINGS["1"], thirds, strict=True)}


def get_config(setting: str = "") -> ConfigDict:
    part = "development" if setting.startswith("dev") else "all"
    return ConfigDict(
        {
            "study": "open_set",
            "num_seeds": 3,
            "methods": ("subspace", "softmax", "enn", "dpn", "best"),
            "data": {"root": "", "size": 256, "seed": 0, "part": part, "test_share": 0.3, **class_split(setting)},
            "model": {"backbone": "resnet50", "weights": "microsoft/resnet-50", "frozen_blocks": 0, "views": 4},
            "train": {
                "epochs": 25,
                "batch_size": 32,
                "learning_rate": 1e-3,
                "schedule": "cosine",
                "crop": 241 / 256,
                "l2": 0.0,
                "bn_momentum": 0.9,
                "dtype": "float32",
            },
            "run": {"seeds_per_device": 1, "checkpoint_seconds": 120.0, "cache": ""},
            "analysis": {"layers": ("features", "frozen_stage3"), "weights": (1.0, 2.0), "k": 1, "resamples": 2000},
        }
    ).lock()
