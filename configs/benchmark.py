"""Every detector against your own OOD sets, on a small ResNet that is trained from scratch.

    latent-ood train --config=benchmark --workdir=runs/mine --config.data.train=DATA/train \\
        --config.data.test=DATA/test --config.data.near.other=DATA/other --config.data.far.noise=DATA/noise

It is also the base for a config with your own model, loss or data: `examples/` has one of each.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "study": "benchmark",
            "num_seeds": 2,
            "data": {"root": ".", "size": 32, "seed": 0},
            "model": {"cells": 1},
            "train": {"epochs": 20, "batch_size": 64, "learning_rate": 3e-3, "schedule": "cosine", "bn_momentum": 0.9},
            "analysis": {"detectors": ("all",)},
        }
    ).lock()
